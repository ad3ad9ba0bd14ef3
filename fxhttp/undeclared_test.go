package fxhttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// ticking writes for 50 s, twice the default timeout, with this pause between its writes.
func ticking(contentType string, pause time.Duration) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", contentType)
		for end := time.Now().Add(50 * time.Second); time.Now().Before(end); time.Sleep(pause) {
			if _, err := io.WriteString(w, "tick\n"); err != nil || http.NewResponseController(w).Flush() != nil || r.Context().Err() != nil {
				return
			}
		}
		_, _ = io.WriteString(w, "the end")
	}
}

func TestWhatOutlivesTheDefaultTimeout(t *testing.T) {
	each(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		const eventStream = "text/event-stream"
		s := start(t, m, nil, handle("/events", ticking(eventStream, 50*time.Second)), handle("/download", ticking("text/csv", 10*time.Second)),
			handle("/hung", ticking("text/csv", 50*time.Second)),
			route(fxhttp.Route{Pattern: "/own/events", Handler: ticking(eventStream, time.Second), Timeout: 10 * time.Second}),
			route(fxhttp.Route{Pattern: "/own/download", Handler: ticking("text/csv", time.Second), Timeout: 10 * time.Second}))
		s.get("/events").want(t, 200, "the end")
		s.get("/download").want(t, 200, "the end")
		s.get("/hung").wantCut(t)
		s.awaitLimit("HTTP_REQUEST_TIMEOUT")
		s.get("/own/events").wantCut(t)
		s.awaitLimit("Route.Timeout")
		s.get("/own/download").wantCut(t)
	}))
}

func TestOneLongWriteToASlowClientIsWhole(t *testing.T) {
	each(t, []mode{http1, http1Wrapped}, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, nil, handle("/", sendLarge))
		resp, err := http.ReadResponse(s.dial().send("GET /").r, nil)
		if err != nil {
			t.Fatal(err)
		}
		for range 50 {
			time.Sleep(time.Second)
			_, _ = io.CopyN(io.Discard, resp.Body, int64(len(large)/60))
		}
		if rest := read(resp, nil).want(t, 200, ""); len(rest.body) != len(large)/6 {
			t.Errorf("the last sixth has %d bytes", len(rest.body))
		}
	}))
}

func TestContextsMadeBeforeAStreamBeganKeepTheirOwnTimeouts(t *testing.T) {
	each(t, []mode{http1, cleartext}, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, nil, handle("/", func(w http.ResponseWriter, r *http.Request) {
			began := time.Now()
			child, cancel := context.WithTimeout(r.Context(), 40*time.Second)
			defer cancel()
			w.Header().Set("Content-Type", "text/event-stream")
			w.(http.Flusher).Flush()
			<-child.Done()
			fmt.Fprint(w, time.Since(began), " ", child.Err(), " ", r.Context().Err())
		}))
		s.get("/").want(t, 200, "40s context deadline exceeded <nil>")
	}))
}

func TestTheDefaultTimeoutIsADeadlineExceededForChildrenToo(t *testing.T) {
	each(t, []mode{http1, cleartext}, inVirtualTime(func(t *testing.T, m mode) {
		errs := make(chan [3]error, 1)
		s := start(t, m, nil, handle("/", func(_ http.ResponseWriter, r *http.Request) {
			child, cancel := context.WithTimeout(context.WithValue(r.Context(), requestID{}, 1), time.Hour)
			defer cancel()
			<-child.Done()
			errs <- [3]error{r.Context().Err(), child.Err(), context.Cause(child)}
		}))
		began := time.Now()
		if s.get("/").want(t, 504, timeoutBody); time.Since(began) != 25*time.Second {
			t.Errorf("the 504 came after %v", time.Since(began))
		}
		for _, err := range testkit.Receive(t, errs) {
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("a context says %v", err)
			}
		}
	}))
}

func TestAnUndeclaredStreamCountsAsAStream(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		s := start(t, m, func(o *fxhttp.Options) { o.MaxInFlight, o.MaxStreams = 1, 2 }, delay(0), handle("/events", events), handle("/", hello))
		var open []func() reply
		for range 2 {
			resp, err := s.client.Get(s.url("/events")) //nolint:bodyclose // read closes it
			open = append(open, func() reply { return read(resp, err) })
		}
		s.get("/events").want(t, 503, overloadedBody)
		s.awaitLimit("HTTP_MAX_STREAMS")
		testkit.Until(t, "an ordinary request has room", func() bool { return s.get("/").status == 200 })
		stopped := s.beginStop()
		for _, rest := range open {
			rest().want(t, 200, "")
		}
		s.wantClean(stopped)
	})
}

func TestAnIdleWebSocketOnAnOrdinaryRouteLivesAndFailsNoStop(t *testing.T) {
	each(t, http1Modes, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, nil, realBudget, handle("/", func(w http.ResponseWriter, r *http.Request) {
			c, _, _ := w.(http.Hijacker).Hijack()
			defer context.AfterFunc(r.Context(), func() { _ = c.Close() })() // as httputil.ReverseProxy does
			_, _ = io.WriteString(c, "hi\n")
			_, _ = io.Copy(c, c)
		}), handle("/deaf", echoHijacked))
		proxied, deaf := s.dial().send("GET /").wantLine("hi"), s.dial().send("GET /deaf").wantLine("pipe")
		time.Sleep(40 * time.Second)
		proxied.write("still here\n").wantLine("still here")
		s.wantClean(s.beginStop())
		proxied.wantClosed()
		deaf.wantClosed()
	}))
}

