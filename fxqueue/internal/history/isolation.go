package history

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
// bounded so that one slow handler cannot halt every consumer.
type isolation struct {
	timers  Timers
	running atomic.Int64                  // handlers that are not suspects
	closed  atomic.Pointer[chan struct{}] // nil unless a suspect waits or runs; closed when that ends
	empty   chan struct{}                 // wakes the waiting suspect
	turn    chan struct{}                 // held by one suspect at a time, until its handler returns
	turns   atomic.Uint64                 // how often it has been taken
}

func newIsolation(timers Timers) *isolation {
	return &isolation{timers: timers, empty: make(chan struct{}, 1), turn: make(chan struct{}, 1)}
}

// enter waits until no suspect is running, and returns false if ctx ends first.
// After true, call leave.
func (i *isolation) enter(ctx context.Context) bool {
	for {
		// Count first and look second, while enterAlone does the reverse. One
		// of the two therefore sees the other.
		i.running.Add(1)
		reopened := i.closed.Load()
		if reopened == nil {
			return true
		}
		i.leave()
		if !wait.For(ctx, *reopened) {
			return false
		}
	}
}

func (i *isolation) leave() {
	if i.running.Add(-1) == 0 && i.closed.Load() != nil {
		wait.Signal(i.empty)
	}
}

// enterAlone waits for other suspects, then keeps new handlers out and waits for
// the running ones. It gives up, with ok false, once cancel is closed, or if
// one other suspect keeps the turn for Timers.IsolationWait.
func (i *isolation) enterAlone(cancel <-chan struct{}) (leave func(), ok bool) {
	if !i.awaitTurn(cancel) {
		return nil, false
	}
	reopened := make(chan struct{})
	i.closed.Store(&reopened)
	reopen := sync.OnceFunc(func() {
		i.closed.Store(nil)
		close(reopened)
	})
	i.awaitEmpty(cancel)
	limit := time.AfterFunc(i.timers.IsolationLimit, reopen)
	leave = func() {
		limit.Stop()
		reopen()
		<-i.turn
	}
	select {
	case <-cancel:
		leave()
		return nil, false
	default:
		return leave, true
	}
}

func (i *isolation) awaitTurn(cancel <-chan struct{}) bool {
	for {
		turns := i.turns.Load()
		select {
		case i.turn <- struct{}{}:
			i.turns.Add(1)
			return true
		case <-time.After(i.timers.IsolationWait):
			if i.turns.Load() == turns {
				return false
			}
		case <-cancel:
			return false
		}
	}
}

func (i *isolation) awaitEmpty(cancel <-chan struct{}) {
	for timeout := time.After(i.timers.IsolationWait); i.running.Load() > 0; {
		select {
		case <-i.empty:
		case <-timeout:
			return
		case <-cancel:
			return
		}
	}
}
