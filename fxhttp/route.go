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
	Timeout      time.Duration
	MaxBodyBytes int64
	// MaxInFlight is a limit of the route's own, inside the server's. Zero is none.
	MaxInFlight int

	// Stream marks server-sent events, a WebSocket or a long poll. The route has
	// no timeout unless it sets one, is free of ReadTimeout, and counts against
	// MaxStreams, not MaxInFlight. MaxBodyBytes still limits all that its client
	// sends as the body. Its handler should return when [Draining] says so.
	Stream bool

	// Critical requests are refused last: by [Options.Adaptive], and by the server's
	// MaxInFlight, whose last tenth is then kept for them (MaxStreams, for a stream).
	Critical bool
}

// Draining returns a channel that is closed when the server begins to drain.
// ctx is a request's context, or derives from one. A [Route.Stream] handler
// should then say goodbye and return, so that its client reconnects elsewhere.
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
		Timeout: r.Timeout, MaxBodyBytes: cmp.Or(r.MaxBodyBytes, o.MaxBodyBytes),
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
