package fxhttp_test

import (
	"bufio"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// poolCapacity is how many requests a second a pooled handler can serve.
const poolCapacity = 500

// pooled is a handler that needs one of ten connections for 20 ms.
func pooled() http.HandlerFunc {
	conns := make(chan struct{}, 10)
	return func(_ http.ResponseWriter, r *http.Request) {
		select {
		case conns <- struct{}{}:
			time.Sleep(20 * time.Millisecond)
			<-conns
		case <-r.Context().Done():
		}
	}
}

// simulation is a server in virtual time, which is called with no socket.
type simulation struct {
	*fxhttp.Server
	logs *observer.ObservedLogs
}

func simulate(t *testing.T, configure func(*fxhttp.Options), routes ...fx.Option) simulation {
	var s simulation
	app, logs := newApp(fxhealth.Module, fxhttp.Module, configured(configure), fx.Options(routes...), fx.Populate(&s.Server))
	if app.Err() != nil {
		t.Fatal(app.Err())
	}
	s.logs = logs
	return s
}

// offer sends requests at random times, and counts each path's statuses. A 200
// that took over a second counts as status 0.
func (s simulation) offer(perSecond float64, d time.Duration, paths ...string) map[string]map[int]int {
	var mu sync.Mutex
	var wg sync.WaitGroup
	statuses, rng := map[string]map[int]int{}, rand.New(rand.NewPCG(1, 2))
	for _, path := range paths {
		statuses[path] = map[int]int{}
	}
	for end := time.Now().Add(d); time.Now().Before(end); {
		time.Sleep(time.Duration(rng.ExpFloat64() / perSecond * float64(time.Second)))
		path := paths[rng.IntN(len(paths))]
		wg.Go(func() {
			w, began := httptest.NewRecorder(), time.Now()
			s.ServeHTTP(w, &http.Request{Method: http.MethodGet, URL: &url.URL{Path: path}, ProtoMajor: 1, ProtoMinor: 1})
			if w.Code == http.StatusOK && time.Since(began) > time.Second {
				w.Code = 0
			}
			mu.Lock()
			defer mu.Unlock()
			statuses[path][w.Code]++
		})
	}
	wg.Wait()
	return statuses
}

func byDefault(*fxhttp.Options) {}

func TestTheAdaptiveLimitEngagesAndLiftsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := simulate(t, byDefault, handle("/orders", pooled()))
		if got := s.offer(poolCapacity/2, 3*time.Second, "/orders")["/orders"]; len(got) != 1 || got[200] == 0 {
			t.Errorf("a healthy service answered %v", got)
		}
		got := s.offer(4*poolCapacity, 8*time.Second, "/orders", "/health/live")
		if got["/orders"][200] < 8*poolCapacity*8/10 || got["/orders"][503] == 0 || len(got["/health/live"]) != 1 || got["/health/live"][200] == 0 {
			t.Errorf("at twice the capacity the answers were %v", got)
		}
		s.offer(poolCapacity/5, 20*time.Second, "/orders")

		for _, message := range []string{"adaptive limit engaged", "adaptive limit lifted"} {
			records := s.logs.FilterMessage(message).All()
			if len(records) != 1 || records[0].ContextMap()["route"] != "/orders" || records[0].ContextMap()["reason"] == "" {
				t.Errorf("%q was logged as %v", message, records)
			}
		}
		if s.logs.Len() != 2 || s.Held() != 0 {
			t.Errorf("%d slots are held, and the log has %v", s.Held(), s.logs.All())
		}
	})
}

func TestTheAdaptiveLimitSparesCriticalRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared := pooled()
		s := simulate(t, byDefault, handle("/browse", shared), route(fxhttp.Route{Pattern: "/pay", Handler: shared, Critical: true}))
		paths := []string{"/pay", "/browse", "/browse", "/browse", "/browse"}
		s.offer(poolCapacity/2, 3*time.Second, paths...)
		got := s.offer(2*poolCapacity, 12*time.Second, paths...)
		refused := func(path string) float64 { return float64(got[path][503]) / float64(got[path][503]+got[path][200]) }
		if refused("/pay") > 0.1 || refused("/browse") < 0.4 {
			t.Errorf("the answers were %v", got)
		}
	})
}

