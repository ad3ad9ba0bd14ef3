package fxhttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

const (
	soon = 30 * time.Millisecond
	// enough lets a handler on a busy machine begin its response before the deadline.
	enough = time.Second

	timeoutBody = `{"error":"request_timeout"}`
)

func timed(timeout time.Duration, h http.HandlerFunc) fxhttp.Route {
	return fxhttp.Route{Pattern: "/", Timeout: timeout, Handler: h}
}

func TestAHandlerThatIgnoresItsTimeout(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		g, wrote := newGate(t), make(chan error, 1)
		s := start(t, m, func(o *fxhttp.Options) { o.RequestTimeout, o.MaxInFlight = soon, 1 },
			handle("GET /slow/{id}", func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Set-Cookie", "half=done")
				w.WriteHeader(http.StatusCreated)
				g.ServeHTTP(httptest.NewRecorder(), r)
				_, err := w.Write([]byte("late"))
				wrote <- err
			}))

		got := s.get("/slow/7?token=secret").want(t, 504, timeoutBody)
		if got.header.Get("Set-Cookie") != "" || got.header.Get("Content-Type") != "application/json" || got.close == m.http2 {
			t.Errorf("the 504 has headers %v and close=%t", got.header, got.close)
		}
		s.client.CloseIdleConnections()
		ctx := testkit.Receive(t, g.entered)
		if !errors.Is(ctx.Err(), context.DeadlineExceeded) {
			t.Errorf("the context says %v", ctx.Err())
		}
		s.get("/slow/8").want(t, 503, "overloaded") // it still has its slot

		stopped := s.beginStop()
		testkit.Receive(t, s.ListenerClosed())
		if len(stopped) > 0 {
			t.Fatalf("the stop returned %v and did not wait for the handler", <-stopped)
		}
		g.open()
		if err := testkit.Receive(t, wrote); !errors.Is(err, http.ErrHandlerTimeout) {
			t.Errorf("a late write returned %v", err)
		}
		s.wantClean(stopped)
		if fields := s.awaitLog("request timed out"); fields["route"] != "GET /slow/{id}" || fields["path"] != "/slow/7" {
			t.Errorf("logged %v", fields)
		}
	})
}

func TestWhatAHandlerSaysOnSeeingItsDeadlineIsNotSent(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		errs := make(chan error, 1)
		s := start(t, m, nil, route(timed(time.Millisecond, func(w http.ResponseWriter, r *http.Request) {
			child, cancel := context.WithCancel(r.Context())
			defer cancel()
			<-child.Done()
			http.Error(w, "the database failed", http.StatusInternalServerError)
			errs <- errors.Join(child.Err(), context.Cause(r.Context()))
		})))
		for range 30 {
			s.get("/").want(t, 504, timeoutBody)
			if err := testkit.Receive(t, errs); errors.Is(err, context.Canceled) {
				t.Fatalf("the context says %v", err)
			}
		}
	})
}

func TestHandlersThatFinishAtTheirDeadline(t *testing.T) {
	eachAlone(t, []mode{http1, http1Wrapped, {name: "h2c", http2: true}}, func(t *testing.T, m mode) {
		var n, answered, timedOut atomic.Int64
		// On a busy machine so many timeouts are an overload, and the adaptive limit would refuse some.
		s := start(t, m, func(o *fxhttp.Options) { o.Adaptive = false }, route(timed(10*time.Millisecond, func(w http.ResponseWriter, r *http.Request) {
			deadline, _ := r.Context().Deadline()
			time.Sleep(time.Until(deadline) - time.Duration(n.Add(1)%50)*100*time.Microsecond)
			w.Header().Set("Whole", "yes")
			_, _ = io.WriteString(w, "first half, ")
			time.Sleep(time.Until(deadline))
			_, _ = io.WriteString(w, "second half")
		})))
		var clients sync.WaitGroup
		for range 10 {
			clients.Go(func() {
				for range 100 {
					switch got := s.post("/", nil); {
					case got.err == nil && got.status == 200 && got.body == "first half, second half" && got.header.Get("Whole") == "yes":
						answered.Add(1)
					case got.err == nil && got.status == 504 && got.body == timeoutBody+"\n" && got.header.Get("Whole") == "":
						timedOut.Add(1)
					default:
						t.Errorf("got %+v", got)
					}
				}
			})
		}
		clients.Wait()
		if answered.Load() == 0 || timedOut.Load() == 0 {
			t.Errorf("%d answered and %d timed out: the test missed the deadline's edge", answered.Load(), timedOut.Load())
		}
	})
}

func TestAResponseThatOutlivesItsTimeoutIsCut(t *testing.T) {
	each(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		g := newGate(t)
		s := start(t, m, func(o *fxhttp.Options) { o.RequestTimeout = enough },
			handle("/hangs", func(w http.ResponseWriter, r *http.Request) { hello(w, r); g.ServeHTTP(w, r) }),
			handle("/stops-short", func(w http.ResponseWriter, r *http.Request) { hello(w, r); <-r.Context().Done() }))
		hangs := s.getLater("/hangs")
		s.get("/stops-short").wantCut(t)
		testkit.Receive(t, hangs).wantCut(t)
	}))
}

func TestACopyFromASilentSourceStillTimesOut(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		silent, end, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		s := start(t, m, nil, route(timed(soon, func(w http.ResponseWriter, _ *http.Request) {
			defer silent.Close()
			_, _ = io.Copy(w, silent)
		})))
		defer end.Close()
		s.get("/").want(t, 504, timeoutBody)
	})
}

