package blame_test

import (
	"cmp"
	"container/heap"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/blame"
)

// The simulation uses the library's defaults.
const (
	ackWait       = 30 * time.Second
	retryDelay    = time.Second
	maxRetryDelay = 5 * time.Minute
	// A look at the durable comes a tick after it was asked for, and otherwise every watch.
	tick  = 100 * time.Millisecond
	watch = 5 * time.Second
)

type kind int

const (
	good   kind = iota
	bad         // always fails
	flaky       // fails once
	poison      // always kills the process
)

type message struct {
	sequence   uint64
	kind       kind
	published  time.Duration
	deliveries int
	record     blame.Record // as stored

	runs, failures int           // all of them, counted or not
	firstRun       time.Duration // when it began
	settled        time.Duration // zero until it is acked or a letter
	letter         bool
}

// world is a durable, its replicas and their dependency, on a virtual clock. The
// durable acts as nats-server's does: it sends every due redelivery before any
// new message, and takes a dead replica's messages back after AckWait.
type world struct {
	random *rand.Rand
	now    time.Duration
	events events

	workers, maxAttempts, maxAckPending int
	roundTrip                           time.Duration
	takes, failsAfter                   time.Duration
	retryAfter                          time.Duration // that the handler asks for, if any
	restartAfter                        time.Duration
	refuses                             func(*replica) bool // the dependency, of a call that begins now
	crashes                             func() bool         // the version, on any message

	messages             []*message
	delivered            int // of messages
	due                  []*message
	unacked, redelivered int
	replicas             []*replica

	deaths, retries, putOffs int
}

type replica struct {
	world   *world
	skew    time.Duration
	process *blame.Process // nil while it is down
	judge   *blame.Judge
	idle    int // workers
	held    []*message
	running int
	alone   bool
	seen    blame.Durable
	seenAt  time.Duration
	looking bool
}

func newWorld(seed uint64) *world {
	return &world{
		random: rand.New(rand.NewPCG(seed, 0)), now: time.Second,
		workers: 1, maxAttempts: 10, maxAckPending: 100_000,
		roundTrip: time.Millisecond, takes: 20 * time.Millisecond, failsAfter: 5 * time.Millisecond, restartAfter: time.Second,
		refuses: func(*replica) bool { return false }, crashes: func() bool { return false },
	}
}

type event struct {
	at time.Duration
	do func()
}

type events []event

func (e events) Len() int           { return len(e) }
func (e events) Less(i, j int) bool { return e[i].at < e[j].at }
func (e events) Swap(i, j int)      { e[i], e[j] = e[j], e[i] }
func (e *events) Push(x any)        { *e = append(*e, x.(event)) }
func (e *events) Pop() (x any)      { x, *e = (*e)[len(*e)-1], (*e)[:len(*e)-1]; return x }

func (w *world) after(d time.Duration, do func()) { heap.Push(&w.events, event{w.now + d, do}) }

func (w *world) run(d time.Duration) {
	end := w.now + d
	for len(w.events) > 0 && w.events[0].at <= end {
		next := heap.Pop(&w.events).(event)
		w.now = next.at
		next.do()
	}
	w.now = end
}

func (w *world) between(low, high time.Duration) time.Duration {
	return low + time.Duration(w.random.Int64N(int64(high-low)+1))
}

func (w *world) oneOf(values ...int) int { return values[w.random.IntN(len(values))] }

func (w *world) publish(n int, k kind) []*message {
	for range n {
		w.messages = append(w.messages, &message{sequence: uint64(len(w.messages) + 1), kind: k, published: w.now})
	}
	w.dispatch()
	return slices.Clone(w.messages[len(w.messages)-n:])
}

// traffic publishes good messages at about the given interval, for the given time.
func (w *world) traffic(every, lasting time.Duration) {
	for at := w.between(0, every); at < lasting; at += w.between(every/2, every*3/2) {
		w.after(at, func() { w.publish(1, good) })
	}
}

// dispatch gives messages to idle workers, on replicas chosen at random.
func (w *world) dispatch() {
	for len(w.due) > 0 || w.delivered < len(w.messages) && w.unacked < w.maxAckPending {
		var r *replica
		for i, first := 0, w.random.IntN(len(w.replicas)+1); i < len(w.replicas) && r == nil; i++ {
			if next := w.replicas[(first+i)%len(w.replicas)]; next.idle > 0 && !next.alone {
				r = next
			}
		}
		if r == nil {
			return
		}
		var m *message
		if len(w.due) > 0 {
			m, w.due = w.due[0], w.due[1:]
		} else {
			m = w.messages[w.delivered]
			w.delivered++
			w.unacked++
		}
		if m.deliveries++; m.deliveries == 2 {
			w.redelivered++
		}
		r.idle--
		r.held = append(r.held, m)
		r.after(w.roundTrip, func() { r.take(m) })
	}
}

