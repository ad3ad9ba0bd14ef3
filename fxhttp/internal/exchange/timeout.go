package exchange

import (
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

// timeOut ends a call whose deadline has passed, with a 504 or a cut. Both the timer and the
// returning handler call it, and the first one acts. It leaves a hijacked connection alone.
//
// A response that began less than Timers.Finish ago is probably about to end, so it gets the
// rest of that time, unless its handler has returned and may have stopped short.
func (c *call) timeOut(returned bool) {
	// The handler must see DeadlineExceeded, not the hang-up of a client that has its 504.
	<-c.ctx.live().Done()
	var grace time.Duration
	x, ended := c.x, false
	x.locked(func() {
		if c.err != nil || x.response.writableLocked() != nil {
			return
		}
		if c.begun && (!returned || !c.ctx.checked.Load()) {
			sinceBegun := c.timeLeft - c.ctx.timeLeft()
			grace = x.guard.config.Timers.Finish - sinceBegun
		}
		if ended = grace <= 0; ended {
			c.policy.Endpoint.TimedOut.Add(1)
			x.response.interruptLocked(Timeout)
		}
	})
	switch {
	case returned:
	case grace > 0:
		time.AfterFunc(grace, func() { c.timeOut(false) })
	default:
		x.settleIfInterrupted()
	}
	if ended {
		x.log(c.ctx.parent, c.subject, zap.WarnLevel, "request timed out", zap.Duration("timeout", c.policy.Timeout))
	}
}

// callTimer times out the call that holds it.
type callTimer struct {
	timer *time.Timer
	call  atomic.Pointer[call]
}

// timerPool reuses the timers that have not fired. Moving a timer costs far less
// than adding one to the runtime's heap.
type timerPool struct{ pool sync.Pool }

// start calls c.timeOut after d. The timer may do so before start returns.
func (p *timerPool) start(d time.Duration, c *call) *callTimer {
	if t, ok := p.pool.Get().(*callTimer); ok {
		t.call.Store(c)
		t.timer.Reset(d)
		return t
	}
	t := new(callTimer)
	t.call.Store(c)
	t.timer = time.AfterFunc(d, func() { t.call.Load().timeOut(false) })
	return t
}

// stop takes back t, which may be nil.
func (p *timerPool) stop(t *callTimer) {
	if t != nil && t.timer.Stop() {
		t.call.Store(nil)
		p.pool.Put(t)
	}
}
