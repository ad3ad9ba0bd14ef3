package fxhttp_test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// realBudget is the default of a deployed service, which draintest would shorten.
var realBudget = budget(fxdrain.Options{Delay: 5 * time.Second, Timeout: 25 * time.Second})

// callUntilSentAway sends a request every 100 ms, and returns at a GOAWAY.
func (f *framer) callUntilSentAway() {
	for stream := uint32(1); ; stream += 2 {
		for f.get(stream); ; {
			fr, err := f.next()
			if err != nil {
				f.t.Fatal(err)
			}
			if fr.kind == goAwayFrame {
				_ = f.Close()
				return
			}
			if fr.kind == dataFrame && fr.flags&endStream != 0 {
				break
			}
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func TestAnHTTP2ClientIsSentAwayAfterTheDelayAndThenEverMoreSeldom(t *testing.T) {
	for routing, want := range map[time.Duration]string{4 * time.Second: "[5]", 5500 * time.Millisecond: "[5 6]", 8 * time.Second: "[5 6 7 9]"} {
		t.Run(fmt.Sprint("routed for ", routing), func(t *testing.T) {
			each(t, http2Modes, inVirtualTime(func(t *testing.T, m mode) {
				s := start(t, m, nil, realBudget, handle("/", hello))
				c, began, stopped := s.dialHTTP2(), time.Now(), s.beginStop()
				var seconds []int
				for ; ; c = s.dialHTTP2() {
					c.callUntilSentAway()
					if seconds = append(seconds, int(time.Since(began).Seconds())); time.Since(began) > routing {
						break
					}
				}
				left := time.Now()
				if s.wantClean(stopped); fmt.Sprint(seconds) != want || time.Since(left) > 1200*time.Millisecond {
					t.Errorf("it was sent away after %v seconds, want %s, and the stop went on for %v", seconds, want, time.Since(left))
				}
			}))
		})
	}
}

// Java's client fails all that it has in flight on any GOAWAY.
func TestTheGoAwayWaitsForAGapBetweenRequests(t *testing.T) {
	each(t, http2Modes, inVirtualTime(func(t *testing.T, m mode) {
		for _, takes := range []time.Duration{5500 * time.Millisecond, 7 * time.Second} {
			s := start(t, m, nil, realBudget, handle("/", func(w http.ResponseWriter, r *http.Request) { time.Sleep(takes); hello(w, r) }))
			c := s.dialHTTP2().get(1)
			stopped := s.beginStop()
			if takes < 6*time.Second {
				c.wantHello()
				c.wantGoAway(anyStream, 0)
			} else { // no gap comes soon
				c.wantGoAway(anyStream, 0)
				c.wantHello()
			}
			_ = c.Close()
			s.wantClean(stopped)
		}
	}))
}

// A GOAWAY on a timer would meet the next request on its way, or in its handler.
func TestTheGoAwayWaitsForAClientThatPausesBetweenRequests(t *testing.T) {
	each(t, http2Modes, inVirtualTime(func(t *testing.T, m mode) {
		const takes = 500 * time.Millisecond
		for _, pause := range []time.Duration{50 * time.Millisecond, 200 * time.Millisecond} {
			s := start(t, m, nil, realBudget, handle("/", func(w http.ResponseWriter, r *http.Request) { time.Sleep(takes); hello(w, r) }))
			c, stopped := s.dialHTTP2(), s.beginStop()
			time.Sleep(5*time.Second - takes - pause/2) // the delay ends in the pause
			c.get(1).wantHello()
			time.Sleep(pause)
			c.get(3).wantHello()
			c.wantGoAway(anyStream, 0)
			_ = c.Close()
			s.wantClean(stopped)
		}
	}))
}

// events begins an event stream, and returns when it is told to or cancelled.
func events(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "text/event-stream")
	w.(http.Flusher).Flush()
	select {
	case <-fxhttp.Draining(r.Context()):
	case <-r.Context().Done():
	}
}

func TestEventStreamsReconnectOnceAndElsewhere(t *testing.T) {
	each(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		const streams = 20
		var opened atomic.Int64
		s := start(t, m, nil, realBudget, handle("/", func(w http.ResponseWriter, r *http.Request) {
			if opened.Add(1) > 10*streams {
				panic(http.ErrAbortHandler) // or virtual time would never move
			}
			events(w, r)
		}))
		var clients sync.WaitGroup
		for range streams {
			clients.Go(func() {
				for s.get("/").err == nil {
					continue
				}
			})
			time.Sleep(soon)
		}
		stopped := s.beginStop()
		time.Sleep(4 * time.Second)
		s.memory.unrouted.Store(true)
		clients.Wait()
		if s.wantClean(stopped); opened.Load() != streams {
			t.Errorf("%d streams were opened %d times", streams, opened.Load())
		}
	}))
}

