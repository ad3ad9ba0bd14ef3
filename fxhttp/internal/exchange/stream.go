package exchange

import (
	"context"
	"time"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhttp/internal/conns"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// stream is the part of a call that has no end of its own. A call is one from its beginning
// if its route says so, and otherwise from when it hijacks its connection or begins an event
// stream. A stop ends it in up to three steps: [Draining] asks it to return, the end of its
// grace cancels its context, and a moment later the server hangs up on it.
type stream struct {
	admission Admission // to release
	turn      *serve.Turn
	conn      *conns.Conn // nil if the response may not be the client's
	unwatch   func() bool
	events    bool // it sends server-sent events
}

// beginStreamLocked makes the call a stream that holds a.
func (c *call) beginStreamLocked(a Admission) {
	x := c.x
	c.stream = &stream{admission: a, turn: x.turnLocked()}
	c.stream.turn.Join()
	c.stream.unwatch = context.AfterFunc(c.stream.turn.Over, c.cancelStream)
	if !x.nested {
		c.stream.conn = conns.From(x.request.Context())
		c.stream.conn.NoteStream()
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

// becomeStream is beginStreamLocked for a handler that is about to hijack or to send events.
// If there is no room for a stream it answers 503, and returns the error for the handler.
func (c *call) becomeStream(events bool) (err error) {
	x, full := c.x, false
	x.locked(func() {
		if err = c.writableLocked(); err != nil {
			return
		}
		if c.returned.Load() { // a goroutine has outlived the handler
			err = errReturned
			return
		}
		if c.stream == nil {
			a := c.admission.BecomeStream()
			if full = a == nil; full {
				x.response.interruptLocked(Overloaded)
				return
			}
			c.beginStreamLocked(a)
		}
		// A client whose stream a stop has ended must come back by a new connection, wherever routing
		// then points. By that time the headers are long gone, and to close unannounced could lose a request.
		// But with that header net/http reads no more of the body, and so would miss the client's hang-up.
		if c.stream.events = events; events && x.isHTTP1() && !x.upload.incomplete() {
			x.response.closing = true
		}
	})
	if err == nil {
		c.report(Answered)
	}
	if full {
		c.ctx.Cancel(errInterrupted)
		x.logLimit(c.ctx.Parent, c.subject, "refused a stream over the concurrency limit", "HTTP_MAX_STREAMS")
		return errInterrupted
	}
	return err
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

// isOver says whether the grace has ended. s may be nil.
func (s *stream) isOver() bool { return s != nil && s.turn.Over.Err() != nil }

func (s *stream) end() {
	s.unwatch()
	s.turn.Part()
	s.conn.NoteStreamEnd()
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
