package load_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestRefusedStreamsFailAndAreNotSentAgain(t *testing.T) {
	t.Parallel()
	var handled atomic.Int64
	srv := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		if handled.Add(1)%20 == 0 {
			w.Header().Set("Connection", "close") // net/http sends a final GOAWAY
		}
	})
	run := start(t, srv, load.Config{HTTP2: true, Clients: 8, RoundTrip: time.Millisecond})
	testkit.Until(t, "streams cross a GOAWAY", func() bool { return run.Result().Failures[load.RefusedStream] >= 5 })
	if res := run.Stop(); len(res.Failures) != 1 || res.OK != int(handled.Load()) {
		t.Errorf("got %v, and %d were handled", res, handled.Load())
	}
}

func TestARequestThatMeetsAGoAwayBeforeItLeavesGoesToTheNextConnection(t *testing.T) {
	t.Parallel()
	srv := serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "close")
		_, _ = io.Copy(w, r.Body)
	})
	departures := 0
	res := start(t, srv, load.Config{
		OnDeparture: func(load.Departure) { departures++ },
		HTTP2:       true, MaxRequests: 20, Method: "POST", Body: func(int) []byte { return []byte("tea") },
		OnResponse: func(r load.Response) {
			if string(r.Body) != "tea" {
				t.Errorf("request %d arrived as %q", r.N, r.Body)
			}
		},
	}).Wait()
	if res.OK != 20 || res.Connections != 20 || departures != 19 {
		t.Errorf("got %v and %d departures, want a connection for each request", res, departures)
	}
}

func TestTLS(t *testing.T) {
	serveTLS := func(t *testing.T, http2 bool) (*httptest.Server, *tls.Config) {
		srv := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.ProtoMajor == 2) }))
		srv.EnableHTTP2, srv.Config.ErrorLog = http2, log.New(io.Discard, "", 0)
		srv.StartTLS()
		t.Cleanup(srv.Close)
		return srv, &tls.Config{RootCAs: srv.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs}
	}
	overBothProtocols(t, func(t *testing.T, http2 bool) {
		srv, trust := serveTLS(t, true)
		body, err := load.Once(t.Context(), load.Config{Addr: srv.Listener.Addr().String(), HTTP2: http2, TLS: trust, RoundTrip: time.Millisecond})
		if err != nil || string(body) != fmt.Sprint(http2) {
			t.Errorf("got %q, %v", body, err)
		}
	})
	srv, trust := serveTLS(t, false)
	srv.TLS.NextProtos = nil
	if _, err := load.Once(t.Context(), load.Config{Addr: srv.Listener.Addr().String(), HTTP2: true, TLS: trust}); err == nil {
		t.Error("HTTP/2 fell back to HTTP/1.1")
	}
}

func TestGRPCCallsAreJudgedByTheirStatus(t *testing.T) {
	t.Parallel()
	srv := serve(t, func(w http.ResponseWriter, r *http.Request) {
		framed, _ := io.ReadAll(r.Body)
		if string(framed) != "\x00\x00\x00\x00\x03tea" || r.Method != http.MethodPost || r.Header.Get("Content-Type") != "application/grpc" {
			t.Errorf("got %s %v %q", r.Method, r.Header, framed)
		}
		switch r.URL.Path {
		case "/echo":
			_, _ = w.Write(framed)
			w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
		case "/half":
			_, _ = w.Write(framed[:6])
			w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
		case "/unavailable":
			w.Header().Set("Grpc-Status", "14")
			w.Header().Set("Grpc-Message", "100%25 full")
		}
	})
	for path, want := range map[string]string{
		"/echo": "tea <nil>", "/half": " truncated", "/plain": " truncated", "/unavailable": " grpc_unavailable: `100% full`",
	} {
		body, err := load.Once(t.Context(), load.Config{Addr: srv.Listener.Addr().String(), GRPC: true, Path: path, Body: func(int) []byte { return []byte("tea") }})
		if got := fmt.Sprintf("%s %v", body, err); !strings.HasPrefix(got, want) {
			t.Errorf("%s: got %q, want %q", path, got, want)
		}
	}
}

func TestARequestCutInItsHandlerIsInterrupted(t *testing.T) {
	overBothProtocols(t, func(t *testing.T, http2 bool) {
		srv := serve(t, func(http.ResponseWriter, *http.Request) {
			time.Sleep(500 * time.Millisecond) // the time in the handler is what is being judged
			panic(http.ErrAbortHandler)
		})
		if res := start(t, srv, load.Config{HTTP2: http2, MaxRequests: 1}).Wait(); res.Failed != 1 || !maps.Equal(res.Interrupted, res.Failures) {
			t.Errorf("got %v, interrupted %v", res, res.Interrupted)
		}
	})
}

func TestIdleClientsHoldTheirConnections(t *testing.T) {
	overBothProtocols(t, func(t *testing.T, http2 bool) {
		srv := serve(t, func(http.ResponseWriter, *http.Request) {})
		run := start(t, srv, load.Config{HTTP2: http2, Idle: 3, MaxRequests: 3})
		if res := run.Result(); res.Idle != 3 || res.OK != 3 || res.Connections != 3 {
			t.Errorf("got %v with %d idle", res, res.Idle)
		}
		srv.CloseClientConnections()
		testkit.Until(t, "the close is seen", func() bool { return run.Result().Idle == 0 })
	})
}

func TestAnUnroutedRouterOpensNothing(t *testing.T) {
	t.Parallel()
	router := load.NewRouter(serve(t, http.NotFound).Listener.Addr().String(), time.Millisecond)
	conn, err := router.Dial(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	router.Unroute()
	if _, err := router.Dial(t.Context()); !errors.Is(err, load.ErrUnrouted) || router.Opened() != 1 {
		t.Errorf("got %v after %d connections", err, router.Opened())
	}
}
