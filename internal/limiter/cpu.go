package limiter

import (
	"math"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Reading the run queue takes the scheduler's lock, so until the CPU is short it is sampled.
	sampleEvery = 25 * time.Millisecond

	// A spell is a shortage when the queue holds this much work at two new highs, some time
	// apart, and requests are seen to wait so long. A probe waits as they do, and has a second.
	harmfulWait        = 800 * time.Millisecond
	minSpell, highsGap = time.Second, 200 * time.Millisecond
	minGrowth, newHigh = 6, 1.1
	// A background job makes its queue at once, with the requests that it holds up. A shortage outgrows that.
	onset, outgrown = 700 * time.Millisecond, 1.7
	// A cap on streams or connections can stop the growth, so a lasting wait this long is enough alone.
	hopelessWait = 3 * time.Second
	// Refusing saves nothing unless requests spend this share of the CPUs' time in handlers.
	// A longer request than maxBusy has mostly waited, as one does that a background job preempts.
	minShareOfCPUs, maxBusy = 0.25, 50 * time.Millisecond

	rateSmoothing = time.Second
	// While the CPU is short, this much of a queue is let stand, so that it never idles.
	keptWait, keptQueue = 150 * time.Millisecond, 2
	// A request wakes a few goroutines besides its own, such as its connection's reader and writer.
	helpers = 4

	// If refusing everything for this long leaves the queue long, it is background work. A flood
	// that outruns refusals looks the same, so the allowance is bounded and tested again.
	futileAfter, maxBackground, retestAfter = 650 * time.Millisecond, 1000, 10 * time.Second
	// A request in flight may account for this much of the queue: itself, and those that come during its turn.
	heldUp = 5
	// A queue that falls to this share is draining.
	shrunk = 0.9
	// A longer pause between two requests does not count as refusing: the process may have been frozen.
	maxPause = 100 * time.Millisecond
)

// processCPU is shared, since all servers of a process wait in one run queue.
var processCPU = newCPUGuard(newGoScheduler(), clock())

// cpuGuard refuses requests while more of them come than the CPUs can serve.
//
// It judges spells: stretches of time in which the run queue is never seen empty. A burst,
// a background job or a fixed number of clients makes a queue that jumps and then shrinks or
// stands. Only more requests than the CPUs can serve make one that keeps growing while they
// wait in it. From then on the guard admits a request only if the queue is short, until it has
// refused none for calmPeriod. If refusing does not shorten the queue, what is left of it is
// taken for background work, and stops counting.
type cpuGuard struct {
	scheduler scheduler

	admitted, ended atomic.Int64
	handlerTime     atomic.Int64 // the sum of the ended requests' latencies
	busyTime        atomic.Int64 // the same, with each cut off at maxBusy
	sampledAt       atomic.Int64 // written under mu
	short           atomic.Bool  // written under mu

	mu               sync.Mutex
	totals           totals        // at the last sample
	latency, endedAt time.Duration // of the requests that ended last
	rate             float64       // admissions a second, of late
	spell            spell
	turnBegan        time.Duration // zero unless the timer is running
	lastTurn         time.Duration // how long the one before waited
	background       float64       // runnable goroutines that refusing did not remove
	backgroundAt     time.Duration

	roomAt, refusedAt time.Duration
	refusing          time.Duration // for how long since roomAt
	refusingFrom      float64       // the queue then
}

type totals struct{ ended, admitted, handlerTime int64 }

type spell struct {
	began                 time.Duration // zero if there is none
	busyTime              int64         // when it began
	minQueue, minInFlight float64
	high, onsetHigh       float64
	work, workBefore      float64       // in the queue at that high and at an earlier one, in seconds
	highAt                time.Duration // when workBefore was set
	grewAt                time.Duration // when the two were last harmful
}

func newCPUGuard(s scheduler, now time.Duration) *cpuGuard {
	g := &cpuGuard{scheduler: s}
	g.sampledAt.Store(int64(now))
	return g
}

func (g *cpuGuard) begin() { g.admitted.Add(1) }

func (g *cpuGuard) end(took time.Duration) {
	g.ended.Add(1)
	g.handlerTime.Add(int64(took))
	g.busyTime.Add(int64(min(took, maxBusy)))
}

func (g *cpuGuard) isShort(now time.Duration) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.short.Load() && now-g.refusedAt <= calmPeriod
}

