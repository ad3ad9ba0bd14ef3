package limiter

import (
	"cmp"
	"flag"
	"fmt"
	"math"
	"testing"

	"github.com/fxgrace/fxgrace/internal/testkit"
)

var (
	seeds     = flag.Int("seeds", 1, "how many times to run each scenario; the random ones run ten times as often")
	firstSeed = flag.Uint64("seed", 1, "the first seed")
)

// want is what must hold for one flow, with every seed.
type want struct {
	noneShed bool
	goodput  float64 // at least, in percent
	p99      float64 // at most, in milliseconds, if not zero
}

type scenario struct {
	name     string
	build    func(*world)
	want     []want // for each flow
	replicas int
	random   bool // each seed is a different service
	long     bool // it has so many requests that it runs only in a soak, or with -seeds
}

func pool(size, ms float64) *backend {
	return &backend{size: constant(size), ms: constant(ms), sigma: .25}
}

func unlimited(ms curve, sigma float64) *backend {
	return &backend{ms: ms, sigma: sigma, cancels: true}
}

// surgeOn loads a pool to 70% of its capacity, and after 20 s to the given multiple.
func surgeOn(size, ms, load float64, changes ...func(*world, *backend)) func(*world) {
	return func(w *world) {
		b, capacity := pool(size, ms), size*1000/ms
		for _, change := range changes {
			change(w, b)
		}
		w.add(flow{backend: b, rate: jump(.7*capacity, load*capacity, w.from-1e-6)})
	}
}

func cancelling(_ *world, b *backend) { b.cancels = true }
func shuffled(_ *world, b *backend)   { b.shuffled = true }
func noisy(_ *world, b *backend)      { b.sigma = 1 }
func cold(w *world, _ *backend)       { w.from, w.end = 0, 60 }
func patient(w *world, _ *backend)    { w.patience = 30 }
func hasty(w *world, _ *backend)      { w.patience = .2 }

func healthy(rate, ms curve, sigma float64) func(*world) {
	return func(w *world) {
		w.end = 40
		w.add(flow{backend: unlimited(ms, sigma), rate: rate})
	}
}

func patiently(build func(*world)) func(*world) {
	return func(w *world) { w.patience = 60; build(w) }
}

var (
	noneShed = []want{{noneShed: true}, {noneShed: true}, {noneShed: true}}
	brisk    = []want{{goodput: 92, p99: 150}}
)

func atLeast(goodput float64) []want { return []want{{goodput: goodput}} }