func TestWhatTheAdaptiveLimitLeavesAlone(t *testing.T) {
	for name, tc := range map[string]struct {
		variable string
		route    fxhttp.Route
	}{
		"HTTP_ADAPTIVE=false": {"false", fxhttp.Route{}},
		"a stream":            {"true", fxhttp.Route{Stream: true}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("HTTP_ADAPTIVE", tc.variable)
			synctest.Test(t, func(t *testing.T) {
				tc.route.Pattern, tc.route.Handler = "/", pooled()
				s := simulate(t, byDefault, route(tc.route))
				s.offer(poolCapacity/2, 3*time.Second, "/")
				if got := s.offer(2*poolCapacity, 3*time.Second, "/")["/"]; got[503] > 0 || got[0] == 0 {
					t.Errorf("the answers were %v, want late ones and no refusal", got)
				}
			})
		})
	}
}

func TestTheEndpointsOfAMountedRouterAreLimitedApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mux := http.NewServeMux()
		mux.Handle("/api/hunter2/{id}", pooled())
		mux.HandleFunc("/api/orders/{id}", func(http.ResponseWriter, *http.Request) { time.Sleep(20 * time.Millisecond) })
		s := simulate(t, byDefault, route(fxhttp.Route{Pattern: "/api/", Handler: mux}))
		paths := []string{"/api/orders/1", "/api/hunter2/1", "/api/hunter2/2"}
		s.offer(poolCapacity, 3*time.Second, paths...)
		got := s.offer(3*poolCapacity, 10*time.Second, paths...)
		if served := got[paths[1]][200] + got[paths[2]][200]; len(got[paths[0]]) != 1 || got[paths[0]][200] == 0 || served < 10*poolCapacity*3/4 {
			t.Errorf("the answers were %v", got)
		}
		if records := s.logs.All(); len(records) != 1 || records[0].ContextMap()["route"] != "/api/" || strings.Contains(fmt.Sprint(records), "hunter2") {
			t.Errorf("want one record, with the route and nothing of a path, which may hold a secret: %v", records)
		}
	})
}

func TestAHandlersOwnDeadlineCountsAsATimeout(t *testing.T) {
	for _, status := range []int{http.StatusGatewayTimeout, http.StatusInternalServerError} {
		for _, healthyFor := range []time.Duration{0, 5 * time.Second} {
			synctest.Test(t, func(t *testing.T) {
				hangsFrom := time.Now().Add(healthyFor)
				var waiting atomic.Int64
				s := simulate(t, byDefault, handle("/orders", func(w http.ResponseWriter, _ *http.Request) {
					if time.Now().Before(hangsFrom) {
						time.Sleep(20 * time.Millisecond)
						return
					}
					waiting.Add(1)
					defer waiting.Add(-1)
					time.Sleep(5 * time.Second)
					w.WriteHeader(status)
				}))
				var later atomic.Int64
				time.AfterFunc(39*time.Second, func() { later.Store(waiting.Load()) })
				if got := s.offer(50, 40*time.Second, "/orders")["/orders"]; got[503] == 0 || later.Load() > 50 {
					t.Errorf("with a %d after %v of health, %d were still waiting, and the answers were %v", status, healthyFor, later.Load(), got)
				}
			})
		}
	}
}

func TestTheAdaptiveLimitAllocatesNothing(t *testing.T) {
	allocations := func(adaptive bool) float64 {
		s := simulate(t, func(o *fxhttp.Options) { o.Adaptive = adaptive }, handle("/", func(http.ResponseWriter, *http.Request) {}))
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/orders/17", nil)
		fewest := math.Inf(1)
		for range 100 { // the race detector makes pools drop things at random
			fewest = min(fewest, testing.AllocsPerRun(1, func() { s.ServeHTTP(w, r) }))
		}
		return fewest
	}
	if on, off := allocations(true), allocations(false); on > off {
		t.Errorf("a request makes %v allocations, and %v without the limit", on, off)
	}
}

