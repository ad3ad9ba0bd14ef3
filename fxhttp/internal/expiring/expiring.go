// Package expiring has the context that a handler gets. It ends with
// context.DeadlineExceeded when its owner says so, which lets a request's timeout move or
// end after the handler has begun. It has no timer, lock or goroutine of its own.
//
// A timeout that may move is never reported as a Deadline, since whoever had been told of
// it would go wrong: context.WithTimeout sets no timer under a sooner deadline, and a gRPC
// client has its server enforce it.
package expiring

import (
	"context"
	"sync/atomic"
	"time"
)

// Context is a context that can be expired and cancelled. The real one behind it is made only
// when someone asks for Done or Err, since that costs as much as the rest of a request's guard.
// Set its fields before it is used, and do not copy it.
type Context struct {
	Parent context.Context
	// Due, unless it is nil, is what Deadline reports. The owner must call Expire then.
	Due *time.Time

	watched atomic.Bool
	made    atomic.Pointer[liveContext]
}

type liveContext struct {
	context.Context
	cancel context.CancelCauseFunc
	fuse   fuse
}

// live returns the real context, and makes it if this is the first call.
func (c *Context) live() *liveContext {
	if c.made.Load() == nil {
		l := &liveContext{fuse: fuse{Context: c.Parent}}
		if l.Context, l.cancel = context.WithCancelCause(&l.fuse); !c.made.CompareAndSwap(nil, l) {
			l.cancel(nil)
		}
	}
	return c.made.Load()
}

// Expire ends the context and its children with context.DeadlineExceeded, unless it has ended.
func (c *Context) Expire() { c.live().fuse.blow() }

// Cancel ends the context and its children with context.Canceled and cause, unless it has ended.
func (c *Context) Cancel(cause error) { c.live().cancel(cause) }

// Release cancels the context if anyone has used it. If not, it will end with its parent.
func (c *Context) Release() {
	if made := c.made.Load(); made != nil {
		made.cancel(context.Cause(c.Parent))
	}
}

// Watched says whether anyone has asked for Done or Err. If so the context's end may have
// stopped the handler short, however long ago that was: a child asks only as it is made.
func (c *Context) Watched() bool { return c.watched.Load() }

// Acknowledge clears Watched if the context has ended. An answer that
// begins after that is what the handler has to say of it, and is whole.
func (c *Context) Acknowledge() {
	if made := c.made.Load(); made != nil && made.Err() != nil {
		c.watched.Store(false)
	}
}

// Deadline returns the sooner of Due and the parent's deadline.
func (c *Context) Deadline() (time.Time, bool) {
	if d, ok := c.Parent.Deadline(); c.Due == nil || ok && d.Before(*c.Due) {
		return d, ok
	}
	return *c.Due, true
}

// Done is as for any context.
func (c *Context) Done() <-chan struct{} {
	c.watched.Store(true)
	return c.live().Done()
}

// Err is as for any context.
func (c *Context) Err() error {
	c.watched.Store(true)
	return c.live().Err()
}

// Value is as for any context.
func (c *Context) Value(key any) any {
	// Package context finds a parent's cause and children through Value, after Done or Err.
	if made := c.made.Load(); made != nil {
		return made.Value(key)
	}
	return c.Parent.Value(key)
}

// String keeps fmt from reading the fields while they change.
func (c *Context) String() string { return "fxhttp request context" }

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