func TestAStalledUploadTimesOutAndFreesItsSlot(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		s := start(t, m, func(o *fxhttp.Options) { o.ReadTimeout = -1 },
			route(timed(10*soon, func(w http.ResponseWriter, r *http.Request) {
				if _, err := io.ReadAll(r.Body); err != nil {
					http.Error(w, err.Error(), http.StatusBadRequest)
				}
			})))
		if m.http2 {
			stalled, end := io.Pipe()
			defer end.Close()
			s.post("/", stalled).want(t, 504, timeoutBody)
		} else {
			s.dial().send("POST /", "Content-Length: 10").write("half").reply().want(t, 504, timeoutBody)
		}
		s.awaitRest()
	})
}

func TestAClientThatDoesNotReadFreesItsSlot(t *testing.T) {
	file := filepath.Join(t.TempDir(), "large")
	if err := errors.Join(os.WriteFile(file, nil, 0o600), os.Truncate(file, 1<<30)); err != nil {
		t.Fatal(err)
	}
	eachAlone(t, modes, func(t *testing.T, m mode) {
		flood := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, file) })
		s := start(t, m, func(o *fxhttp.Options) { o.RequestTimeout, o.WriteStallTimeout = enough, 2*enough },
			handle("/default", flood), route(fxhttp.Route{Pattern: "/timed", Handler: flood, Timeout: enough}),
			route(fxhttp.Route{Pattern: "/untimed", Handler: flood, Timeout: -1}),
			route(fxhttp.Route{Pattern: "/stream", Handler: flood, Stream: true}))
		var unread []func() reply
		for _, path := range []string{"/default", "/timed", "/untimed", "/stream"} {
			resp, err := m.client(t).Get(s.url(path)) //nolint:bodyclose // read closes it
			if err != nil {
				t.Fatal(err)
			}
			unread = append(unread, func() reply { return read(resp, nil) })
		}
		s.awaitRest()
		wantText(t, s.logs.FilterMessageSnippet("stopped reading").All(), "HTTP_WRITE_STALL_TIMEOUT")
		for _, rest := range unread {
			if got := rest(); got.status != http.StatusGatewayTimeout { // on a busy machine it may never begin
				got.wantCut(t)
			}
		}
	})
}

func TestRoutesWithoutATimeoutMayBeSilent(t *testing.T) {
	each(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		slow := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			time.Sleep(3 * enough / 2)
			_, limited := r.Context().Deadline()
			fmt.Fprint(w, limited, r.Context().Err())
		})
		s := start(t, m, func(o *fxhttp.Options) { o.RequestTimeout, o.ReadTimeout, o.WriteStallTimeout = soon, enough, enough },
			route(fxhttp.Route{Pattern: "/untimed", Handler: slow, Timeout: -1}),
			route(fxhttp.Route{Pattern: "/stream", Handler: slow, Stream: true}))
		stream := s.getLater("/stream")
		s.get("/untimed").want(t, 200, "false <nil>")
		testkit.Receive(t, stream).want(t, 200, "false <nil>")
	}))
}

func TestReadTimeouts(t *testing.T) {
	each(t, []mode{http1}, inVirtualTime(func(t *testing.T, m mode) {
		echo := func(w http.ResponseWriter, r *http.Request) {
			body, err := io.ReadAll(r.Body)
			fmt.Fprintf(w, "%s %v", body, err)
		}
		s := start(t, m, func(o *fxhttp.Options) { o.ReadHeaderTimeout, o.ReadTimeout = enough, enough },
			handle("/", echo), route(fxhttp.Route{Pattern: "/upload", Handler: http.HandlerFunc(echo), Timeout: time.Minute}))
		idle := s.dial()
		idle.send("GET /").reply().want(t, 200, "")
		upload := s.dial().send("POST /upload", "Content-Length: 4").write("sl")

		for range 2 { // the second round is well past the first two connections' ReadTimeout
			silent, stalled := s.dial(), s.dial().send("POST /", "Content-Length: 4")
			silent.wantClosed()
			stalled.reply().want(t, 200, "i/o timeout")
		}
		idle.send("GET /").reply().want(t, 200, "")
		upload.write("ow").reply().want(t, 200, "slow <nil>")
	}))
}

func TestIdleConnectionsAreClosed(t *testing.T) {
	t.Parallel()
	c := start(t, http1, func(o *fxhttp.Options) { o.IdleTimeout = soon }, handle("/", hello)).dial()
	c.send("GET /").reply().want(t, 200, "hello")
	c.wantClosed()
}

func TestAnEarlierDeadlineFromMiddlewareHolds(t *testing.T) {
	t.Parallel()
	impatient := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			ctx, cancel := context.WithTimeout(r.Context(), soon)
			defer cancel()
			next.ServeHTTP(w, r.WithContext(ctx))
			w.WriteHeader(http.StatusGatewayTimeout)
		})
	}
	s := start(t, http1, nil, use(impatient),
		handle("/", func(w http.ResponseWriter, r *http.Request) {
			<-r.Context().Done()
			if deadline, _ := r.Context().Deadline(); time.Until(deadline) > 0 {
				hello(w, r)
			}
		}))
	if got := s.get("/").want(t, 504, ""); strings.Contains(got.body, "request_timeout") {
		t.Error("the middleware did not get to answer")
	}
}