func TestWebSocketsLeaveSpreadOverSeconds(t *testing.T) {
	for name, wait := range map[string]func(*http.Request) <-chan struct{}{
		"told":      func(r *http.Request) <-chan struct{} { return fxhttp.Draining(r.Context()) },
		"cancelled": func(r *http.Request) <-chan struct{} { return r.Context().Done() },
	} {
		t.Run(name, func(t *testing.T) {
			each(t, []mode{http1}, inVirtualTime(func(t *testing.T, m mode) {
				const sockets = 200
				left := make(chan time.Time, sockets)
				s := start(t, m, nil, realBudget, handle("/", func(w http.ResponseWriter, r *http.Request) {
					c, _, _ := w.(http.Hijacker).Hijack()
					defer c.Close()
					_, _ = io.WriteString(c, "hi\n")
					<-wait(r)
					left <- time.Now()
				}))
				for range sockets {
					s.dial().send("GET /").wantLine("hi")
				}
				began := time.Now()
				s.wantClean(s.beginStop())
				var after []time.Duration
				for range sockets {
					after = append(after, testkit.Receive(t, left).Sub(began))
				}
				slices.Sort(after)
				if first, median, last := after[0], after[sockets/2], after[sockets-1]; first < 5*time.Second || median-first < time.Second || last-median < time.Second || last > 10100*time.Millisecond {
					t.Errorf("the first left after %v, half after %v and the last after %v", first, median, last)
				}
			}))
		})
	}
}

func TestAProxysHTTP2HealthChecksDoNotKeepTheListenerOpen(t *testing.T) {
	each(t, http2Modes, inVirtualTime(func(t *testing.T, m mode) {
		for name, client := range map[string]func(*service) *http.Client{
			"on one connection": func(s *service) *http.Client { return s.client },
			"on a new one each": (*service).otherClient,
		} {
			s := start(t, m, nil, realBudget)
			began, stopped := time.Now(), s.beginStop()
			for read(client(s).Get(s.url("/health/ready"))).err == nil {
				time.Sleep(300 * time.Millisecond)
			}
			if s.wantClean(stopped); time.Since(began) > 6500*time.Millisecond {
				t.Errorf("with checks %s the stop took %v", name, time.Since(began))
			}
		}
	}))
}

func TestAClientThatNeverFinishedAskingFailsNoStop(t *testing.T) {
	each(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		for path, status := range map[string]int{"/reads": 503, "/does-not": 200} {
			s := start(t, m, nil, realBudget, handle("/reads", measure), handle("/does-not", hello))
			body, send := io.Pipe()
			got := make(chan reply, 1)
			go func() { got <- s.post(path, body) }()
			_, _ = io.WriteString(send, "half")
			time.Sleep(enough)
			began := time.Now()
			if s.wantClean(s.beginStop()); time.Since(began) > 13*time.Second {
				t.Errorf("with %s the stop took %v", path, time.Since(began))
			}
			_ = send.Close()
			if testkit.Receive(t, got).want(t, status, ""); status == 503 {
				s.awaitLog("the stop gave up on a client that never finished its request")
			}
		}
	}))
}

func TestAStopWaitsForAnUploadThatMovesAndForAHandlerThatIgnoredOne(t *testing.T) {
	each(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, nil, realBudget, handle("/", measure), handle("/ignores", func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush() // net/http reads past the body, and then only watches for a hang-up
			time.Sleep(14 * time.Second)
			fmt.Fprint(w, r.Context().Err())
		}))
		body, send := io.Pipe()
		moving, ignored := make(chan reply, 1), make(chan reply, 1)
		go func() { moving <- s.post("/", body) }()
		go func() { ignored <- s.post("/ignores", strings.NewReader("{}")) }()
		time.Sleep(enough)
		stopped := s.beginStop()
		for range 7 {
			time.Sleep(2 * time.Second)
			_, _ = io.WriteString(send, "x")
		}
		_ = send.Close()
		testkit.Receive(t, moving).want(t, 200, "7 bytes")
		testkit.Receive(t, ignored).want(t, 200, "<nil>")
		s.wantClean(stopped)
	}))
}

func TestTheAdminPortSpeaksHTTP2(t *testing.T) {
	t.Parallel()
	var admin *fxhttp.AdminServer
	s := start(t, http1, nil, fxhttp.Admin, fx.Populate(&admin))
	read(cleartext.client(t).Get(cleartext.url(admin.Addr())+"/health/ready")).want(t, 200, "ready")
	if s.wantClean(s.beginStop()); s.logs.FilterMessageSnippet("while it was in use").Len() > 0 {
		t.Errorf("logged %v", s.logs.All())
	}
}
