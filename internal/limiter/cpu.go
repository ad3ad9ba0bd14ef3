package limiter

import (
	"math"
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Reading the run queue takes the scheduler's lock, so until the CPU is short it is sampled.
	sampleEvery = 25 * time.Millisecond

	// A spell is a shortage when requests wait this long at two new highs of the
	// queue, some time apart. A probe waits as long as they do, and has a second.
	harmfulWait         = 800 * time.Millisecond
	minSpell, highsGap  = time.Second, 200 * time.Millisecond
	minGrowth, newHigh  = 6, 1.1
	minShareOfCPUs      = 0.25 // that requests must spend in handlers, for refusing them to save anything
	rateSmoothing       = time.Second
	keptWait, keptQueue = 150 * time.Millisecond, 2 // of a short CPU, so that it never idles
	// A request wakes a few goroutines besides its own, such as its connection's reader and writer.
	helpers = 4

	// If refusing everything for this long leaves the queue long, it is background work. A flood
	// that outruns refusals looks the same, so the allowance is bounded and tested again.
	futileAfter, maxBackground, retestAfter = 650 * time.Millisecond, 1000, 10 * time.Second
)

// processCPU is shared, since all servers of a process wait in one run queue. A synctest
// bubble's clock is in the past, so its requests never take a sample or start the timer.
var processCPU = newCPUGuard(newGoScheduler(), clock())

// scheduler is what the guard needs of Go's, so that tests can simulate it.
type scheduler interface {
	// runQueue counts the goroutines that wait for a CPU, and the CPUs. Calls must not overlap.
	runQueue() (runnable, cpus float64)
	// takeTurn pauses for sampleEvery, joins the end of the run queue, and calls back from its head.
	takeTurn(then func(now time.Duration))
}

type goScheduler []metrics.Sample

func newGoScheduler() goScheduler {
	return goScheduler{{Name: "/sched/goroutines/runnable:goroutines"}, {Name: "/sched/gomaxprocs:threads"}}
}

func (s goScheduler) runQueue() (runnable, cpus float64) {
	metrics.Read(s)
	return float64(s[0].Value.Uint64()), float64(s[1].Value.Uint64())
}

func (goScheduler) takeTurn(then func(now time.Duration)) {
	time.AfterFunc(sampleEvery, func() {
		runtime.Gosched() // a timer's goroutine begins at the head of the queue
		then(clock())
	})
}

// cpuGuard refuses requests while more of them come than the CPUs can serve.
//
// It judges spells: stretches of time in which the run queue is never seen empty. A burst,
// a background job or a fixed number of clients makes a queue that jumps and then shrinks or
// stands. Only more requests than the CPUs can serve make one that keeps growing while they
// wait in it. From then on the guard admits a request only if the queue is short, until it has
// refused none for calmPeriod.
type cpuGuard struct {
	scheduler scheduler

	admitted, ended atomic.Int64
	handlerTime     atomic.Int64 // the sum of the ended requests' latencies
	sampledAt       atomic.Int64 // written under mu
	short           atomic.Bool  // written under mu

	mu           sync.Mutex
	counted      int64   // admitted, at the last sample
	rate         float64 // admissions a second, of late
	spell        spell
	turnBegan    time.Duration // zero unless the timer is running
	lastTurn     time.Duration // how long the one before waited
	background   float64       // runnable goroutines that refusing did not remove
	backgroundAt time.Duration

	roomAt, refusedAt time.Duration
}

type spell struct {
	began                 time.Duration // zero if there is none
	handlerTime           int64         // when it began
	minQueue, minInFlight float64
	high                  float64
	highAt                time.Duration // of the last high that was judged
	wait                  float64       // of requests then, in seconds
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
	now = g.updateRate(now)
	queue, cpus := g.scheduler.runQueue()
	ended := g.ended.Load() // first, so that in flight is never negative
	inFlight := float64(g.admitted.Load() - ended)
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
		g.spell, g.roomAt, g.refusedAt = spell{}, now, now
		event = &Event{Engaged: true, Reason: "requests are queueing for the CPU"}
	default:
		return true, nil
	}
	if ok = g.queueIsShort(now, critical, queue, cpus, inFlight); !ok {
		g.refusedAt = now
	}
	return ok, event
}

// updateRate returns the time to go on with: now was read before the lock, and may be older than the last sample.
func (g *cpuGuard) updateRate(now time.Duration) time.Duration {
	passed := max(now-time.Duration(g.sampledAt.Load()), 0)
	admitted := g.admitted.Load()
	g.rate = (g.rate*rateSmoothing.Seconds() + float64(admitted-g.counted)) / (rateSmoothing + passed).Seconds()
	g.counted = admitted
	return time.Duration(g.sampledAt.Add(int64(passed)))
}

// findsShortage takes a sample into the current spell.
func (g *cpuGuard) findsShortage(now time.Duration, queue, cpus, inFlight float64) bool {
	s := &g.spell
	if queue == 0 {
		*s = spell{}
		return false
	}
	if s.began == 0 {
		*s = spell{began: now, handlerTime: g.handlerTime.Load(), minQueue: queue, minInFlight: inFlight}
	}
	if g.turnBegan == 0 {
		g.turnBegan, g.lastTurn = now, 0
		g.scheduler.takeTurn(g.endTurn)
	}
	s.minQueue, s.minInFlight = min(s.minQueue, queue), min(s.minInFlight, inFlight)
	if queue < newHigh*s.high {
		return false
	}
	if s.high = queue; now-s.highAt < highsGap {
		return false
	}

	// What the queue has grown by may be background work too. It is requests only as far
	// as they are seen to wait: before their handlers, as the timer does, or inside them.
	// The timer's turn tells of a queue that has since grown, hence the factor.
	growth := queue - max(s.minQueue, g.background)
	seen := g.rate*2*max(g.lastTurn, now-g.turnBegan).Seconds() + inFlight - s.minInFlight
	inHandlers := inFlight + float64(g.handlerTime.Load()-s.handlerTime)/float64(now-s.began+1)
	before := s.wait
	s.highAt, s.wait = now, min(growth, seen)/max(g.rate, 1)
	if min(growth, seen) < minGrowth || inHandlers < minShareOfCPUs*cpus {
		s.wait = 0
	}
	// HTTP/2 is read in batches, each a multiple of the last, so a very long wait makes up for a shorter one.
	return now-s.began >= minSpell && math.Sqrt(before*s.wait) > harmfulWait.Seconds()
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
	// Requests in flight may be what is queueing, with the new ones that they hold up, and need time to end.
	futile := now-g.roomAt > calmPeriod || now-g.roomAt > futileAfter && waiting > allowed+2*inFlight
	switch {
	case waiting <= allowed:
	case futile:
		g.background, g.backgroundAt = min(step*queue, maxBackground), now
	default:
		return false
	}
	g.roomAt = now
	return true
}
