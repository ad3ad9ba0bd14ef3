package fxhttp

import (
	"cmp"
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/internal/limiter"
)

// Route is a handler and its limits.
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

// route is a Route with its limits resolved, and its counters.
type route struct {
	dispatcher *dispatcher
	pattern    string
	handler    http.Handler
	critical   bool
	stream     bool
	maxBody    int64 // negative is no limit
	// Each of these is off unless positive.
	timeout, writeStall time.Duration
	// readTimeout replaces the server's ReadTimeout, unless it is zero. Negative is no limit.
	readTimeout time.Duration

	own    slots  // the route's MaxInFlight
	shared *slots // the server's MaxInFlight or MaxStreams

	adaptive *limiter.Route // nil unless Options.Adaptive applies

	// halfClosed counts the hijacked connections that are open, and have given up their slots.
	halfClosed atomic.Int64
	leftOpen   atomic.Bool // it was logged that the handler does not close what it hijacks

	shed, timedOut, panicked atomic.Int64
}

func (d *dispatcher) newRoute(r Route) *route {
	rt := &route{
		dispatcher: d, pattern: r.Pattern, handler: r.Handler, stream: r.Stream, critical: r.Critical, shared: &d.requests,
		timeout: cmp.Or(r.Timeout, d.opts.RequestTimeout),
		maxBody: cmp.Or(r.MaxBodyBytes, d.opts.MaxBodyBytes),
	}
	rt.own.limit = int64(r.MaxInFlight)
	if r.Stream {
		rt.timeout, rt.readTimeout, rt.shared = r.Timeout, -1, &d.streams
	}
	if r.Critical {
		rt.shared.reserveForCritical()
	}
	if d.limiter != nil && !r.Stream {
		rt.adaptive = d.limiter.Route(r.Pattern, r.Critical)
	}
	if rt.timeout <= 0 {
		rt.writeStall = d.opts.WriteStallTimeout
	}
	if d.opts.ReadTimeout > 0 && r.Timeout > d.opts.ReadTimeout {
		rt.readTimeout = r.Timeout + finishGrace // the 504 comes first
	}
	return rt
}

func (rt *route) isFront() bool { return rt == rt.dispatcher.front }

// admit takes the request's slots, or says why it is refused. The ticket is for
// the adaptive limit, and is due back through returnTicket.
func (rt *route) admit(contentLength int64) (limiter.Ticket, *Error) {
	if rt.maxBody >= 0 && contentLength > rt.maxBody {
		return limiter.Ticket{}, errTooLarge
	}
	if !rt.takeSlots() {
		rt.shed.Add(1)
		return limiter.Ticket{}, errOverloaded
	}
	if rt.adaptive == nil {
		return limiter.Ticket{}, nil
	}
	ticket, ok := rt.adaptive.Admit()
	if !ok {
		rt.freeSlots()
		rt.shed.Add(1)
		return ticket, errAdaptiveLimit
	}
	return ticket, nil
}

// outcomeOf tells the adaptive limit how a request ended. ctx is the one that the route received.
func outcomeOf(ctx context.Context, timedOut bool) limiter.Outcome {
	switch {
	case timedOut:
		return limiter.TimedOut
	case ctx.Err() != nil:
		return limiter.ClientLeft
	default:
		return limiter.Answered
	}
}

func (rt *route) takeSlots() bool {
	if !rt.own.take(rt.critical) {
		return false
	}
	if !rt.shared.take(rt.critical) {
		rt.own.free()
		return false
	}
	return true
}

// release frees the slots of a request that has ended.
func (rt *route) release() {
	rt.countFinished() // first, since the stop may report once the slots are free
	rt.freeSlots()
	rt.dispatcher.wakeIfDraining()
}

// beginHalfClose frees a request's slots, and keeps the drain waiting until endHalfClose.
func (rt *route) beginHalfClose() {
	rt.halfClosed.Add(1)
	rt.freeSlots()
}

func (rt *route) endHalfClose() {
	rt.countFinished()
	rt.halfClosed.Add(-1)
	rt.dispatcher.wakeIfDraining()
}

func (rt *route) freeSlots() {
	rt.own.free()
	rt.shared.free()
}

// running is how many requests the drain has to wait for.
func (rt *route) running() int64 { return rt.own.used.Load() + rt.halfClosed.Load() }

func (rt *route) countFinished() {
	if d := rt.dispatcher; d.isDraining() && !rt.isFront() && !d.abandoned.Load() {
		d.counter.AddFinished(1)
	}
}