func (w *world) redeliver(m *message, delay time.Duration) {
	w.after(delay, func() { w.due = append(w.due, m); w.dispatch() })
}

func (w *world) settle(m *message, letter bool) {
	m.settled, m.letter = w.now, letter
	if w.unacked--; m.deliveries > 1 {
		w.redelivered--
	}
}

func (w *world) start(replicas int) {
	for range replicas {
		r := &replica{world: w, skew: w.between(0, 10*time.Millisecond)}
		w.replicas = append(w.replicas, r)
		r.start()
	}
}

func (r *replica) clock() time.Time { return time.Unix(0, 0).Add(r.world.now + r.skew) }

func (r *replica) start() {
	r.process = blame.NewProcess(blame.DefaultTimers())
	r.process.Start(r.clock())
	r.judge = blame.NewJudge(r.process, r.world.workers, r.world.maxAttempts)
	r.idle, r.looking = r.world.workers, false
	r.look()
	r.world.dispatch()
}

// die is a crash or a SIGKILL, after which a supervisor starts the replica again.
func (r *replica) die() {
	if r.process == nil {
		return
	}
	for _, m := range r.held {
		r.world.redeliver(m, ackWait)
	}
	r.world.deaths++
	r.process, r.idle, r.held, r.running, r.alone = nil, 0, nil, 0, false
	r.world.after(r.world.restartAfter, r.start)
}

// after does nothing if the process has died by then.
func (r *replica) after(d time.Duration, do func()) {
	process := r.process
	r.world.after(d, func() {
		if r.process == process {
			do()
		}
	})
}

func (r *replica) look() {
	w := r.world
	r.seenAt = w.now
	r.seen = blame.Durable{Unacked: w.unacked, Redelivered: w.redelivered, AckWait: ackWait, NewWaiting: w.delivered < len(w.messages) && w.unacked < w.maxAckPending}
}

// durable returns the last look, or a fresh one, and asks for the next.
func (r *replica) durable(fresh bool) blame.Durable {
	if fresh || r.world.now-r.seenAt >= watch {
		r.look()
	} else if !r.looking {
		r.looking = true
		r.after(tick, func() { r.looking = false; r.look() })
	}
	r.seen.Busy = r.running > 0
	return r.seen
}

func (r *replica) take(m *message) {
	w := r.world
	if r.alone {
		r.after(tick, func() { r.take(m) })
		return
	}
	run := blame.First(m.sequence, blame.Assumed(1, time.Time{}))
	if m.deliveries > 1 {
		run = r.judge.Admit(m.sequence, m.deliveries, m.record, r.durable(false), r.clock())
	}
	switch run.Step {
	case blame.PutOff:
		w.putOffs++
		w.redeliver(m, r.judge.PutOffFor(r.durable(false), r.clock())+w.between(0, blame.DefaultTimers().Turn/2))
		r.release(m)
	case blame.Quarantine:
		w.settle(m, true)
		r.release(m)
	default:
		r.alone = run.Step == blame.Alone
		r.handle(m, &run)
	}
}

func (r *replica) handle(m *message, run *blame.Run) {
	w := r.world
	if run.Step == blame.Alone && r.running > 0 {
		r.after(tick, func() { r.handle(m, run) })
		return
	}
	if run.Step != blame.Plain {
		m.record = run.Record
	}
	if m.runs++; m.runs == 1 {
		m.firstRun = w.now
	} else {
		w.retries++
	}
	r.running++
	began := r.clock()
	end := func(result blame.Result) {
		r.running--
		r.alone = r.alone && run.Step != blame.Alone
		r.judge.End(run, result, r.clock().Sub(began), r.clock())
	}
	switch {
	case m.kind == poison || w.crashes():
		r.after(w.failsAfter, r.die)
	case m.kind == bad || m.kind == flaky && m.failures == 0 || w.refuses(r):
		r.after(w.between(w.failsAfter*3/4, w.failsAfter*5/4), func() { end(blame.Failed); r.fail(m, run); r.release(m) })
	default:
		r.after(w.between(w.takes*3/4, w.takes*5/4), func() { end(blame.Succeeded); w.settle(m, false); r.release(m) })
	}
}

func (r *replica) fail(m *message, run *blame.Run) {
	w := r.world
	m.failures++
	last := r.judge.Last(run)
	counts := r.judge.Count(run, r.durable(r.judge.Unsure(run, r.durable(false))))
	if counts && last {
		w.settle(m, true)
		return
	}
	run.State = blame.Ended
	m.record = run.Record
	delay := min(retryDelay<<min(run.Backoff(counts)-1, 20), maxRetryDelay)
	w.redeliver(m, cmp.Or(w.retryAfter, w.between(delay*3/4, delay)))
}

func (r *replica) release(m *message) {
	r.held = slices.DeleteFunc(r.held, func(held *message) bool { return held == m })
	r.idle++
	r.world.dispatch()
}
