package limiter

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func wantEngagedThenLifted(t *testing.T, events []Event, route string) {
	t.Helper()
	if len(events) != 2 || !events[0].Engaged || events[1].Engaged {
		t.Fatalf("the events were %+v, want one engaging and one lifting", events)
	}
	for _, e := range events {
		if e.Route != route || e.Reason == "" {
			t.Errorf("%+v, want the route %q and a reason", e, route)
		}
	}
}

func TestLimitEngagesAndLiftsOnce(t *testing.T) {
	w := newWorld(*firstSeed, 1)
	route := w.route(false)
	w.end = 50
	w.add(flow{route: route, backend: pool(10, 20), rate: interlude(350, 1500, 10, 30)})
	limits := map[float64]int{}
	for _, at := range []float64{9, 29, 49} {
		w.after(at, func() { limits[at] = w.limiters[0].Limits()["/"] })
	}
	w.run()
	wantEngagedThenLifted(t, w.events, "/")
	if limits[9] != 0 || limits[29] < minLimit || limits[29] > 30 || limits[49] != 0 {
		t.Errorf("the limits by time were %v, want one only at 29 s, near the pool's size", limits)
	}
}

func TestLimitLapsesWithoutTraffic(t *testing.T) {
	w := newWorld(*firstSeed, 1)
	route := w.route(false)
	w.end = 10
	w.add(flow{route: route, backend: pool(10, 20), rate: constant(1500)})
	w.run()
	before := w.limiters[0].Limits()["/"]
	w.now += time.Minute.Seconds()
	if after := w.limiters[0].Limits()["/"]; before == 0 || after != 0 {
		t.Errorf("the limit was %d under load and %d a minute later", before, after)
	}
}

func TestLimitShrinksWhenEveryRequestTimesOut(t *testing.T) {
	for name, ms := range map[string]curve{"from the start": constant(1e6), "after a while": jump(20, 1e6, 5)} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(*firstSeed, 1)
			route := w.route(false)
			w.timeout, w.end = .3, 40
			w.add(flow{route: route, backend: unlimited(ms, .25), rate: constant(300)})
			var limit int
			w.after(39, func() { limit = w.limiters[0].Limits()["/"] })
			if w.run(); limit != minLimit || len(w.events) != 1 {
				t.Errorf("the limit was %d, with the events %+v", limit, w.events)
			}
		})
	}
}

// Real goroutines and the real clock's code, for the race detector. The callback uses the route.
func TestConcurrentRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var route *Route
		events := make(chan Event, 100)
		route = New(func(e Event) { route.limiter.Limits(); events <- e }).Route("/", false)
		workers := make(chan struct{}, 10)
		var wg sync.WaitGroup
		for range 4000 {
			time.Sleep(time.Millisecond)
			wg.Go(func() {
				if ticket, ok := route.Admit(); ok {
					workers <- struct{}{}
					time.Sleep(30 * time.Millisecond)
					<-workers
					ticket.Done(Answered)
				}
			})
		}
		wg.Wait()
		if inFlight := route.inFlight.Load(); len(events) != 1 || inFlight != 0 {
			t.Errorf("%d events and %v in flight, want 1 and 0", len(events), inFlight)
		}
	})
}

func TestHealthyRequestsDoNotAllocate(t *testing.T) {
	route := New(func(Event) {}).Route("/", false)
	routed := func() {
		ticket, _ := route.AdmitTo("GET", "/users/1234/orders")
		ticket.Done(Answered)
	}
	for range 100 {
		routed()
	}
	if allocs := testing.AllocsPerRun(1000, func() { serve(route); routed() }); allocs != 0 {
		t.Errorf("%v allocations a request", allocs)
	}
}

func serve(route *Route) {
	if ticket, ok := route.Admit(); ok {
		ticket.Done(Answered)
	}
}

func BenchmarkHealthyRequest(b *testing.B) {
	route := New(func(Event) {}).Route("/", false)
	for b.Loop() {
		serve(route)
	}
}

func TestStuckRequestsAreForgottenWhenTheyEnd(t *testing.T) {
	w := newWorld(*firstSeed, 1)
	route := w.route(false)
	w.end = 25
	w.add(flow{route: route, backend: &backend{ms: constant(20_000)}, rate: constant(1e-9), burst: 100})
	w.add(flow{route: route, backend: pool(10, 20), rate: jump(350, 1500, 5)})
	var meanwhile float64
	w.after(15, func() { meanwhile = route[0].controller.stuck })
	w.run()
	if after := route[0].controller.stuck; meanwhile < 100 || after != 0 {
		t.Errorf("%v requests were taken to be stuck, and %v after all had ended", meanwhile, after)
	}
}

// An overload engages the limit, and then gives way to a dependency that takes seconds and serves everyone.
func TestAWrongLimitSoonLifts(t *testing.T) {
	w := newWorld(*firstSeed, 1)
	w.patience, w.end = 30, 60
	w.add(flow{backend: &backend{size: jump(10, 1e6, 20), ms: jump(20, 3000, 20), sigma: .25}, rate: jump(1000, 200, 20)})
	var shedBy int
	w.after(25, func() { shedBy = w.flows[0].shed })
	w.run()
	wantEngagedThenLifted(t, w.events, "/")
	if later := w.flows[0].shed - shedBy; later > 0 {
		t.Errorf("%d requests were refused over 5 s after the overload had ended", later)
	}
}

func TestQuickFailuresAreAnswers(t *testing.T) {
	w := newWorld(*firstSeed, 1)
	w.timeout = .015
	w.add(flow{backend: unlimited(jump(12, 1e6, 10), .1), rate: jump(300, 3000, 10)})
	w.add(flow{backend: unlimited(constant(1e6), 0), rate: constant(3000)})
	w.end = 15
	if w.run(); len(w.events) > 0 {
		t.Errorf("the events were %+v", w.events)
	}
}