// hasRoom decides on one request.
func (g *cpuGuard) hasRoom(now time.Duration, critical bool) (ok bool, event *Event) {
	if !g.short.Load() && now-time.Duration(g.sampledAt.Load()) < sampleEvery {
		return true, nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	now = g.advance(now)
	queue, cpus := g.scheduler.runQueue()
	inFlight := float64(g.totals.admitted - g.totals.ended)
	if now-g.backgroundAt > retestAfter {
		g.background = 0
	}

	switch {
	case g.short.Load() && now-g.refusedAt > calmPeriod:
		g.short.Store(false)
		return true, &Event{Reason: "the CPU has time for every request"}
	case g.short.Load():
	case g.findsShortage(now, queue, cpus, inFlight):
		g.short.Store(true)
		g.spell, g.refusedAt = spell{}, now
		g.noteRoom(now, queue)
		event = &Event{Engaged: true, Reason: "requests are queueing for the CPU"}
	default:
		return true, nil
	}
	if ok = g.queueIsShort(now, critical, queue, cpus, inFlight); !ok {
		g.refusedAt = now
	}
	return ok, event
}

// advance brings the figures up to date, and returns the time to go on with: now was read
// before the lock, and may be older than the last sample.
func (g *cpuGuard) advance(now time.Duration) time.Duration {
	passed := max(now-time.Duration(g.sampledAt.Load()), 0)
	now = time.Duration(g.sampledAt.Add(int64(passed)))
	old := g.totals
	g.totals = totals{g.ended.Load(), g.admitted.Load(), g.handlerTime.Load()} // in this order, in flight is never negative
	g.rate = (g.rate*rateSmoothing.Seconds() + float64(g.totals.admitted-old.admitted)) / (rateSmoothing + passed).Seconds()
	if ended := g.totals.ended - old.ended; ended > 0 {
		g.latency, g.endedAt = time.Duration((g.totals.handlerTime-old.handlerTime)/ended), now
	}
	g.refusing += min(passed, maxPause)
	return now
}

// findsShortage takes a sample into the current spell.
func (g *cpuGuard) findsShortage(now time.Duration, queue, cpus, inFlight float64) bool {
	s := &g.spell
	if queue == 0 {
		*s = spell{}
		return false
	}
	if s.began == 0 {
		*s = spell{began: now, busyTime: g.busyTime.Load(), minQueue: queue, minInFlight: inFlight}
	}
	if g.turnBegan == 0 {
		g.turnBegan, g.lastTurn = now, 0
		g.scheduler.takeTurn(g.endTurn)
	}
	s.minQueue, s.minInFlight = min(s.minQueue, queue), min(s.minInFlight, inFlight)
	growth, rate := queue-max(s.minQueue, g.background), max(g.rate, 1)
	if queue >= newHigh*s.high {
		s.noteHigh(now, queue, growth/rate)
	}

	// What the queue has grown by may be background work too. It is requests only as far
	// as they are seen to wait: before their handlers, as the timer does, or inside them.
	// The timer's turn tells of a queue that has since grown, hence the factor.
	before := rate * 2 * max(g.lastTurn, now-g.turnBegan).Seconds()
	inside := min(inFlight-s.minInFlight, rate*max(g.latency, now-g.endedAt).Seconds())
	waiting := min(growth, max(before, inside))
	inHandlers := float64(g.busyTime.Load()-s.busyTime) / float64(now-s.began+1)
	switch {
	case waiting < minGrowth || inside < minGrowth && inHandlers < minShareOfCPUs*cpus:
		return false
	case now-s.grewAt < minSpell:
		return waiting > rate*harmfulWait.Seconds()
	default:
		return waiting > rate*hopelessWait.Seconds() && now-s.began > calmPeriod
	}
}

// noteHigh takes a new high of the queue, and the seconds of work that it has grown by.
func (s *spell) noteHigh(now time.Duration, queue, work float64) {
	if now-s.highAt >= highsGap {
		s.highAt, s.workBefore = now, s.work
	}
	if s.high, s.work = queue, work; now-s.began < onset {
		s.onsetHigh = queue
	}
	// HTTP/2 is read in batches, each a multiple of the last, so a very long queue makes up for a shorter one.
	if now-s.began >= minSpell && queue >= outgrown*s.onsetHigh && math.Sqrt(s.work*s.workBefore) > harmfulWait.Seconds() {
		s.grewAt = now
	}
}

// endTurn ends the spell if the queue is empty, which requests cannot see between bursts.
func (g *cpuGuard) endTurn(now time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	queue, _ := g.scheduler.runQueue()
	if queue == 0 || g.spell.began == 0 || now-time.Duration(g.sampledAt.Load()) > calmPeriod {
		g.spell, g.turnBegan = spell{}, 0
		return
	}
	g.turnBegan, g.lastTurn = now, now-g.turnBegan
	g.scheduler.takeTurn(g.endTurn)
}

// queueIsShort decides on a request while the CPU is short.
func (g *cpuGuard) queueIsShort(now time.Duration, critical bool, queue, cpus, inFlight float64) bool {
	allowed := max(keptQueue, g.rate*keptWait.Seconds())
	if critical {
		allowed *= criticalFactor
	}
	// Where a few long requests fill the CPUs, the helpers would be most of the queue.
	waiting := max(queue-helpers, min(queue, inFlight+1-cpus)) - g.background
	if queue < shrunk*g.refusingFrom { // refusing helps
		g.noteRoom(now, queue)
	}
	// Requests in flight may be what is queueing, with the new ones that they hold up, and need time to end.
	futile := now-g.roomAt > calmPeriod || g.refusing > futileAfter && waiting > allowed+heldUp*inFlight
	switch {
	case waiting <= allowed:
	case futile:
		g.background, g.backgroundAt = min(step*queue, maxBackground), now
	default:
		return false
	}
	g.noteRoom(now, queue)
	return true
}

func (g *cpuGuard) noteRoom(now time.Duration, queue float64) {
	g.roomAt, g.refusing, g.refusingFrom = now, 0, queue
}