func TestHealthyServicesShedNothing(t *testing.T) {
	for _, s := range []scenario{
		{name: "pool at 70%", build: surgeOn(10, 20, .7)},
		{name: "noisy pool at 90%", build: surgeOn(10, 20, .9, noisy)},
		{name: "quiet", build: healthy(constant(.5), constant(300), 1)},
		{name: "ten times slower", build: healthy(constant(350), jump(20, 200, 20), .25)},
		{name: "ten times slower and busy", build: healthy(constant(2000), jump(50, 500, 20), .2)},
		{name: "ten times slower over 10s", build: healthy(constant(350), ramp(20, 200, 20, 10), .25)},
		{name: "ten times slower over 2s", build: healthy(constant(350), ramp(20, 200, 20, 2), .25)},
		{name: "thirty times slower", build: healthy(constant(500), ramp(20, 600, 20, 10), .1)},
		{name: "slow and ten times slower", build: patiently(healthy(constant(200), jump(300, 3000, 20), .25))},
		{name: "more traffic and later ten times slower", build: healthy(jump(100, 1000, 5), jump(50, 500, 20), .25)},
		{name: "a dependency stalls for 400ms", build: func(w *world) {
			stalled := func(t float64) float64 { return 2 + interlude(0, 1000*(20.4-t), 20, 20.4)(t) }
			w.end = 25
			w.add(flow{backend: unlimited(stalled, .05), rate: constant(2000)})
		}},
		{name: "ten times the traffic", build: healthy(jump(100, 1000, 20), constant(200), .5)},
		{name: "slow with ten times the traffic", build: patiently(healthy(jump(50, 500, 20), constant(2000), .7))},
		{name: "heavy tail", build: healthy(constant(500), constant(40), 1.5)},
		{name: "slow heavy tail", build: patiently(healthy(constant(300), constant(1500), 1))},
		{name: "burst", build: func(w *world) {
			w.add(flow{backend: unlimited(constant(50), .5), rate: constant(100), burst: 500})
		}},
		{name: "burst on a pool", build: func(w *world) { w.add(flow{backend: pool(20, 20), rate: constant(100), burst: 500}) }},
		{name: "fast and slow paths in one route", build: func(w *world) {
			route := w.route(false)
			w.add(flow{route: route, backend: unlimited(constant(2), .25), rate: constant(450)})
			w.add(flow{route: route, backend: unlimited(constant(800), .05), rate: constant(50)})
		}},
		{name: "one path of a route hangs", random: true, build: func(w *world) {
			route := w.route(false)
			w.end = 60
			w.add(flow{route: route, backend: unlimited(constant(20), .25), rate: constant(450)})
			w.add(flow{route: route, backend: unlimited(jump(20, 1e6, 20), .25), rate: constant(w.between(40, 60)), patience: 10})
		}},
		{name: "most clients hang up early", build: func(w *world) {
			route, b := w.route(false), unlimited(constant(100), .25)
			w.add(flow{route: route, backend: b, rate: constant(200)})
			w.add(flow{route: route, backend: b, rate: constant(600), patience: .07})
		}},
		{name: "a slowdown to seconds", random: true, build: patiently(func(w *world) {
			healthy(constant(w.between(10, 500)), jump(w.between(5, 100), w.between(1000, 5000), 20), w.between(.05, .5))(w)
		})},
		{name: "a dependency stalls for 3s", build: patiently(healthy(constant(300), func(t float64) float64 { return 20 + interlude(0, 1000*(23-t), 20, 23)(t) }, .05))},
		{name: "a burst that a pool works off in 4s", build: patiently(func(w *world) {
			w.add(flow{backend: pool(10, 20), rate: constant(100)})
			w.after(20+w.Float64(), func() {
				for range 1600 {
					w.send(w.flows[0])
				}
			})
		})},
		{name: "random slowdown", random: true, build: randomSlowdown},
		{name: "random slowdown with patient clients", random: true, build: patiently(randomSlowdown)},
	} {
		s.want = noneShed
		t.Run(s.name, s.check)
	}
}

