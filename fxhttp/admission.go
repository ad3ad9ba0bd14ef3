package fxhttp

import (
	"net/http"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhttp/internal/exchange"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/limiter"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// admission decides which requests run, and so knows what a drain has to wait for. A request
// must find room in its route's MaxInFlight, then in the server's, and then in the adaptive
// limit. None of them queues: a request that finds no room is refused at once.
type admission struct {
	log      *zap.Logger
	draining <-chan struct{}
	counter  *fxdrain.Counter
	wake     func() // has the drain look again

	middleware, requests, streams serve.Slots
	limiter                       *limiter.Limiter // nil unless Options.Adaptive

	refused   atomic.Int64 // by the fixed limits, since the start
	warnings  serve.Throttle
	abandoned atomic.Bool // the work deadline has passed
}

func newAdmission(config serverConfig, wake func()) *admission {
	a := &admission{log: config.log, draining: config.draining, counter: config.counter, wake: wake}
	a.requests.Limit, a.streams.Limit = config.options.MaxInFlight, config.options.MaxStreams
	if config.options.Adaptive {
		a.limiter = serve.NewLimiter(a.log, "route", config.underTest)
	}
	return a
}

// gate is one route's share of the admission.
type gate struct {
	slot     slot           // all that an admitted request holds, unless adaptive is set
	adaptive *limiter.Route // nil unless the adaptive limit applies
	subtree  bool           // each of the route's endpoints has an adaptive limit of its own
}

func (a *admission) newGate(r Route) gate {
	e := &serve.Endpoint{Name: r.Pattern, Critical: r.Critical, Own: serve.Slots{Limit: r.MaxInFlight}, Shared: &a.requests}
	g := gate{slot: slot{admission: a, endpoint: e, counted: true}}
	if r.Stream {
		e.Shared = &a.streams
	} else if a.limiter != nil {
		g.adaptive, g.subtree = a.limiter.Route(r.Pattern, r.Critical), isSubtree(r.Pattern)
	}
	if r.Critical {
		e.Shared.ReserveForCritical()
	}
	return g
}

// admit returns what the request now holds, or nil if it is refused.
func (g *gate) admit(r *http.Request) exchange.Admission {
	a, e := g.slot.admission, g.slot.endpoint
	if !e.Take() {
		e.Shed.Add(1)
		if total := a.refused.Add(1); a.warnings.Allow(serve.WarnInterval) {
			a.log.Warn("refusing requests over the concurrency limit", zap.String("setting", g.limitReached()), zap.String("route", e.Name), zap.Int64("refusedSinceStart", total))
		}
		return nil
	}
	if g.adaptive == nil {
		return &g.slot
	}
	return g.admitAdaptive(r)
}

// limitReached names the fixed limit that has just refused a request.
func (g *gate) limitReached() string {
	switch e := g.slot.endpoint; {
	case e.Own.Limit > 0 && e.Own.Used() >= int64(e.Own.Limit):
		return "Route.MaxInFlight"
	case e.Shared == &g.slot.admission.streams:
		return "HTTP_MAX_STREAMS"
	default:
		return "HTTP_MAX_IN_FLIGHT"
	}
}

// slot is a request's place in the fixed limits. It has no state of its own,
// so all the requests of an endpoint can be given the same one.
type slot struct {
	admission *admission
	endpoint  *serve.Endpoint
	counted   bool // in the stop's report; the front's is not, or a request would count twice
	moved     bool // to the streams' slots
}

func (*slot) Report(limiter.Outcome) {}

func (s *slot) BecomeStream() exchange.Admission {
	if !s.endpoint.Move(&s.admission.streams) {
		s.endpoint.Shed.Add(1)
		return nil
	}
	return &slot{admission: s.admission, endpoint: s.endpoint, counted: s.counted, moved: true}
}

func (s *slot) Release() {
	a := s.admission
	if s.counted && event.Fired(a.draining) && !a.abandoned.Load() {
		a.counter.AddFinished(1) // first, since the stop may report once the slots are free
	}
	if s.moved {
		s.endpoint.FreeMoved(&a.streams)
	} else {
		s.endpoint.Free()
	}
	if event.Fired(a.draining) {
		a.wake()
	}
}

// Idle says whether no handler or middleware is running.
func (a *admission) Idle() bool {
	// In the order that a request passes through them, so that none is missed.
	return a.middleware.Used()+a.requests.Used()+a.streams.Used() == 0
}

// abandon counts n requests as abandoned. Those that end later are not also counted as finished.
func (a *admission) abandon(n int) {
	a.counter.AddAbandoned(n)
	a.abandoned.Store(true)
}
