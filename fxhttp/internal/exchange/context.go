package exchange

import (
	"context"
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

// callContext is the context that a handler gets. Its call can expire it and cancel it.
// The real context is made only when someone asks for Done or Err, since that costs as
// much as the rest of an exchange.
//
// It has a Deadline only under a route's own timeout. The default one ends if the request
// becomes a stream, and whoever had been told of it would go wrong: context.WithTimeout sets
// no timer under a sooner deadline, and a gRPC client has its server enforce it.
type callContext struct {
	parent   context.Context
	x        *exchange
	deadline time.Time // zero is none
	made     atomic.Pointer[liveContext]
	// checked says that Done or Err was called since the handler began to write. A handler
	// that has looked at its context may have stopped short, and one that has not cannot have.
	checked atomic.Bool
}

type liveContext struct {
	context.Context
	cancel context.CancelCauseFunc
	fuse   fuse
}

// live returns the real context, and makes it if this is the first call.
func (c *callContext) live() *liveContext {
	if c.made.Load() == nil {
		l := &liveContext{fuse: fuse{Context: c.parent}}
		if l.Context, l.cancel = context.WithCancelCause(&l.fuse); !c.made.CompareAndSwap(nil, l) {
			l.cancel(nil)
		}
	}
	return c.made.Load()
}

// expire ends the context and its children with context.DeadlineExceeded.
func (c *callContext) expire() { c.live().fuse.blow() }

// stop cancels the context of a handler that has returned. One made later ends with
// its parent, which net/http cancels.
func (c *callContext) stop() {
	if made := c.made.Load(); made != nil {
		made.cancel(context.Cause(c.parent))
	}
}

// fuse is the parent of one real context, and is never seen by the app. Package context lets a
// context end with DeadlineExceeded only at a time that is fixed beforehand, or by the
// error of its parent. It uses a parent's AfterFunc method to hear of that.
type fuse struct {
	context.Context
	blown atomic.Bool
	end   func() // ends the child with our Err; nil if that was born ended
}

// unending is a Done channel that is not the parent's, or package context would go around the fuse.
var unending = make(chan struct{})

func (f *fuse) Done() <-chan struct{} {
	if f.Context.Err() != nil {
		return f.Context.Done()
	}
	return unending
}

func (f *fuse) Err() error {
	if f.blown.Load() {
		return context.DeadlineExceeded
	}
	return f.Context.Err()
}

func (f *fuse) AfterFunc(end func()) (stop func() bool) {
	f.end = end
	return context.AfterFunc(f.Context, end)
}

func (f *fuse) blow() {
	if f.end != nil && f.Context.Err() == nil {
		f.blown.Store(true)
		f.end()
	}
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