// net/http watches for a hang-up only once the body has been read. It reads what the handler
// has left before it sends the headers, unless they say "Connection: close".
func TestAnEventStreamThatLeftItsBodyUnreadEndsWhenItsClientLeaves(t *testing.T) {
	each(t, http1Modes, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, nil, handle("/", events))
		c := s.dial().send("POST /", "Content-Length: 2").write("{}").wantLine("HTTP/1.1 200 OK\r")
		_ = c.Close()
		s.awaitRest()
	}))
}

func TestARoutesTimeoutThatEndsAWebSocketIsLogged(t *testing.T) {
	each(t, http1Modes, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, nil, route(timed(enough, func(w http.ResponseWriter, r *http.Request) {
			c, _, _ := w.(http.Hijacker).Hijack()
			<-r.Context().Done()
			_ = c.Close()
		})))
		s.dial().send("GET /").wantClosed()
		s.awaitLimit("Route.Timeout")
	}))
}

func TestARequestWhoseHijackFailsKeepsItsTimeout(t *testing.T) {
	hidesHijack := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(struct{ http.ResponseWriter }{w}, r) })
	}
	each(t, http1Modes, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, nil, use(hidesHijack), handle("/", func(w http.ResponseWriter, r *http.Request) {
			if _, _, err := http.NewResponseController(w).Hijack(); !errors.Is(err, http.ErrNotSupported) {
				t.Errorf("the hijack returned %v", err)
			}
			<-r.Context().Done()
		}))
		s.get("/").want(t, 504, timeoutBody)
		s.awaitRest()
	}))
}

// Nothing tells an endless feed from a long answer, so the client of one must be able to tell.
func TestAStreamEndsCleanlyAtAStopOnlyIfItWasNotStoppedShort(t *testing.T) {
	each(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		const eventStream = "text/event-stream"
		s := start(t, m, nil, realBudget, handle("/events", ticking(eventStream, 100*time.Millisecond)),
			stream("/lines", ticking("application/x-ndjson", 100*time.Millisecond)), handle("/told", events))
		ending, told := s.getLater("/events"), s.getLater("/told")
		time.Sleep(42 * time.Second) // so it ends by itself within its grace
		long := []<-chan reply{s.getLater("/events"), s.getLater("/lines")}
		time.Sleep(soon)
		s.wantClean(s.beginStop())
		testkit.Receive(t, ending).want(t, 200, "the end")
		testkit.Receive(t, told).want(t, 200, "")
		for _, got := range long {
			testkit.Receive(t, got).wantCut(t)
		}
	}))
}

// A child hears of its parent's end without a call to the parent, so nothing shows that the handler has seen it.
func TestADownloadThatAChildContextStopsShortIsCut(t *testing.T) {
	eachAlone(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		entered := make(chan bool, 3)
		export := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			query, cancel := context.WithCancel(r.Context())
			defer cancel()
			if r.URL.Path != "/explains" {
				hello(w, r)
			}
			entered <- true
			if <-query.Done(); r.URL.Path == "/explains" {
				http.Error(w, "nothing was charged", http.StatusConflict)
			}
		})
		s := start(t, m, nil, budget(fxdrain.Options{Timeout: 11 * time.Second, Reserve: 10 * time.Second}),
			handle("/", export), route(fxhttp.Route{Pattern: "/own", Handler: export, Timeout: soon}))
		s.get("/own").wantCut(t)
		begun, notBegun := s.getLater("/"), s.getLater("/explains")
		for range 3 {
			testkit.Receive(t, entered)
		}
		s.beginStop()
		testkit.Receive(t, begun).wantCut(t)
		testkit.Receive(t, notBegun).want(t, 409, "nothing was charged")
	}))
}

func TestEachLimitThatBitesNamesItsSettingOnce(t *testing.T) {
	each(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		g := newGate(t)
		s := start(t, m, func(o *fxhttp.Options) {
			o.MaxBodyBytes, o.MaxHeaderBytes, o.ReadTimeout, o.RequestTimeout = 1, 1<<10, enough, 2*enough
		},
			handle("/", measure), route(fxhttp.Route{Pattern: "/own", Handler: http.HandlerFunc(measure), MaxBodyBytes: 2}),
			handle("/hangs", g.ServeHTTP), route(fxhttp.Route{Pattern: "/one", Handler: g, MaxInFlight: 1, Timeout: -1}))
		s.getLater("/one")
		testkit.Receive(t, g.entered)
		for range 2 {
			s.post("/", strings.NewReader("xx")).want(t, 413, "")
			s.post("/own", unsized("xxx")).want(t, 413, "")
			s.get("/one").want(t, 503, "")
			s.get("/hangs").want(t, 504, "")
			stalled, end := io.Pipe()
			time.AfterFunc(3*enough/2, func() { _ = end.Close() })
			s.post("/", stalled).want(t, 400, "")
		}
		settings := []string{"HTTP_MAX_BODY_BYTES", "Route.MaxBodyBytes", "Route.MaxInFlight", "HTTP_REQUEST_TIMEOUT", "HTTP_READ_TIMEOUT", "HTTP_MAX_HEADER_BYTES"}
		if m.http2 {
			f := s.dialHTTP2() // 60 fields from HPACK's static table
			f.send(frame{headersFrame, endStream | endHeaders, 1, []byte("\x82\x86\x84" + strings.Repeat("\x90", 60))})
			wantText(t, string(f.await(dataFrame).payload), "431")
		} else {
			slow := s.dial().write("GET / HTTP/1.1\r\n")
			large := s.dial()
			go func() { _, _ = fmt.Fprintf(large, "GET / HTTP/1.1\r\nCookie: %8000s\r\n\r\n", "x") }()
			large.reply().want(t, 431, "")
			_, _ = io.ReadAll(slow)
			settings = append(settings, "HTTP_READ_HEADER_TIMEOUT")
		}
		for _, setting := range settings {
			s.awaitLimit(setting)
		}
	}))
}
