// Package limiter refuses requests while a service is overloaded, with no number to tune.
//
// Requests pile up in one of two places. Behind a route, as in a database's pool,
// they count as in flight, and the route gets a concurrency limit:
//
//	steady ◀──▶ growing ── a queue ──▶ dipping ◀──▶ holding ── no refusals ──▶ steady
//	└──── detector ───┘                └──── controller ───┘
//
// When the CPU is short they wait in Go's scheduler instead, where no concurrency
// limit sees them, and cpuGuard refuses them. Requests drive every decision, and
// the only timer is one that watches a long run queue.
package limiter

import (
	"sync"
	"sync/atomic"
	"time"
)

// Above busyRate completions a second, a route with no limit times one request in
// sparseStride. That is plenty of samples, and the others skip the clock and the lock.
const (
	busyRate     = 10_000
	sparseStride = 16
)

// Outcome is how an admitted request ended.
type Outcome int

// The outcomes.
const (
	Answered   Outcome = iota // with any status, or a panic
	ClientLeft                // before the handler returned
	TimedOut                  // by the server's own deadline
)

// Event says that a limit has engaged or lifted.
type Event struct {
	Route   string // empty for the CPU
	Engaged bool
	Reason  string
}

// Limiter is what the routes of one server share.
type Limiter struct {
	notify   func(Event)
	now      func() time.Duration // since the Unix epoch, but monotonic
	cpu      cpuGuard
	priority priority
}

// New returns a Limiter that calls notify from Admit and Done, with no lock held.
func New(notify func(Event)) *Limiter {
	start := time.Now()
	wall := time.Duration(start.UnixNano())
	return &Limiter{
		notify: notify,
		now:    func() time.Duration { return wall + time.Since(start) },
		cpu:    cpuGuard{read: runQueue(), after: func(d time.Duration, f func()) { time.AfterFunc(d, f) }},
	}
}

// ShortOfCPU reports whether requests are being refused for want of CPU.
func (l *Limiter) ShortOfCPU() bool { return l.cpu.isShort(l.now()) }

// Route guards the requests of one route.
type Route struct {
	limiter  *Limiter
	name     string
	critical bool

	admitted, finished atomic.Int64
	sparse             atomic.Bool // only some requests are timed

	mu         sync.Mutex
	detector   detector
	controller *controller // nil while there is no limit
}

// Route adds a route. The requests of a critical one are refused last.
func (l *Limiter) Route(name string, critical bool) *Route {
	return &Route{limiter: l, name: name, critical: critical}
}

// Ticket is an admitted request.
type Ticket struct {
	start time.Duration // zero if the request is not timed
}

// Admit reports whether a request may run, and never waits.
// If it may, the caller must pass the ticket to Done exactly once.
func (r *Route) Admit() (Ticket, bool) {
	l, standsFor := r.limiter, 1.0
	if r.sparse.Load() && !l.cpu.short.Load() {
		if r.admitted.Add(1)%sparseStride != 0 {
			return Ticket{}, true
		}
		r.admitted.Add(-1) // this one takes the long way, and is counted there
		standsFor = sparseStride
	}
	now := l.now()
	ok, event := l.cpu.admit(now, r.critical, standsFor)
	l.report(event)
	if !ok {
		return Ticket{}, false
	}
	ok, event = r.admit(now)
	l.report(event)
	return Ticket{start: now}, ok
}

func (r *Route) admit(now time.Duration) (ok bool, event *Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c := r.controller; c != nil && c.isCalm(now) {
		r.controller, r.detector = nil, detector{usual: c.capacity, windows: trustedWindows}
		event = &Event{Route: r.name, Reason: "the route has room for every request"}
	}
	if r.controller != nil && !r.controller.admit(now, r.totals(now).inFlight()) {
		if r.critical {
			r.limiter.priority.askForRoom(now)
		}
		return false, nil
	}
	r.admitted.Add(1)
	return true, event
}

// Done ends a request. Call it when the handler returns or begins a stream, even if the request was answered earlier.
func (r *Route) Done(t Ticket, outcome Outcome) {
	r.finished.Add(1)
	if t.start != 0 || !r.sparse.Load() { // a controller must hear of every request
		r.limiter.report(r.record(t.start, r.limiter.now(), outcome))
	}
}

func (r *Route) record(start, now time.Duration, outcome Outcome) *Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	yield := !r.critical && r.limiter.priority.roomIsWanted(now)
	if r.controller != nil {
		r.controller.record(start, now, outcome, yield)
		return nil
	}
	if start == 0 {
		return nil
	}
	totals := r.totals(now)
	reason, rate := r.detector.record(now-start, outcome, totals, yield)
	r.sparse.Store(r.detector.busy && reason == "")
	if reason == "" || !r.limiter.priority.mayLimit(now, r.critical, scale(time.Second, totals.inFlight()/rate)) {
		return nil
	}
	r.controller = newController(now, r.critical, pace{rate, r.detector.usual.latency})
	return &Event{Route: r.name, Engaged: true, Reason: reason}
}

// Limit is the route's concurrency limit, or zero if it has none.
func (r *Route) Limit() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.controller == nil || r.controller.isCalm(r.limiter.now()) {
		return 0
	}
	return int(r.controller.limit)
}

func (r *Route) totals(now time.Duration) totals {
	finished := r.finished.Load() // first, so that in flight is never negative
	return totals{at: now, admitted: r.admitted.Load(), finished: finished}
}

func (l *Limiter) report(e *Event) {
	if e != nil {
		l.notify(*e)
	}
}
