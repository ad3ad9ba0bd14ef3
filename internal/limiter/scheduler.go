package limiter

import (
	"runtime"
	"runtime/metrics"
	"time"
)

// scheduler is what the guard needs of Go's, so that tests can simulate it.
type scheduler interface {
	// runQueue counts the goroutines that wait for a CPU, and the CPUs. Calls must not overlap.
	runQueue() (runnable, cpus float64)
	// takeTurn pauses for sampleEvery, joins the end of the run queue, and calls back from its head.
	takeTurn(then func(now time.Duration))
}

// idleScheduler never has a queue.
type idleScheduler struct{}

func (idleScheduler) runQueue() (runnable, cpus float64) { return 0, 1 }
func (idleScheduler) takeTurn(func(time.Duration))       {}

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
