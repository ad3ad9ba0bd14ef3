package limiter

import (
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Reading the run queue takes the scheduler's lock, so until the CPU is short it is
	// sampled. The samples are averaged, since the network poller fills the queue in batches.
	sampleEvery, checkEvery = 5 * time.Millisecond, 200 * time.Millisecond

	// The queue is long when it holds this many goroutines for each CPU, and takes this long to serve.
	longPerCPU, longWait = 16, 100 * time.Millisecond
	// A burst makes a long queue too, but one that soon shrinks. So the CPU is short only when the
	// wait hurts and the queue has reached a new high at several checks, or has stood for many.
	// A probe may wait twice, to be accepted and to be read, and must be answered within a second.
	harmfulWait             = 400 * time.Millisecond
	grownChecks, longChecks = 3, 10
	queueNoise              = 0.1
	quietRate               = 20 // fewer requests a second are not what fills the queue
	// HTTP/2 admits a batch of requests, and then none while it answers them and reads the next.
	// To tell that pause from an idle CPU, a timer looks at a long queue until 5 s after the last request.
	lookEvery, maxLooks = 25 * time.Millisecond, 200

	// While the CPU is short, this much of a queue is let stand, so that it never idles.
	shortPerCPU, shortWait = 4, 25 * time.Millisecond
	// Ordinary requests are refused once a longer one has stood for more than a moment. Refusing
	// is quick, so it soon drains. If it does not, critical requests are refused too.
	ordinaryAfter, criticalAfter = 50 * time.Millisecond, 350 * time.Millisecond
	// If that does not help either, the queue is background work and no longer counts. A flood
	// that outruns refusals looks the same, so the allowance is bounded and tested again.
	futileAfter, maxBackground = 650 * time.Millisecond, 1000
	retestAfter                = 2 * calmPeriod
)

// runQueue returns a function that counts the goroutines that wait for a CPU, and the CPUs.
func runQueue() func() (runnable, cpus float64) {
	samples := []metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}, {Name: "/sched/gomaxprocs:threads"}}
	return func() (float64, float64) {
		metrics.Read(samples)
		return float64(samples[0].Value.Uint64()), float64(samples[1].Value.Uint64())
	}
}

// cpuGuard refuses requests while too many wait in the scheduler's run queue.
type cpuGuard struct {
	read  func() (runnable, cpus float64)
	after func(time.Duration, func())
	short atomic.Bool // written under mu

	mu                   sync.Mutex
	sampledAt, checkedAt time.Duration
	admitted, samples    float64 // since the last check
	queueSum             float64
	rate, queue          float64 // the means at the last check
	long                 int     // checks in a row that found the queue long; one with few requests counts back
	grown                int     // those of them that found a new high
	high                 float64
	looksLeft            int // zero while the timer is not running

	background                      float64 // runnable goroutines that are not requests
	backgroundAt, roomAt, refusedAt time.Duration
}

func (g *cpuGuard) isShort(now time.Duration) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.short.Load() && now-g.refusedAt <= calmPeriod
}

// admit decides on one request, which stands for a number that were not brought here.
func (g *cpuGuard) admit(now time.Duration, critical bool, standsFor float64) (ok bool, event *Event) {
	g.mu.Lock()
	defer g.mu.Unlock()
	// now was read before the lock, so it can be older than the last sample. Storing it would make
	// the next request see a pause that never happened.
	now = max(now, g.sampledAt)
	if g.short.Load() && now-g.refusedAt > calmPeriod {
		g.short.Store(false)
		event = &Event{Reason: "the CPU has time for every request"}
	} else if g.short.Load() || now-g.sampledAt >= sampleEvery {
		queue, cpus := g.sample(now)
		if g.check(now, cpus) && !g.short.Swap(true) {
			g.refusedAt, g.roomAt = now, now
			event = &Event{Engaged: true, Reason: "requests are queueing for the CPU"}
		}
		if g.long > 0 || g.short.Load() {
			g.watch()
		}
		if g.short.Load() && !g.hasRoom(now, critical, queue, cpus) {
			g.refusedAt = now
			return false, event
		}
	}
	g.admitted += standsFor
	return true, event
}

func (g *cpuGuard) sample(now time.Duration) (queue, cpus float64) {
	switch pause := now - g.sampledAt; {
	case pause <= checkEvery:
	case g.looksLeft == 0: // the queue drained, so no request was waiting
		g.roomAt, g.long = now, 0
	default: // it stayed long, but there was nothing to refuse
		g.roomAt += pause
	}
	if g.short.Load() && now-g.backgroundAt > retestAfter {
		g.background = 0
	}
	runnable, cpus := g.read()
	g.background = min(g.background, runnable)
	queue = runnable - g.background
	g.sampledAt, g.samples, g.queueSum = now, g.samples+1, g.queueSum+queue
	return queue, cpus
}

// watch runs the timer for maxLooks more looks, or until it finds the queue short.
func (g *cpuGuard) watch() {
	if g.looksLeft == 0 {
		g.after(lookEvery, g.look)
	}
	g.looksLeft = maxLooks
}

func (g *cpuGuard) look() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if runnable, cpus := g.read(); runnable-g.background < longPerCPU*cpus {
		g.looksLeft = 0
	} else if g.looksLeft--; g.looksLeft > 0 {
		g.after(lookEvery, g.look)
	}
}

// check sums up the samples if it is time to, and reports whether they show a shortage.
func (g *cpuGuard) check(now time.Duration, cpus float64) bool {
	if now-g.checkedAt < checkEvery {
		return false
	}
	before := g.queue
	g.rate, g.queue = g.admitted/(now-g.checkedAt).Seconds(), g.queueSum/g.samples
	g.checkedAt, g.admitted, g.samples, g.queueSum = now, 0, 0, 0
	if g.queue < max(longPerCPU*cpus, g.rate*longWait.Seconds()) {
		g.long = 0
		return false
	}
	if g.rate < quietRate { // a quiet service, or only a pause between batches
		g.long = max(g.long-1, 0)
		return false
	}
	if g.long = min(g.long+1, longChecks); g.long == 1 {
		g.grown, g.high = 0, before
	}
	// HTTP/2 requests are read in batches, so even a growing queue falls between its highs.
	grows := g.queue >= (1+queueNoise)*g.high
	if grows {
		g.grown, g.high = g.grown+1, g.queue
	}
	stands := g.long == longChecks && g.queue > (1-queueNoise)*before
	return g.queue > g.rate*harmfulWait.Seconds() && (grows && g.grown >= grownChecks || stands)
}

func (g *cpuGuard) hasRoom(now time.Duration, critical bool, queue, cpus float64) bool {
	switch stood := now - g.roomAt; {
	case queue <= max(shortPerCPU*cpus, g.rate*shortWait.Seconds()):
	case stood > futileAfter:
		g.background, g.backgroundAt = min(g.background+queue, maxBackground), now
	default:
		return stood < ordinaryAfter || critical && stood < criticalAfter
	}
	g.roomAt = now
	return true
}