func TestOverloadedServicesStayNearCapacity(t *testing.T) {
	for _, s := range []scenario{
		{name: "2x", build: surgeOn(10, 20, 2), want: brisk},
		{name: "2x cancelling", long: true, build: surgeOn(10, 20, 2, cancelling), want: brisk},
		{name: "2x cold", build: surgeOn(10, 20, 2, cold), want: brisk},
		{name: "10x", long: true, build: surgeOn(10, 20, 10), want: brisk},
		{name: "10x cancelling", long: true, build: surgeOn(10, 20, 10, cancelling), want: brisk},
		{name: "10x cold", build: surgeOn(10, 20, 10, cold), want: brisk},
		{name: "3x cold on a slow pool", build: surgeOn(20, 200, 3, cold), want: atLeast(88)},
		{name: "1.2x cold on a slow pool", build: surgeOn(20, 200, 1.2, cold), want: atLeast(88)},
		{name: "5x after a few requests", long: true, want: atLeast(92), build: func(w *world) {
			w.add(flow{backend: pool(10, 20), rate: jump(10, 2500, 3)})
			w.from, w.end = 3, 63
		}},
		{name: "3x in random order", long: true, build: surgeOn(10, 20, 3, shuffled, cancelling), want: atLeast(92)},
		{name: "2x with patient clients", long: true, build: surgeOn(10, 20, 2, patient), want: brisk},
		{name: "2x with hasty clients", build: surgeOn(10, 20, 2, hasty, cancelling), want: brisk},
		{name: "2x noisy", build: surgeOn(10, 20, 2, noisy), want: atLeast(90)},
		{name: "1.03x", build: surgeOn(10, 20, 1.03), want: atLeast(90)},
		{name: "1.03x cancelling", build: surgeOn(10, 20, 1.03, cancelling), want: atLeast(90)},
		{name: "1.25x noisy and cancelling", build: surgeOn(50, 100, 1.25, cancelling, func(_ *world, b *backend) { b.sigma = .6 }), want: atLeast(92)},
		{name: "1.1x", build: surgeOn(10, 20, 1.1), want: atLeast(92)},
		{name: "1.15x with patient clients", build: creeping(), want: atLeast(70)},
		{name: "1.15x with patient clients, cancelling", build: creeping(cancelling), want: atLeast(70)},
		{name: "large slow pool", long: true, build: surgeOn(200, 200, 2), want: atLeast(92)},
		{name: "small slow pool", build: surgeOn(4, 100, 2), want: atLeast(88)},
		{name: "small slow pool at 5x", build: surgeOn(10, 200, 5), want: atLeast(82)},
		{name: "latency near the deadline", build: surgeOn(50, 500, 2), want: atLeast(75)},
		{name: "eight replicas", build: surgeOn(40, 40, 2), replicas: 8, want: atLeast(92)},
		{name: "pool halves for 30s", want: brisk, build: func(w *world) {
			w.add(flow{backend: &backend{size: interlude(10, 5, 20, 50), ms: constant(20), sigma: .25}, rate: constant(450)})
		}},
		{name: "pool shrinks for good, with patient clients", want: []want{{goodput: 90}}, build: func(w *world) {
			w.patience = 30
			w.add(flow{backend: &backend{size: jump(10, 3, 20), ms: constant(20), sigma: .25}, rate: constant(450)})
		}},
		{name: "pool slows while overloaded", long: true, want: atLeast(92), build: func(w *world) {
			w.add(flow{backend: &backend{size: constant(10), ms: interlude(20, 40, 20, 50), sigma: .25}, rate: constant(1000)})
		}},
		{name: "pool shrinks while overloaded", long: true, want: atLeast(85), build: func(w *world) {
			w.add(flow{backend: &backend{size: jump(50, 5, 20), ms: constant(50), sigma: .25}, rate: constant(2000)})
		}},
		{name: "overload ends", want: atLeast(99), build: func(w *world) {
			w.add(flow{backend: pool(10, 20), rate: jump(1500, 350, 20)})
		}},
		{name: "overload turns into a slowdown", want: atLeast(80), build: func(w *world) {
			w.add(flow{backend: &backend{size: jump(10, 1e6, 20), ms: jump(20, 200, 20), sigma: .25}, rate: jump(1000, 350, 20)})
		}},
		{name: "after a hang", want: atLeast(92), build: func(w *world) {
			w.add(flow{backend: unlimited(interlude(20, 1e6, 15, 20), .25), rate: constant(350)})
		}},
		{name: "some handlers never return", want: atLeast(90), build: func(w *world) {
			route := w.route(false)
			w.add(flow{route: route, backend: pool(10, 20), rate: jump(350, 1000, 20)})
			w.add(flow{route: route, backend: &backend{ms: constant(1e9)}, rate: constant(1e-9), burst: 30})
		}},
		{name: "one path of a router", want: []want{{goodput: 92}, {noneShed: true}}, build: func(w *world) {
			route := w.route(false)
			w.add(flow{route: route, path: w.paths("/reports/%d", 1e6), backend: pool(10, 20), rate: jump(350, 1500, 20)})
			w.add(flow{route: route, path: w.paths("/orders/%d", 1e6), backend: unlimited(constant(20), .25), rate: constant(200)})
		}},
		{name: "one slow path of a router", want: []want{{goodput: 90}, {noneShed: true}}, build: func(w *world) {
			route, b := w.route(false), pool(4, 100)
			b.cancels = true
			w.add(flow{route: route, path: w.paths("/reports/%d", 1e6), backend: b, rate: jump(20, 200, 20)})
			w.add(flow{route: route, path: w.paths("/orders/%d", 1e6), backend: unlimited(constant(20), .25), rate: constant(450)})
		}},
		{name: "five endpoints on one pool", want: atLeast(90), build: endpointsOnOnePool(5)},
		{name: "thirty endpoints on one pool", want: atLeast(85), build: endpointsOnOnePool(30)},
		{name: "2x in random order", build: surgeOn(10, 20, 2, shuffled), want: atLeast(92)},
		{name: "a healthy route beside it", want: []want{{goodput: 92}, {noneShed: true}}, build: func(w *world) {
			w.add(flow{backend: pool(10, 20), rate: jump(350, 1500, 20)})
			w.add(flow{backend: unlimited(constant(20), .25), rate: constant(200)})
		}},
		{name: "critical beside a surge", want: []want{{goodput: 92}, {goodput: 92}}, build: sharedPool(constant(250), jump(100, 1250, 20), 250)},
		{name: "critical surges too", long: true, want: []want{{goodput: 92}, {goodput: 85}}, build: sharedPool(jump(100, 300, 20), jump(250, 750, 20), 200)},
		{name: "critical needs most of the pool", want: atLeast(80), build: sharedPool(jump(150, 450, 20), constant(200), 50)},
		{name: "critical needs more than the pool", long: true, want: atLeast(70), build: sharedPool(jump(150, 1000, 20), constant(200), 1)},
		{name: "random overload", random: true, want: atLeast(88), build: func(w *world) {
			w.from, w.end = 10, 70
			capacity := w.between(50, 1000)
			size := max(2, math.Floor(capacity*w.between(.005, .2)))
			b := pool(size, 1000*size/capacity)
			b.sigma, b.cancels = w.between(.1, .7), w.IntN(2) == 0
			w.add(flow{backend: b, rate: jump(.6*capacity, w.between(1.2, 5)*capacity, 10)})
		}},
	} {
		t.Run(s.name, s.check)
	}
}

