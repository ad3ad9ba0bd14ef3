package fxhttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func stream(pattern string, h http.HandlerFunc) fx.Option {
	return route(fxhttp.Route{Pattern: pattern, Handler: h, Stream: true})
}

func streamGrace(d time.Duration) func(*fxhttp.Options) {
	return func(o *fxhttp.Options) { o.StreamGrace = d }
}

// pool is a resource that fails the stop if it is closed before done is set.
func pool(done *atomic.Bool) fx.Option {
	return fx.Invoke(func(lc fx.Lifecycle) {
		lc.Append(fx.StopHook(func() error {
			if !done.Load() {
				return errors.New("the pool was closed under a stream")
			}
			return nil
		}))
	})
}

func TestServerSentEventsSayGoodbye(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		var done atomic.Bool
		var server *fxhttp.Server
		s := start(t, m, streamGrace(forever), delay(0), pool(&done), fx.Populate(&server), stream("/feed", func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			<-fxhttp.Draining(r.Context())
			<-server.ListenerClosed()
			fmt.Fprintf(w, "data: goodbye %v\n\n", r.Context().Err())
			done.Store(true)
		}))
		resp, err := s.client.Get(s.url("/feed"))
		stopped := s.beginStop()
		read(resp, err).want(t, 200, "goodbye <nil>")
		s.wantClean(stopped)
	})
}

func TestStreamsThatDoNotWatchTheDrainEndAfterTheirGrace(t *testing.T) {
	eachAlone(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		entered := make(chan bool, 3)
		s := start(t, m, func(o *fxhttp.Options) { o.StreamGrace, o.WriteStallTimeout = soon, forever }, delay(0),
			stream("/feed", func(w http.ResponseWriter, r *http.Request) {
				hello(w, r)
				entered <- true
				<-r.Context().Done()
				fmt.Fprint(w, errors.Is(context.Cause(r.Context()), fxdrain.ErrDeadline))
			}),
			stream("/poll", func(_ http.ResponseWriter, r *http.Request) { entered <- true; <-r.Context().Done() }),
			stream("/flood", func(w http.ResponseWriter, _ *http.Request) {
				entered <- true
				for err := error(nil); err == nil; {
					_, err = w.Write(make([]byte, 1<<20))
				}
			}))
		feed, poll := s.getLater("/feed"), s.getLater("/poll")
		unread, err := s.otherClient().Get(s.url("/flood"))
		for range 3 {
			testkit.Receive(t, entered)
		}
		stopped := s.beginStop()
		cancelled := testkit.Receive(t, feed)
		cancelled.wantCut(t)
		wantText(t, cancelled.body, "hellotrue")
		testkit.Receive(t, poll).want(t, 503, "shutting_down")
		s.wantClean(stopped)
		read(unread, err).wantCut(t)
	}))
}

func TestHijackedConnectionsThatIgnoreTheDrain(t *testing.T) {
	each(t, http1Modes, func(t *testing.T, m mode) {
		s := start(t, m, streamGrace(0), delay(0), stream("/", echoHijacked))
		c := s.dial().send("GET /").wantLine("tcp")
		s.wantClean(s.beginStop())
		c.wantClosed()
	})
}

// echoHijacked names its network, and echoes until the connection ends.
func echoHijacked(w http.ResponseWriter, _ *http.Request) {
	c, _, _ := w.(http.Hijacker).Hijack()
	fmt.Fprintln(c, c.(interface{ NetConn() net.Conn }).NetConn().LocalAddr().Network())
	go func() { _, _ = io.Copy(c, c); _ = c.Close() }()
}

func TestNoHeaderOfARequestMakesAStream(t *testing.T) {
	t.Parallel()
	s := start(t, http1, func(o *fxhttp.Options) { o.RequestTimeout = soon }, handle("/", func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	for _, headers := range [][]string{nil, {"Accept: text/event-stream"}, {"Connection: Upgrade", "Upgrade: websocket"}} {
		s.dial().send("GET /", headers...).reply().want(t, 504, timeoutBody)
	}
	if fxhttp.Draining(t.Context()) != nil {
		t.Error("a context from elsewhere has a drain")
	}
}

func TestAStreamsUploadOutlivesTheReadTimeout(t *testing.T) {
	each(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, func(o *fxhttp.Options) { o.ReadTimeout, o.MaxBodyBytes = enough, 10 }, handle("/", measure), stream("/stream", measure))
		upload := func(path string) (*io.PipeWriter, <-chan reply) {
			body, send := io.Pipe()
			t.Cleanup(func() { _ = send.Close() })
			got := make(chan reply, 1)
			go func() { got <- s.post(path, body) }()
			_, _ = io.WriteString(send, "one ")
			return send, got
		}
		send, streamed := upload("/stream")
		testkit.Until(t, "the stream runs", func() bool { return s.Held() > 0 })
		_, ordinary := upload("/")
		testkit.Receive(t, ordinary).want(t, 400, "") // so the stream's ReadTimeout has passed too
		_, _ = io.WriteString(send, "two")
		_ = send.Close()
		testkit.Receive(t, streamed).want(t, 200, "7 bytes")
		s.post("/stream", unsized("eleven long")).want(t, 413, tooLargeBody)
	}))
}

// net/http reads what is left of a body before it sends the response.
func TestAStreamThatHasEndedDoesNotWaitForeverForItsUpload(t *testing.T) {
	each(t, http1Modes, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, func(o *fxhttp.Options) { o.ReadTimeout = enough }, stream("/", hello))
		c := s.dial().send("POST /", "Content-Length: 10")
		c.reply().want(t, 200, "hello")
		c.wantClosed()
	}))
}

func TestTheStopWaitsForAHandlerWithNoConnection(t *testing.T) {
	for name, tc := range map[string]struct {
		route      fxhttp.Route
		middleware []func(http.Handler) http.Handler
	}{
		"a stream":                       {route: fxhttp.Route{Stream: true}},
		"after its 504":                  {route: fxhttp.Route{Timeout: time.Second}},
		"after its middleware has ended": {fxhttp.Route{Timeout: time.Second}, []func(http.Handler) http.Handler{wrapWriter}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var done atomic.Bool
				var server *fxhttp.Server
				tc.route.Pattern = "/"
				tc.route.Handler = http.HandlerFunc(func(http.ResponseWriter, *http.Request) { time.Sleep(time.Minute); done.Store(true) })
				app, _ := newApp(fxhttp.Module, delay(0), pool(&done), route(tc.route), use(tc.middleware...), fx.Populate(&server),
					configured(func(o *fxhttp.Options) {
						o.Listener, o.StreamGrace = newMemoryListener(), forever
					}))
				if err := app.Start(t.Context()); err != nil {
					t.Fatal(err)
				}
				go server.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
				time.Sleep(2 * time.Second)
				if err := app.Stop(t.Context()); err != nil || !done.Load() {
					t.Errorf("the stop returned %v, and the handler had finished: %t", err, done.Load())
				}
			})
		})
	}
}
