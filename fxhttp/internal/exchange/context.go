package exchange

import (
	"context"
	"math"
	"sync/atomic"
	"time"
)

type exchangeKey struct{}

// from returns the innermost exchange of the request that has ctx, or nil.
func from(ctx context.Context) *exchange {
	x, _ := ctx.Value(exchangeKey{}).(*exchange)
	return x
}

// frontContext is the context that middleware gets. It is context.WithValue, without its allocation.
type frontContext struct {
	context.Context
	x *exchange
}

func (c *frontContext) Value(key any) any {
	if key == (exchangeKey{}) {
		return c.x
	}
	return c.Context.Value(key)
}

// callContext is the context that a handler gets. It is context.WithDeadline, put off until
// someone asks for Done or Err, since that call costs as much as the rest of an exchange.
type callContext struct {
	parent   context.Context
	x        *exchange
	deadline time.Time // zero is none
	made     atomic.Pointer[deadlineContext]
	// checked says that Done or Err was called since the handler began to write. A handler
	// that has looked at its context may have stopped short, and one that has not cannot have.
	checked atomic.Bool
}

type deadlineContext struct {
	context.Context
	cancel context.CancelFunc
}

// live returns the real context, and makes it if this is the first call.
func (c *callContext) live() context.Context {
	if c.deadline.IsZero() {
		return c.parent
	}
	if c.made.Load() == nil {
		ctx, cancel := context.WithDeadline(c.parent, c.deadline)
		if !c.made.CompareAndSwap(nil, &deadlineContext{ctx, cancel}) {
			cancel()
		}
	}
	return c.made.Load().Context
}

// stop frees the timer. A context made later ends with its parent, which net/http cancels.
func (c *callContext) stop() {
	if made := c.made.Load(); made != nil {
		made.cancel()
	}
}

func (c *callContext) timeLeft() time.Duration {
	if c.deadline.IsZero() {
		return math.MaxInt64
	}
	return time.Until(c.deadline)
}

func (c *callContext) Deadline() (time.Time, bool) {
	if d, ok := c.parent.Deadline(); c.deadline.IsZero() || ok && d.Before(c.deadline) {
		return d, ok
	}
	return c.deadline, true
}

func (c *callContext) Done() <-chan struct{} {
	c.checked.Store(true)
	return c.live().Done()
}

func (c *callContext) Err() error {
	c.checked.Store(true)
	return c.live().Err()
}

func (c *callContext) Value(key any) any {
	if key == (exchangeKey{}) {
		return c.x
	}
	// Package context finds a parent's cause and children through Value, after Done or Err.
	if made := c.made.Load(); made != nil {
		return made.Value(key)
	}
	return c.parent.Value(key)
}

// String keeps fmt from reading the fields while they change.
func (c *callContext) String() string { return "fxhttp request context" }
