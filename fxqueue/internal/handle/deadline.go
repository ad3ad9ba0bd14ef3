package handle

import (
	"context"
	"sync"
	"time"
)

// lazyDeadline is context.WithDeadline, put off until the handler looks at it.
// That call costs more than anything else that we do for a message.
type lazyDeadline struct {
	parent   context.Context
	deadline time.Time

	mu     sync.Mutex
	made   context.Context
	cancel context.CancelFunc
	ended  bool
}

// live returns the real context, which it makes on the first call.
func (c *lazyDeadline) live() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.made != nil:
	case c.ended: // the handler has returned, and kept its context
		c.made, c.cancel = context.WithCancel(context.WithoutCancel(c.parent))
		c.cancel()
	default:
		c.made, c.cancel = context.WithDeadline(c.parent, c.deadline)
	}
	return c.made
}

// end cancels the context. Its values stay.
func (c *lazyDeadline) end() {
	c.mu.Lock()
	c.ended = true
	cancel := c.cancel
	c.mu.Unlock()
	if cancel != nil {
		cancel()
	}
}

func (c *lazyDeadline) Deadline() (time.Time, bool) {
	if sooner, ok := c.parent.Deadline(); ok && sooner.Before(c.deadline) {
		return sooner, true
	}
	return c.deadline, true
}

func (c *lazyDeadline) Done() <-chan struct{} { return c.live().Done() }
func (c *lazyDeadline) Err() error            { return c.live().Err() }
func (c *lazyDeadline) Value(key any) any     { return c.live().Value(key) }
