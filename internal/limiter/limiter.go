package limiter

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// calmPeriod is how long a limit must have refused nothing before it lifts.
const calmPeriod = 5 * time.Second

// Outcome is how an admitted request ended.
type Outcome int

// The outcomes.
const (
	Answered   Outcome = iota // and none of the below
	ClientLeft                // before the handler returned, or its deadline passed
	Failed                    // by the server's timeout, or with a server error, which may be the handler's own timeout
)

// Event says that a limit has engaged or lifted. It does not name the endpoint of a
// mounted router: that is known only by its clients' paths, which may hold a secret.
type Event struct {
	Route   string // empty for the CPU
	Engaged bool
	Reason  string
}

// Limiter is what the routes of one server share.
type Limiter struct {
	notify    func(Event)
	now       func() time.Duration
	cpu       *cpuGuard
	endpoints endpoints
	priority  priority

	mu     sync.Mutex
	routes []*Route
}

// New returns a Limiter that calls notify on a request's goroutine, with no lock held.
// An event of the CPU goes to one of the process's Limiters only.
func New(notify func(Event)) *Limiter {
	return &Limiter{notify: notify, now: clock, cpu: processCPU}
}

// IgnoreCPU has l refuse nothing for want of CPU. It is for a server under test, whose run queue also holds
// its clients and every parallel test. Call it before the first request.
func (l *Limiter) IgnoreCPU() { l.cpu = newCPUGuard(idleScheduler{}, 0) }

var processStart = time.Now()

// clock is the time since the Unix epoch, but monotonic.
func clock() time.Duration { return time.Duration(processStart.UnixNano()) + time.Since(processStart) }

// ShortOfCPU reports whether requests are being refused for want of CPU.
func (l *Limiter) ShortOfCPU() bool { return l.cpu.isShort(l.now()) }

func (l *Limiter) report(e *Event) {
	if e != nil {
		l.notify(*e)
	}
}

// Route guards the requests of one route, one endpoint of a mounted router, or one gRPC method.
type Route struct {
	limiter  *Limiter
	name     string
	critical bool

	inFlight atomic.Int64
	limited  atomic.Bool // there is a controller; without one, admitting takes no lock

	mu         sync.Mutex
	detector   detector
	controller *controller
}

// Route adds a route. The requests of a critical one are refused last.
func (l *Limiter) Route(name string, critical bool) *Route {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := &Route{limiter: l, name: name, critical: critical}
	l.routes = append(l.routes, r)
	return r
}

// Ticket is an admitted request.
type Ticket struct {
	route *Route
	start time.Duration
}

// Admit reports whether a request may run, and never waits.
// If it may, the caller must call the ticket's Done exactly once.
func (r *Route) Admit() (Ticket, bool) { return r.admit(r.limiter.now()) }

// AdmitTo is Admit for a route that holds a router. The request counts against its endpoint alone.
func (r *Route) AdmitTo(method, path string) (Ticket, bool) {
	now := r.limiter.now()
	return r.limiter.endpoints.find(r, method, path, now).admit(now)
}

func (r *Route) admit(now time.Duration) (Ticket, bool) {
	l := r.limiter
	ok, event := l.cpu.hasRoom(now, r.critical)
	l.report(event)
	if !ok {
		return Ticket{}, false
	}
	if r.limited.Load() {
		ok, event = r.takeSlot(now)
		l.report(event)
	} else {
		r.inFlight.Add(1)
	}
	if !ok {
		return Ticket{}, false
	}
	l.cpu.begin()
	return Ticket{r, now}, true
}

func (r *Route) takeSlot(now time.Duration) (ok bool, event *Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch c := r.controller; {
	case c == nil: // it has just been lifted
	case c.isCalm(now):
		event = r.lift(c.capacity, "there is room for every request")
	case c.admit(now, float64(r.inFlight.Load())):
	case c.isWrong() && !r.mustYield(now):
		event = r.lift(pace{}, "requests are as slow without a queue, so refusing them saves nothing")
	default:
		if r.critical {
			r.limiter.priority.askForRoom(now)
		}
		return false, nil
	}
	r.inFlight.Add(1)
	return true, event
}

// lift removes the limit. The detector begins again from a pace, or learns it anew if that is zero.
func (r *Route) lift(usual pace, reason string) *Event {
	r.controller, r.detector = nil, detector{usual: usual, backlog: usual.concurrency(), windows: learningWindows}
	r.limited.Store(false)
	return &Event{Route: r.name, Reason: reason}
}

// mustYield says whether this route should keep no queue, since a critical one is overloaded.
func (r *Route) mustYield(now time.Duration) bool {
	return !r.critical && r.limiter.priority.roomIsWanted(now)
}

// Done ends a request. Call it when the handler returns or begins a stream, even if the request was answered earlier.
// It does nothing for a zero Ticket.
func (t Ticket) Done(outcome Outcome) {
	if t.route == nil {
		return
	}
	l := t.route.limiter
	now := l.now()
	l.cpu.end(now - t.start)
	l.report(t.route.record(t.start, now, outcome))
}

func (r *Route) record(start, now time.Duration, outcome Outcome) *Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	inFlight := float64(r.inFlight.Add(-1))
	if r.controller != nil {
		r.controller.record(start, now, outcome, r.mustYield(now))
		return nil
	}
	reason, capacity := r.detector.record(start, now, outcome, inFlight, r.mustYield(now))
	if reason == "" || !r.limiter.priority.mayLimit(now, r.critical, scale(time.Second, inFlight/capacity.rate)) {
		return nil
	}
	r.controller = newController(now, r.critical, capacity)
	r.limited.Store(true)
	return &Event{Route: r.name, Engaged: true, Reason: reason}
}

// Limits returns each route's concurrency limit by its name: the sum of its own and its endpoints', or zero if it has none.
func (l *Limiter) Limits() map[string]int {
	l.mu.Lock()
	routes := slices.Clone(l.routes)
	l.mu.Unlock()
	for _, e := range l.endpoints.all() {
		routes = append(routes, &e.Route)
	}
	limits, now := map[string]int{}, l.now()
	for _, r := range routes {
		limits[r.name] += r.limit(now)
	}
	return limits
}

func (r *Route) limit(now time.Duration) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.controller == nil || r.controller.isCalm(now) {
		return 0
	}
	return int(r.controller.limit)
}
