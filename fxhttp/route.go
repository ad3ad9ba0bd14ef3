package fxhttp

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/fxgrace/fxgrace/fxhttp/internal/exchange"
)

// Route is a handler and its limits. Give its constructor to [AsRoute].
type Route struct {
	// Pattern is as for [http.ServeMux]. A chi or gin router is the Route "/",
	// which gets every request that no other route matches, with its path as sent.
	Pattern string
	Handler http.Handler

	// Timeout and MaxBodyBytes replace the server's RequestTimeout and
	// MaxBodyBytes. Zero takes the server's value and a negative one lifts the limit.
	// Unlike RequestTimeout, Timeout is the context's Deadline, and also ends a stream or a download.
	Timeout      time.Duration
	MaxBodyBytes int64
	// MaxInFlight is a limit of the route's own, inside the server's. Zero is none.
	MaxInFlight int

	// Stream marks a long poll or a long upload. On any route, a request that hijacks
	// its connection or begins server-sent events becomes a stream by itself. A stream
	// is free of RequestTimeout and ReadTimeout, and counts against MaxStreams, not
	// MaxInFlight. MaxBodyBytes still limits all that its client sends as the body.
	// Its handler should return when [Draining] says so. One that the end of StreamGrace
	// stops short is cut, so that its client does not take it for whole.
	Stream bool

	// Critical requests are refused last: by [Options.Adaptive], and by the server's
	// MaxInFlight, whose last tenth is then kept for them (MaxStreams, for a stream).
	Critical bool
}

// Draining returns a channel that is closed when it is this request's turn to leave: after
// the stop's delay, and for many streams spread over half of StreamGrace. ctx is a
// request's context, or derives from one. A stream should then say goodbye and return,
// so that its client reconnects elsewhere.
// For any other context the channel is nil, and so never ready.
func Draining(ctx context.Context) <-chan struct{} { return exchange.Draining(ctx) }

// route is a Route as the router calls it: it admits each request or refuses it,
// and leaves the rest to the guard.
type route struct {
	gate   gate
	guard  *exchange.Guard
	policy exchange.Policy
}

// newRoute resolves r's limits against the server's.
func newRoute(r Route, o Options, guard *exchange.Guard, a *admission) *route {
	rt := &route{gate: a.newGate(r), guard: guard}
	rt.policy = exchange.Policy{
		Endpoint: rt.gate.slot.endpoint, Handler: r.Handler, Stream: r.Stream,
		Timeout: r.Timeout, HardTimeout: r.Timeout > 0, MaxBodyBytes: cmp.Or(r.MaxBodyBytes, o.MaxBodyBytes), BodySetting: "HTTP_MAX_BODY_BYTES",
	}
	if r.MaxBodyBytes != 0 {
		rt.policy.BodySetting = "Route.MaxBodyBytes"
	}
	if !r.Stream {
		rt.policy.Timeout = cmp.Or(r.Timeout, o.RequestTimeout)
	}
	if o.ReadTimeout > 0 && r.Timeout > o.ReadTimeout {
		rt.policy.ReadTimeout = r.Timeout
	}
	return rt
}

func (rt *route) pattern() string { return rt.policy.Endpoint.Name }

func (rt *route) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if limit := rt.policy.MaxBodyBytes; limit >= 0 && r.ContentLength > limit {
		rt.guard.Refuse(w, r, &rt.policy, exchange.TooLarge)
	} else if admitted := rt.gate.admit(r); admitted == nil {
		rt.guard.Refuse(w, r, &rt.policy, exchange.Overloaded)
	} else {
		rt.guard.Route(w, r, &rt.policy, admitted)
	}
}
