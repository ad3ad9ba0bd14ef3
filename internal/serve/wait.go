package serve

import (
	"context"
	"math"
	"time"
)

// Signal wakes one waiter, now or when it next waits. Sends that nobody has received count as one.
type Signal chan struct{}

// NewSignal returns a Signal that has not been sent.
func NewSignal() Signal { return make(Signal, 1) }

// Send never waits. On a nil Signal it does nothing.
func (s Signal) Send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Await waits for an event, and says whether it came before ctx ended.
func Await[T any](ctx context.Context, event <-chan T) bool {
	select {
	case <-event:
		return true
	case <-ctx.Done():
		return false
	}
}

// Half returns half of the time that ctx has left. No step of a drain takes more
// than that, so that however short the budget is, the steps after it get some.
func Half(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline) / 2
	}
	return math.MaxInt64 / 2
}

// WithHalf returns a context that ends after [Half].
func WithHalf(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, Half(ctx))
}
