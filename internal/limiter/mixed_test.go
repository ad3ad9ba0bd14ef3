package limiter

import (
	"math"
	"testing"
)

// kind is one sort of request among several that share an endpoint.
type kind struct {
	rate      float64
	low, high float64 // its handler takes between these many ms
	during    func(t float64) bool
	hangUp    float64 // its clients leave after this many seconds, if not zero
}

func span(from, to float64) func(float64) bool {
	return func(t float64) bool { return t >= from && t < to }
}

func secondInTen(t float64) bool { return t > 10 && math.Mod(t, 10) < 1 }

func (w *world) uniform(low, high float64) float64 { return low + (high-low)*w.Float64() }

// mixed has unlimited capacity and patient clients, so every refusal is a false one.
func mixed(kinds ...kind) func(*world) {
	return func(w *world) {
		w.from, w.end, w.patience = 0, 60, 30
		route := w.route(false)
		for _, k := range kinds {
			b := &backend{draw: func() float64 { return w.uniform(k.low, k.high) }, cancels: true}
			w.add(flow{route: route, backend: b, rate: constant(k.rate), during: k.during, patience: k.hangUp})
		}
	}
}

func TestMixedTrafficShedsNothing(t *testing.T) {
	for _, s := range []scenario{
		{name: "exports join", build: mixed(kind{rate: 20, low: 1, high: 2}, kind{rate: 25, low: 1000, high: 5000, during: span(10, 45)})},
		{name: "pollers arrive", build: mixed(kind{rate: 50, low: 1, high: 2},
			kind{rate: 300, low: 1000, high: 20000, during: span(10, 12)}, kind{rate: 57, low: 1000, high: 20000, during: span(12, 42)})},
		{name: "pollers hang up", build: mixed(kind{rate: 5, low: 1, high: 2}, kind{rate: 10, low: 20000, high: 20000, hangUp: 10})},
		{name: "only pollers", build: mixed(kind{rate: 20, low: 1000, high: 24000, hangUp: 10})},
		{name: "only pollers that all hang up", build: mixed(kind{rate: 20, low: 20000, high: 20000, hangUp: 10})},
		{name: "type-ahead", build: mixed(kind{rate: 40, low: 50, high: 150}, kind{rate: 60, low: 400, high: 900, hangUp: .3})},
		{name: "slow bursts", build: mixed(kind{rate: 30, low: 20, high: 21}, kind{rate: 400, low: 100, high: 600, during: secondInTen})},
		{name: "slow uploads", build: mixed(kind{rate: 20, low: 20, high: 21}, kind{rate: 10, low: 8000, high: 8000, during: span(15, 50)})},
		{name: "slow requests take the place of fast ones", build: mixed(kind{rate: 100, low: 2, high: 4, during: span(0, 20)},
			kind{rate: 100, low: 1000, high: 5000, during: span(20, 60)})},
		{name: "a cache is flushed", build: func(w *world) {
			w.patience = 30
			w.add(flow{rate: constant(100), backend: &backend{draw: func() float64 {
				if w.now > 15 && w.Float64() < math.Exp((15-w.now)/10) {
					return w.uniform(600, 1400)
				}
				return w.uniform(2, 3)
			}}})
		}},
		{name: "bursts that a pool works off in a second", build: func(w *world) {
			w.patience = 30
			route, b := w.route(false), pool(10, 20)
			w.add(flow{route: route, backend: b, rate: constant(30)})
			w.add(flow{route: route, backend: b, rate: constant(1000), during: secondInTen})
		}},
	} {
		s.want = noneShed
		t.Run(s.name, s.check)
	}
}

// Some mixes cannot be told from an overload, so this bounds how many and how badly.
func TestRandomMixesAreSeldomShed(t *testing.T) {
	t.Parallel()
	services, shedding := uint64(20**seeds), 0
	for seed := *firstSeed; seed < *firstSeed+services; seed++ {
		w := newWorld(seed, 1)
		ms := w.between(1, 50)
		kinds := []kind{{rate: w.between(5, 300), low: ms, high: 2 * ms}}
		for range 2 {
			slow, from := w.between(100, 6000), w.between(2, 30)
			k := kind{rate: w.between(2, 200), low: slow, high: slow * w.between(1.01, 4), during: span(from, from+w.between(1, 40))}
			if w.Float64() < .3 {
				k.hangUp = slow * w.between(.3, 2) / 1000
			}
			kinds = append(kinds, k)
		}
		mixed(kinds...)(w)
		if w.run(); w.shedShare() > 0 {
			shedding++
			t.Logf("seed %d: shed %.1f%% of %+v, with the events %+v", seed, w.shedShare(), kinds, w.events)
		}
		if w.shedShare() > 10 {
			t.Errorf("seed %d: shed %.1f%%, want at most 10%%", seed, w.shedShare())
		}
	}
	if most := 1 + int(services/50); shedding > most {
		t.Errorf("%d of %d services shed something, want at most %d", shedding, services, most)
	}
}
