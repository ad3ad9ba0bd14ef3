package exchange

import (
	"context"
	"time"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhttp/internal/conns"
	"github.com/fxgrace/fxgrace/internal/limiter"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// stream is the part of a call that may have no end of its own. A call is one from its beginning
// if its route says so, and otherwise from when it has hijacked its connection or begins an event
// stream. A stop ends it in up to three steps: [Draining] asks it to return, the end of its
// grace cancels its context, and a moment later the server hangs up on it.
//
// Nothing tells an endless feed from a long answer, so only the first step ends its response cleanly.
type stream struct {
	admission Admission   // to release
	turn      *serve.Turn // nil while it has only its slot, as after a hijack that failed
	conn      *conns.Conn // nil if the response may not be the client's
	unwatch   func() bool
}

// takeStreamSlot is for a handler that is about to hijack or to send events. If there is no
// room for a stream it answers 503, which it could not do later, and returns the error for the handler.
func (c *call) takeStreamSlot() (err error) {
	x, full := c.x, false
	x.locked(func() {
		if err = c.writableLocked(); err == nil && c.returned.Load() { // a goroutine has outlived the handler
			err = errReturned
		}
		if err != nil || c.stream != nil {
			return
		}
		if a := c.admission.BecomeStream(); a != nil {
			c.stream = &stream{admission: a}
		} else {
			full = true
			x.response.interruptLocked(Overloaded)
		}
	})
	if err == nil {
		c.report(limiter.Answered)
	}
	if full {
		c.ctx.Cancel(errInterrupted)
		x.logLimit(c.ctx.Parent, c.subject, "refused a stream over the concurrency limit", "HTTP_MAX_STREAMS")
		return errInterrupted
	}
	return err
}

// beginStreamLocked ends the default timeout of a call that has a stream's slot, and gives it a turn to leave.
func (c *call) beginStreamLocked() {
	x, s := c.x, c.stream
	if s.hasBegun() || c.returned.Load() {
		return
	}
	s.turn = x.turnLocked()
	s.turn.Join()
	s.unwatch = context.AfterFunc(s.turn.Over, c.cancelStream)
	if !x.nested {
		s.conn = conns.From(x.request.Context())
		s.conn.NoteStream()
	}
	if !c.policy.HardTimeout {
		c.clock.due = 0
		x.response.untimed.Store(x.guard.config.WriteStallTimeout > 0)
	}
	if x.upload.incomplete() {
		x.upload.unwatch()
		_ = x.control().SetReadDeadline(time.Time{})
	}
}

// beginEventsLocked is beginStreamLocked for server-sent events.
//
// A client whose stream a stop has ended must come back by a new connection, wherever routing
// then points. By that time the headers are long gone, and to close unannounced could lose a request.
// But with that header net/http reads no more of the body, and so would miss the client's hang-up.
func (c *call) beginEventsLocked() {
	if c.beginStreamLocked(); c.x.isHTTP1() && !c.x.upload.incomplete() {
		c.x.response.closing = true
	}
}

// cancelStream ends the stream's grace.
func (c *call) cancelStream() {
	c.ctx.Cancel(fxdrain.ErrDeadline)
	time.AfterFunc(c.x.guard.config.Timers.Finish, func() {
		c.x.locked(func() {
			if c.err == nil || c.x.response.hijacked != nil {
				c.x.response.interruptLocked(ShuttingDown)
			}
		})
		c.x.settleIfInterrupted()
	})
	c.x.logLimit(c.ctx.Parent, c.subject, "cancelled a stream that outlasted its grace: it can watch fxhttp.Draining to say goodbye", "HTTP_STREAM_GRACE")
}

func (s *stream) hasBegun() bool { return s != nil && s.turn != nil }

// isOver says whether the grace has ended. s may be nil.
func (s *stream) isOver() bool { return s.hasBegun() && s.turn.Over.Err() != nil }

// end undoes beginStreamLocked. s may be nil.
func (s *stream) end() {
	if s.hasBegun() {
		s.unwatch()
		s.turn.Part()
		s.conn.NoteStreamEnd()
	}
}

// turnLocked returns the request's turn to leave. A handler may ask before it becomes a stream.
func (x *exchange) turnLocked() *serve.Turn {
	if x.turn == nil {
		x.turn = x.guard.config.Streams.Turn()
	}
	return x.turn
}

// Draining returns the channel that tells the request that has ctx to leave, or nil if ctx is no request's.
func Draining(ctx context.Context) <-chan struct{} {
	x := from(ctx)
	if x == nil {
		return nil
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.turnLocked().Leave
}
