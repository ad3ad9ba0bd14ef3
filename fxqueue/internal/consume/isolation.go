package consume

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// isolation lets a message that is suspected of crashing the process run while
// no other message does, so that a crash can be blamed on it. All consumers
// share one. It is a read-write lock whose waits can be cancelled, and are
// bounded so that one slow handler cannot halt every consumer. It takes one
// suspect at a time, which blame.Process sees to.
type isolation struct {
	wait, limit time.Duration // see Timers.IsolationWait and IsolationLimit

	running atomic.Int64            // handlers that do not run alone
	closed  atomic.Pointer[closure] // nil unless a suspect waits or runs
	empty   chan struct{}           // wakes the waiting suspect
}

// closure is one period in which handlers are kept out.
type closure struct {
	over      chan struct{}
	firstKept atomic.Pointer[time.Time] // nil until a handler has had to wait
}

func newIsolation(t Timers) *isolation {
	return &isolation{wait: t.IsolationWait, limit: t.IsolationLimit, empty: make(chan struct{}, 1)}
}

// enter waits until no suspect is running alone, and returns false if ctx ends first.
// After true, call leave.
func (i *isolation) enter(ctx context.Context) bool {
	for {
		// Count first and look second, while enterAlone does the reverse. One
		// of the two therefore sees the other.
		i.running.Add(1)
		c := i.closed.Load()
		if c == nil {
			return true
		}
		i.leave()
		c.firstKept.CompareAndSwap(nil, new(time.Now()))
		if !wait.For(ctx, c.over) {
			return false
		}
	}
}

func (i *isolation) leave() {
	if i.running.Add(-1) == 0 && i.closed.Load() != nil {
		wait.Signal(i.empty)
	}
}

// enterAlone keeps new handlers out, and waits for the running ones or until cancel
// is closed. reopen must follow, and returns how long any handler was kept waiting.
func (i *isolation) enterAlone(cancel <-chan struct{}) (reopen func() (heldUp time.Duration)) {
	c := &closure{over: make(chan struct{})}
	i.closed.Store(c)
	end := sync.OnceValue(func() time.Duration {
		i.closed.Store(nil)
		close(c.over)
		if since := c.firstKept.Load(); since != nil {
			return time.Since(*since)
		}
		return 0
	})
	i.awaitEmpty(cancel)
	limit := time.AfterFunc(i.limit, func() { end() })
	return func() time.Duration {
		limit.Stop()
		return end()
	}
}

func (i *isolation) awaitEmpty(cancel <-chan struct{}) {
	for timeout := time.After(i.wait); i.running.Load() > 0; {
		select {
		case <-i.empty:
		case <-timeout:
			return
		case <-cancel:
			return
		}
	}
}
