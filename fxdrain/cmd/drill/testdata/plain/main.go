// Plain is a net/http service that stops in the way that its argument names.
// It listens on $LISTEN_ON, and speaks TLS if $TLS is set.
package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

var (
	mode     = os.Args[1]
	draining atomic.Bool
	// leave ends the streams.
	leave = make(chan struct{})
	// Waiting for the probes, and not only for a time, holds on a busy machine.
	readyAsked, liveAsked = make(chan struct{}, 1), make(chan struct{}, 1)
)

func main() {
	term := make(chan os.Signal, 1)
	if mode != "unhandled" {
		signal.Notify(term, syscall.SIGTERM, syscall.SIGINT)
	}
	srv := serve()

	fmt.Println("got", <-term)
	switch mode {
	case "ignore":
		_ = os.WriteFile(os.Getenv("GOT_SIGNAL"), nil, 0o600)
		time.Sleep(time.Hour)
	case "impatient":
		ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
		defer cancel()
		_ = srv.Config.Shutdown(ctx)
		return
	case "eager":
		close(leave)
		fallthrough
	case "rotating":
		draining.Store(true)
		awaitProbes(2)
		time.Sleep(1500 * time.Millisecond)
		awaitProbes(4)
	case "lastmoment":
		draining.Store(true)
		awaitProbes(1)
		_ = srv.Listener.Close()
	case "sleep", "panicky", "hang", "reraise":
		draining.Store(true)
		awaitProbes(2) // the second probe shows that the first was answered
		time.Sleep(time.Second)
		awaitProbes(4) // so the drill has the answer to one that it began after the sleep
	}
	if mode != "eager" {
		close(leave)
	}
	_ = srv.Config.Shutdown(context.Background())
	switch mode {
	case "reraise":
		signal.Reset()
		_ = syscall.Kill(os.Getpid(), syscall.SIGTERM)
		fallthrough
	case "hang":
		time.Sleep(time.Hour)
	case "panicky":
		fmt.Println("the pool would not close")
		os.Exit(3)
	}
}

func awaitProbes(n int) {
	for range n {
		<-readyAsked
		<-liveAsked
	}
}

// healthy answers a probe.
func healthy(liveness bool) bool {
	if !draining.Load() {
		return true
	}
	asked := readyAsked
	if liveness {
		asked = liveAsked
	}
	select {
	case asked <- struct{}{}:
	default:
	}
	return liveness && !slices.Contains([]string{"panicky", "lastmoment"}, mode)
}

func serve() *httptest.Server {
	for _, name := range []string{"ready", "live"} {
		http.HandleFunc("/health/"+name, func(w http.ResponseWriter, _ *http.Request) {
			if !healthy(name == "live") {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		})
	}
	http.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		if mode == "panicky" && draining.Load() {
			w.Header().Set("Connection", "close")
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		if mode == "eager" && draining.Load() || mode == "rotating" {
			w.Header().Set("Connection", "close") // on HTTP/2, a GOAWAY
		}
	})
	http.HandleFunc("GET /feed", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		_ = http.NewResponseController(w).Flush()
		<-leave
	})
	http.HandleFunc("GET /silent", func(http.ResponseWriter, *http.Request) { <-leave })
	http.HandleFunc("GET /slow", func(http.ResponseWriter, *http.Request) { time.Sleep(1500 * time.Millisecond) })
	http.HandleFunc("PUT /echo", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Printf("\x1b[2Jgot %s %s %s\n", r.Header.Get("Content-Type"), r.Header.Get("X-Tenant"), body)
		http.Error(w, "no tea", http.StatusTeapot)
	})
	http.HandleFunc("POST /grpc.health.v1.Health/Check", func(w http.ResponseWriter, r *http.Request) {
		request, _ := io.ReadAll(r.Body)
		status := "\x02"
		if healthy(strings.HasSuffix(string(request), "\x0a\x08liveness")) {
			status = "\x01"
		}
		fmt.Fprint(w, "\x00\x00\x00\x00\x02\x08"+status)
		w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
	})

	ln, err := net.Listen("tcp", net.JoinHostPort(cmp.Or(os.Getenv("LISTEN_ON"), "127.0.0.1"), os.Getenv("PORT")))
	if err != nil {
		log.Fatal(err)
	}
	srv := &httptest.Server{Listener: ln, EnableHTTP2: true, Config: &http.Server{Protocols: new(http.Protocols)}}
	srv.Config.Protocols.SetHTTP1(true)
	srv.Config.Protocols.SetHTTP2(true)
	srv.Config.Protocols.SetUnencryptedHTTP2(true)
	if os.Getenv("TLS") != "" {
		srv.StartTLS()
	} else {
		go srv.Config.Serve(ln)
	}
	return srv
}
