package handle

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/fxgrace/fxgrace/internal/event"
)

// MaxProgress is the most bytes that a checkpoint may hold.
const MaxProgress = 64 << 10

// Keeper stores the progress of one message. Its calls come one at a time, and none after the run's Result.
type Keeper interface {
	Keep(progress []byte) error
}

// Checkpoint is fxqueue.Message.Checkpoint, which documents it.
func Checkpoint(ctx context.Context, m *Message, progress []byte) error {
	run := runOf(ctx)
	switch {
	case run == nil:
		return errors.New("the context is not a handler's: pass the one that came with the message, or one derived from it")
	case run.handler.config.Origin.Consumer == "":
		return errors.New("a Subscription's message is never delivered again, and so has no progress: use a Consumer")
	case len(progress) > MaxProgress:
		return fmt.Errorf("progress of %d bytes is over the limit of %d: keep it in your own store, and checkpoint its key", len(progress), MaxProgress)
	}
	if err := run.checkpoint(m, progress); err != nil {
		return err
	}
	if event.Fired(run.handler.config.Stopping) {
		return SnoozeError{Stopping: true}
	}
	return ctx.Err()
}

// checkpoint stores progress even if the context has ended, since the step that it records is done.
func (c *runContext) checkpoint(m *Message, progress []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.returned {
		return errors.New("the handler has already returned")
	}
	// The wait for the server belongs neither to the step before it nor to the next.
	c.restartTimeout()
	defer c.restartTimeout()
	if c.keeper != nil {
		if err := c.keeper.Keep(progress); err != nil {
			return err
		}
	}
	if m.Progress = nil; len(progress) > 0 {
		m.Progress = bytes.Clone(progress)
	}
	return nil
}

func (c *runContext) restartTimeout() {
	if limit := c.handler.config.Timeout; limit > 0 && c.limit.extend(limit) && c.worker != nil {
		c.worker.begin(time.Now())
	}
}

// endCheckpoints waits for one that is under way on another goroutine, and refuses any more.
func (c *runContext) endCheckpoints() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.returned = true
}