// creeping is an overload too slight to be a surge. Its queue takes minutes to reach the clients' patience, and only the end is scored.
func creeping(changes ...func(*world, *backend)) func(*world) {
	return func(w *world) {
		b := pool(5, 100)
		for _, change := range changes {
			change(w, b)
		}
		w.patience, w.from, w.end = 30, 400, 500
		w.add(flow{backend: b, rate: jump(45, 57.5, 20)})
	}
}

// paths draws from n paths of one format.
func (w *world) paths(format string, n int) func() string {
	return func() string { return fmt.Sprintf(format, w.IntN(n)) }
}

func endpointsOnOnePool(n int) func(*world) {
	return func(w *world) {
		w.add(flow{path: w.paths("/thing%d", n), backend: pool(10, 20), rate: jump(350, 1000, 20)})
	}
}

// sharedPool has a critical route and an ordinary one on a pool that serves 500 a second.
func sharedPool(critical, ordinary curve, left float64) func(*world) {
	return func(w *world) {
		b := pool(10, 20)
		w.add(flow{route: w.route(true), backend: b, rate: critical})
		w.add(flow{backend: b, rate: ordinary, capacity: constant(left)})
	}
}

func (s scenario) check(t *testing.T) {
	t.Parallel()
	runs := *seeds
	switch thorough := testkit.Soak() || runs > 1; {
	case s.long && !thorough:
		t.Skip("set SOAK=1 or -seeds")
	case s.random && thorough:
		runs *= 10
	}
	worst := map[int]want{}
	for seed := *firstSeed; seed < *firstSeed+uint64(runs); seed++ {
		w := newWorld(seed, cmp.Or(s.replicas, 1))
		s.build(w)
		w.run()
		for i, f := range w.flows[:min(len(w.flows), len(s.want))] {
			worst[i] = want{goodput: min(cmp.Or(worst[i].goodput, 100), f.goodput()), p99: max(worst[i].p99, f.p99())}
			if want := s.want[i]; want.noneShed && f.shed > 0 || f.goodput() < want.goodput || want.p99 > 0 && f.p99() > want.p99 {
				t.Errorf("seed %d, flow %d: shed %d, goodput %.1f%%, p99 %.0f ms; want %+v", seed, i, f.shed, f.goodput(), f.p99(), want)
			}
		}
	}
	for i := range len(worst) {
		t.Logf("%s, worst of %d: flow %d, goodput %.1f%%, p99 %.0f ms", s.name, runs, i, worst[i].goodput, worst[i].p99)
	}
}

func randomSlowdown(w *world) {
	w.from, w.end = 10, 30
	ms := w.between(5, 50)
	b := unlimited(ramp(ms, ms*w.between(2, 10), 10, w.between(.01, 10)), w.between(.05, 1))
	w.add(flow{backend: b, rate: constant(w.between(20, 1000))})
}
