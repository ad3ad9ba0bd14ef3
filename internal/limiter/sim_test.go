package limiter

import (
	"cmp"
	"container/heap"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// world is a discrete-event simulation of clients, limiters and backends. Times are in seconds.
type world struct {
	*rand.Rand
	now      float64
	agenda   agenda
	limiters []*Limiter // one for each replica
	flows    []*flow
	events   []Event

	from, end float64 // requests that arrive between these are scored
	patience  float64 // of a client
	timeout   float64 // the server's, if not zero
}

type action struct {
	at  float64
	run func()
}

type agenda []action

func (a agenda) Len() int           { return len(a) }
func (a agenda) Less(i, j int) bool { return a[i].at < a[j].at }
func (a agenda) Swap(i, j int)      { a[i], a[j] = a[j], a[i] }
func (a *agenda) Push(x any)        { *a = append(*a, x.(action)) }
func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}

func newWorld(seed uint64, replicas int) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 1)), from: 20, end: 80, patience: 1}
	wall := time.Hour + time.Duration(w.Int64N(int64(time.Minute)))
	for range replicas {
		l := New(func(e Event) { w.events = append(w.events, e) })
		l.now = func() time.Duration { return wall + time.Duration(w.now*1e9) }
		l.IgnoreCPU()
		w.limiters = append(w.limiters, l)
	}
	return w
}

func (w *world) after(d float64, run func()) { heap.Push(&w.agenda, action{w.now + d, run}) }

func (w *world) run() {
	for len(w.agenda) > 0 {
		a := heap.Pop(&w.agenda).(action)
		w.now = a.at
		a.run()
	}
}

// between draws evenly on a logarithmic scale.
func (w *world) between(low, high float64) float64 {
	return math.Exp(math.Log(low) + w.Float64()*math.Log(high/low))
}

// curve is a value that changes with time.
type curve func(t float64) float64

func constant(v float64) curve { return func(float64) float64 { return v } }

// ramp moves from one value to another, beginning at a time and taking a while.
func ramp(from, to, at, while float64) curve {
	return func(t float64) float64 { return from + (to-from)*min(max(t-at, 0)/while, 1) }
}

func jump(from, to, at float64) curve { return ramp(from, to, at, 1e-9) }

// interlude is usual, except between two times.
func interlude(usual, other, from, to float64) curve {
	return func(t float64) float64 {
		if t >= from && t < to {
			return other
		}
		return usual
	}
}

// backend is a pool of workers with log-normal service times.
type backend struct {
	size     curve // nil is unlimited
	ms       curve // the mean service time
	sigma    float64
	draw     func() float64 // a service time in ms, in place of ms and sigma
	cancels  bool           // work stops when its client leaves
	shuffled bool           // waiters are served in random order, as by database/sql

	busy    int
	waiting []*job
}

type job struct {
	started, ended bool
	done           func()
}

func (b *backend) submit(w *world, deadline float64, done func()) {
	j := &job{done: done}
	b.waiting = append(b.waiting, j)
	b.dispatch(w)
	if b.cancels {
		w.after(deadline, func() { b.end(w, j) })
	}
}

func (b *backend) dispatch(w *world) {
	for len(b.waiting) > 0 && (b.size == nil || b.busy < int(b.size(w.now))) {
		if b.shuffled {
			i := w.IntN(len(b.waiting))
			b.waiting[0], b.waiting[i] = b.waiting[i], b.waiting[0]
		}
		j := b.waiting[0]
		if b.waiting = b.waiting[1:]; !j.ended {
			j.started = true
			b.busy++
			w.after(b.serviceTime(w)/1000, func() { b.end(w, j) })
		}
	}
}

func (b *backend) serviceTime(w *world) (ms float64) {
	if b.draw != nil {
		return b.draw()
	}
	return b.ms(w.now) * math.Exp(b.sigma*(w.NormFloat64()-b.sigma/2))
}

func (b *backend) end(w *world, j *job) {
	if j.ended {
		return
	}
	j.ended = true
	j.done()
	if j.started {
		b.busy--
		b.dispatch(w)
	}
}

// route is one route on every replica.
func (w *world) route(critical bool) []*Route {
	var routes []*Route
	for _, l := range w.limiters {
		routes = append(routes, l.Route("/", critical))
	}
	return routes
}

// flow is Poisson traffic to one route and backend, and its score.
type flow struct {
	route    []*Route // a new one if nil
	backend  *backend
	path     func() string // if the route holds a router
	rate     curve
	during   func(t float64) bool // it sends only at these times, if set
	burst    int                  // sent at once at the start
	patience float64              // replaces the world's
	capacity curve                // the flow's share of the backend, if not all of it

	offered    [501]float64 // in each second
	good, shed int
	settled    []float64 // latencies, but for the first ten seconds
}

func (w *world) add(f flow) {
	if f.route == nil {
		f.route = w.route(false)
	}
	if b := f.backend; f.capacity == nil && b.size != nil {
		f.capacity = func(t float64) float64 { return b.size(t) * 1000 / b.ms(t) }
	}
	w.flows = append(w.flows, &f)
	for range f.burst {
		w.send(&f)
	}
	var next func()
	next = func() {
		if w.now < w.end {
			if f.during == nil || f.during(w.now) {
				w.send(&f)
			}
			w.after(w.ExpFloat64()/f.rate(w.now), next)
		}
	}
	w.after(0, next)
}

func (w *world) send(f *flow) {
	start, route, patience := w.now, f.route[w.IntN(len(f.route))], cmp.Or(f.patience, w.patience)
	scored := start >= w.from
	admit := route.Admit
	if f.path != nil {
		admit = func() (Ticket, bool) { return route.AdmitTo("GET", f.path()) }
	}
	ticket, ok := admit()
	if scored {
		f.offered[int(start)]++
	}
	if !ok {
		f.shed++
		return
	}
	deadline, missed := patience, ClientLeft
	if w.timeout > 0 {
		deadline, missed = w.timeout, Failed
	}
	f.backend.submit(w, deadline, func() {
		outcome := missed
		if w.now < start+deadline {
			outcome = Answered
		}
		ticket.Done(outcome)
		if scored && outcome == Answered {
			f.good++
		}
		if start >= w.from+10 {
			f.settled = append(f.settled, min(w.now-start, deadline))
		}
	})
}

// goodput is the answers that came in time, as a percentage of what the backend could have given.
func (f *flow) goodput() float64 {
	var possible float64
	for second, offered := range f.offered {
		if f.capacity != nil {
			offered = min(offered, f.capacity(float64(second)+.5))
		}
		possible += offered
	}
	return 100 * float64(f.good) / possible
}

// shedShare is the percentage of all requests that were refused.
func (w *world) shedShare() float64 {
	var shed, offered float64
	for _, f := range w.flows {
		shed += float64(f.shed)
		for _, n := range f.offered {
			offered += n
		}
	}
	return 100 * shed / offered
}

// p99 is in milliseconds.
func (f *flow) p99() float64 {
	if len(f.settled) == 0 {
		return 0
	}
	slices.Sort(f.settled)
	return 1000 * f.settled[len(f.settled)*99/100]
}