// hijackable is a recorder with a connection to give up.
type hijackable struct{ *httptest.ResponseRecorder }

func (hijackable) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	c, _ := net.Pipe()
	return c, nil, nil
}

func TestWebSocketsInAMountedRouterAreNoBacklog(t *testing.T) {
	logs := wantNoBacklog(t, func(w http.ResponseWriter, _ *http.Request) {
		c, _, _ := w.(http.Hijacker).Hijack()
		time.Sleep(30 * time.Second)
		_ = c.Close()
	})
	if logs.Len() > 0 {
		t.Errorf("logged %v", logs.All())
	}
}

func TestServerSentEventsInAMountedRouterAreNoBacklog(t *testing.T) {
	for _, contentType := range []string{"text/event-stream", "Text/Event-Stream ; charset=utf-8"} {
		wantNoBacklog(t, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", contentType)
			for i := 0; i < 3 && r.Context().Err() == nil && http.NewResponseController(w).Flush() == nil; i++ {
				time.Sleep(10 * time.Second)
			}
		})
	}
}

// wantNoBacklog opens a thousand streams beside healthy requests, in one mounted router.
// It returns what was logged.
func wantNoBacklog(t *testing.T, stream http.HandlerFunc) (logs *observer.ObservedLogs) {
	synctest.Test(t, func(t *testing.T) {
		mux := http.NewServeMux()
		mux.Handle("/orders", pooled())
		mux.Handle("/stream", stream)
		s := simulate(t, byDefault, route(fxhttp.Route{Pattern: "/", Handler: mux}))
		s.offer(20, 10*time.Second, "/orders")
		var streams sync.WaitGroup
		streams.Go(func() {
			for i := range 1000 { // ever faster, as when another replica's clients come over
				time.Sleep(10 * time.Second / time.Duration(10+i))
				streams.Go(func() {
					defer func() { _ = recover() }() // as net/http does, for a response that its timeout cuts
					s.ServeHTTP(hijackable{httptest.NewRecorder()}, httptest.NewRequest(http.MethodGet, "/stream", nil))
				})
			}
		})
		got := s.offer(20, 80*time.Second, "/orders")["/orders"]
		if limits := s.logs.FilterMessageSnippet("adaptive"); len(got) != 1 || limits.Len() > 0 {
			t.Errorf("a healthy service answered %v, and logged %v", got, limits.All())
		}
		streams.Wait()
		logs = s.logs
	})
	return logs
}

func TestTheAdaptiveLimitIsNotBlindedByFlushes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mux, work := http.NewServeMux(), pooled()
		mux.HandleFunc("/orders", func(w http.ResponseWriter, r *http.Request) { w.(http.Flusher).Flush(); work(w, r) })
		mux.HandleFunc("/feed", func(w http.ResponseWriter, _ *http.Request) { // if each flush ended it, these would hide the backlog
			w.Header().Set("Content-Type", "text/event-stream")
			for range 3 {
				w.(http.Flusher).Flush()
			}
		})
		s := simulate(t, byDefault, route(fxhttp.Route{Pattern: "/", Handler: mux}))
		s.offer(poolCapacity, 3*time.Second, "/orders", "/feed")
		if got := s.offer(6*poolCapacity, 2*time.Second, "/orders", "/feed")["/orders"]; got[503] == 0 {
			t.Errorf("at three times the capacity the answers were %v", got)
		}
	})
}

func TestFixedLimitsAreCeilingsOverTheAdaptiveOne(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	s := start(t, http1, byDefault, route(fxhttp.Route{Pattern: "/", Handler: g, MaxInFlight: 1, Critical: true}))
	s.getLater("/")
	testkit.Receive(t, g.entered)
	s.get("/").want(t, 503, overloadedBody)
}
