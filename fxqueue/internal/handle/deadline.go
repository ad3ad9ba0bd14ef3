package handle

import (
	"context"
	"sync"
	"time"
)

// timeout is the context of a run that has a time limit. It is context.WithDeadline,
// with two differences. A checkpoint can move the deadline. And nothing is made until
// the handler looks, since that costs more than anything else that we do for a message.
type timeout struct {
	parent context.Context

	mu       sync.Mutex
	deadline time.Time
	ended    bool
	live     *liveTimeout // nil until the handler looks
}

// liveTimeout is an ordinary cancellable context, whose parent is an alarm.
type liveTimeout struct {
	context.Context
	cancel  context.CancelFunc
	timer   *time.Timer // nil if it had ended before it was made
	unwatch func() bool // stops following the timeout's parent
}

// context returns the real context, which it makes on the first call.
func (c *timeout) context() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.live != nil {
		return c.live.Context
	}
	c.live = new(liveTimeout)
	l := c.live
	switch {
	case c.ended: // the handler has returned, and kept its context
		l.Context, l.cancel = context.WithCancel(context.WithoutCancel(c.parent))
		l.cancel()
	case c.parent.Err() != nil, !time.Now().Before(c.deadline):
		l.Context, l.cancel = context.WithDeadline(c.parent, c.deadline)
	default:
		a := &alarm{Context: c.parent, done: make(chan struct{})}
		l.Context, l.cancel = context.WithCancel(a)
		l.timer = time.AfterFunc(time.Until(c.deadline), a.ring)
		l.unwatch = context.AfterFunc(c.parent, a.ring)
	}
	return l.Context
}

// extend moves the deadline, and says false if it has already passed.
func (c *timeout) extend(by time.Duration) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	if !now.Before(c.deadline) {
		return false
	}
	if l := c.live; l != nil {
		if l.timer == nil || !l.timer.Stop() {
			return false
		}
		l.timer.Reset(by)
	}
	c.deadline = now.Add(by)
	return true
}

// end cancels the context. Its values stay.
func (c *timeout) end() {
	c.mu.Lock()
	c.ended = true
	l := c.live
	c.mu.Unlock()
	if l == nil {
		return
	}
	if l.cancel(); l.timer != nil {
		l.timer.Stop()
		l.unwatch()
	}
}

func (c *timeout) Deadline() (time.Time, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if sooner, ok := c.parent.Deadline(); ok && sooner.Before(c.deadline) {
		return sooner, true
	}
	return c.deadline, true
}

func (c *timeout) Done() <-chan struct{} { return c.context().Done() }
func (c *timeout) Err() error            { return c.context().Err() }
func (c *timeout) Value(key any) any     { return c.context().Value(key) }

// alarm is a context that ends when it is rung: with its parent's error if that has
// ended, and otherwise with context.DeadlineExceeded. A cancel function could not
// give that error to the contexts that a handler derives. It has exactly one child.
type alarm struct {
	context.Context
	done      chan struct{}
	once      sync.Once
	err       error  // set before done is closed
	tellChild func() // set before it can be rung
}

func (a *alarm) ring() {
	a.once.Do(func() {
		if a.err = a.Context.Err(); a.err == nil {
			a.err = context.DeadlineExceeded
		}
		close(a.done)
		a.tellChild()
	})
}

func (a *alarm) Done() <-chan struct{} { return a.done }

func (a *alarm) Err() error {
	select {
	case <-a.done:
		return a.err
	default:
		return nil
	}
}

// AfterFunc is how context.WithCancel follows a parent of another type without a goroutine.
func (a *alarm) AfterFunc(f func()) (stop func() bool) {
	a.tellChild = f
	return func() bool { return false }
}
