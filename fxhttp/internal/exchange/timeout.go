package exchange

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/limiter"
)

// clock is a call's timeout. exchange.mu guards it once the handler runs.
//
// A route's own timeout is a deadline. The server's default one is only for a handler that
// hangs: each write of the response moves it on, and it ends if the request becomes a stream.
type clock struct {
	due     time.Duration // since epoch; zero is never
	moved   time.Duration // when the response began, and under the default when a write last began or ended
	writing bool          // a write is under way, under the default
	expired bool          // nothing moves it any more
}

// epoch lets a clock keep its times in one word, and read only the monotonic clock.
var epoch = time.Now()

func now() time.Duration { return time.Since(epoch) }

func (c *call) startClock() {
	p := c.policy
	if c.clock.due = now() + p.Timeout; p.HardTimeout {
		c.ctx.Due = new(time.Now().Add(p.Timeout))
	}
	c.timer = c.x.guard.timers.start(p.Timeout, c)
}

// timeLeftLocked returns how long the call may go on if nothing more happens.
func (c *call) timeLeftLocked() time.Duration {
	due, stall := c.clock.due, c.x.guard.config.WriteStallTimeout
	switch {
	case c.clock.expired:
		return 0
	case due == 0:
		return math.MaxInt64
	case c.policy.HardTimeout || !c.begun:
	case !c.clock.writing:
		due = c.clock.moved + c.policy.Timeout
	case stall > 0:
		due = c.clock.moved + stall
	default: // a client may stall for ever
		return c.policy.Timeout
	}
	return due - now()
}

// hasExpiredLocked says whether the call's time has run out. A handler that
// goes by its context's Deadline may be ahead of our timer.
func (c *call) hasExpiredLocked() bool {
	return c.clock.expired || c.policy.HardTimeout && now() >= c.clock.due
}

// onTimer times the call out, or waits again if its time has been moved on.
func (c *call) onTimer() {
	c.x.mu.Lock()
	left := c.timeLeftLocked()
	switch {
	case c.returned.Load(), left == math.MaxInt64:
	case left > 0:
		c.again = time.AfterFunc(min(left, c.policy.Timeout), c.onTimer)
	default:
		c.clock.expired = true
	}
	expired := c.clock.expired
	c.x.mu.Unlock()
	if expired {
		c.timeOut(false)
	} else if !c.returned.Load() {
		c.report(limiter.Answered) // how long a download lasts is no latency
	}
}

// timeOut ends a call whose time has run out, with a 504 or a cut. Both the timer and the
// returning handler call it, and the first one acts. A hijacked connection is the handler's to close.
//
// A response that began less than Timers.Finish before its deadline is probably about to end,
// so it gets the rest of that time, unless its handler has returned and may have stopped short.
func (c *call) timeOut(returned bool) {
	c.ctx.Expire() // first, or the handler could see the hang-up of a client that has its 504
	var grace time.Duration
	x, ended, message, setting := c.x, false, "request timed out", "HTTP_REQUEST_TIMEOUT"
	if c.policy.HardTimeout {
		setting = "Route.Timeout"
	}
	x.locked(func() {
		if x.response.hijacked != nil {
			ended, message = true, "cancelled the handler of a hijacked connection at its timeout"
		}
		if c.err != nil || x.response.writableLocked() != nil {
			return
		}
		if c.begun && (!returned || !c.ctx.Watched()) {
			grace = x.guard.config.Timers.Finish - (now() - c.clock.moved)
		}
		if ended = grace <= 0; !ended {
			return
		}
		if c.clock.writing {
			message, setting = stalledMessage, stalledSetting
		} else if c.begun {
			message = "cut a response at its timeout"
		}
		c.policy.Endpoint.TimedOut.Add(1)
		x.response.interruptLocked(Timeout)
	})
	switch {
	case returned:
	case grace > 0:
		time.AfterFunc(grace, func() { c.timeOut(false) })
	default:
		x.settleIfInterrupted()
	}
	if ended {
		x.logLimit(c.ctx.Parent, c.subject, message, setting, zap.Duration("timeout", c.policy.Timeout))
	}
}

const stalledMessage, stalledSetting = "cut a response that its client had stopped reading", "HTTP_WRITE_STALL_TIMEOUT"

// callTimer times out the call that holds it.
type callTimer struct {
	timer *time.Timer
	call  atomic.Pointer[call]
}

// timerPool reuses the timers that have not fired. Moving a timer costs far less
// than adding one to the runtime's heap.
type timerPool struct{ pool sync.Pool }

// start calls c.onTimer after d. The timer may do so before start returns.
func (p *timerPool) start(d time.Duration, c *call) *callTimer {
	if t, ok := p.pool.Get().(*callTimer); ok {
		t.call.Store(c)
		t.timer.Reset(d)
		return t
	}
	t := new(callTimer)
	t.call.Store(c)
	t.timer = time.AfterFunc(d, func() { t.call.Load().onTimer() })
	return t
}

// stop takes back t, which may be nil.
func (p *timerPool) stop(t *callTimer) {
	if t != nil && t.timer.Stop() {
		t.call.Store(nil)
		p.pool.Put(t)
	}
}
