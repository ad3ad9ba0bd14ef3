package exchange

import (
	"cmp"
	"errors"
	"mime/multipart"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxhttp/internal/headers"
	"github.com/fxgrace/fxgrace/internal/limiter"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// call is the inner layer of an exchange: one run of a route's handler, within the route's
// limits. It passes the handler's writes on to the middleware only while they can still
// reach the client, so that middleware and client see the same status.
//
// Only the handler's own calls, and its return, use the middleware's writer. A timer that
// ends the call goes to the response, and leaves deliver to tell the middleware.
type call struct {
	writer  // its next is middleware's writer, or the response's
	subject // its policy is nil until the request reaches a route

	admission Admission
	request   http.Request    // the handler's copy
	inherited *multipart.Form // what middleware had parsed, and will remove
	ctx       callContext
	body      *body      // nil if the request has none
	timer     *callTimer // nil if the route has no timeout

	reported atomic.Bool // the admission has had its Report
	returned atomic.Bool // the handler has run, and no longer changes request
	cut      bool        // middleware must be unwound, since its response is broken

	// exchange.mu guards these.
	begun  bool         // middleware has the status, so it can no longer be replaced
	status int16        // what the handler gave WriteHeader, or zero
	held   headers.Held // the headers as they were then
	clock  clock
	again  *time.Timer // takes the place of timer once that has fired
	stream *stream     // nil unless the request has a stream's slot
	answer *Answer     // ours, for deliver to send through the middleware
	err    error       // why the handler can no longer write, if the response's err does not say
}

// bind makes this the call of p's handler. It needs mu if the exchange is running.
func (c *call) bind(w http.ResponseWriter, r *http.Request, p *Policy, a Admission) {
	c.writer = writer{x: c.x, layer: c, next: w}
	c.subject, c.admission = subject{p, r.URL.Path}, a
	c.ctx.Parent, c.ctx.x = r.Context(), c.x
	c.request, c.inherited = *r.WithContext(&c.ctx), r.MultipartForm
	if c.body = newBody(r, &c.request, p.MaxBodyBytes, c); c.body != nil {
		c.request.Body = c.body
	}
}

// serve runs the handler, or sends the refusal if there is one.
func (c *call) serve(refusal *Answer) {
	if refusal != nil {
		if refusal == TooLarge {
			c.logTooLarge()
		}
		c.fail(refusal)
		c.deliver()
	} else {
		c.applyLimits()
		usercode.Call(func() error { c.policy.Handler.ServeHTTP(c.forHandler(), &c.request); return nil }, c.finish)
	}
	if c.cut {
		panic(http.ErrAbortHandler)
	}
}

func (c *call) applyLimits() {
	x, p, config := c.x, c.policy, &c.x.guard.config
	if c.body != nil && p.ReadTimeout > 0 {
		_ = c.SetReadDeadline(time.Now().Add(p.ReadTimeout + config.Timers.Finish)) // the 504 comes first
	}
	if p.Timeout > 0 {
		c.startClock()
	} else if config.WriteStallTimeout > 0 {
		x.response.untimed.Store(true)
	}
	if p.Stream {
		x.locked(func() {
			c.stream = &stream{admission: c.admission}
			c.beginStreamLocked()
		})
	}
}

// finish decides what the client of a handler that has returned or crashed is to get.
func (c *call) finish(crash error) {
	x := c.x
	c.returned.Store(true)
	x.guard.timers.stop(c.timer)
	x.mu.Lock()
	expired, stream := c.hasExpiredLocked(), c.stream
	if c.again != nil {
		c.again.Stop()
	}
	x.mu.Unlock()
	defer c.cleanUp(stream)
	switch {
	case expired:
		c.report(limiter.Failed)
	case c.ctx.Parent.Err() != nil:
		c.report(limiter.ClientLeft)
	case c.gaveServerError():
		c.report(limiter.Failed)
	default:
		c.report(limiter.Answered)
	}
	stopped := x.cancelledByStop(c.ctx.Parent) || stream.isOver()
	if crash != nil {
		c.crashed(crash)
	}
	if expired {
		c.timeOut(true)
	}
	if stopped && c.gaveUp() {
		c.fail(ShuttingDown)
	}
	if limit := x.guard.config.ReadTimeout; stream.hasBegun() && limit > 0 && x.isHTTP1() && x.upload.incomplete() && !x.response.unfollowed.Load() {
		// net/http reads the rest of the body after us, and must not wait for it for ever.
		_ = c.SetReadDeadline(time.Now().Add(limit))
	}
	c.deliver()
}

// gaveServerError says whether the status is a 5xx, as it is when a deadline of the handler's own has passed.
func (c *call) gaveServerError() bool {
	c.x.mu.Lock()
	defer c.x.mu.Unlock()
	return c.status >= http.StatusInternalServerError
}

func (c *call) report(outcome limiter.Outcome) {
	if !c.reported.Swap(true) {
		c.admission.Report(outcome)
	}
}

func (c *call) crashed(crash error) {
	if errors.Is(crash, http.ErrAbortHandler) {
		c.fail(nil)
		return
	}
	answer := crashAnswer(crash)
	c.x.exited.Store(answer == goexit)
	c.policy.Endpoint.Panicked.Add(1)
	c.fail(answer)
	c.x.logFailure(c.ctx.Parent, c.subject, "handler panicked", crash)
}

// gaveUp says whether a cancelled handler left what would pass for a success: no answer at
// all, or one that it may have stopped short.
func (c *call) gaveUp() bool {
	c.x.mu.Lock()
	defer c.x.mu.Unlock()
	return c.x.response.hijacked == nil && (c.begun && c.ctx.Watched() || !c.begun && c.status == 0)
}

// fail replaces the answer of a handler that is not running. It leaves answer for deliver
// if that can still send it through the middleware, and otherwise interrupts the response.
// After a Goexit the middleware will not go on, so it could not be relied on to send it.
func (c *call) fail(answer *Answer) {
	r := &c.x.response
	c.x.locked(func() {
		switch {
		case c.err != nil:
		case answer == nil || answer == goexit || c.begun || r.begun || r.writableLocked() != nil:
			r.interruptLocked(answer)
		default:
			c.err, c.answer = errInterrupted, answer
			r.prepareAnswerLocked(r.stopReadsLocked())
			r.restoreHeaderLocked()
		}
	})
}

// deliver ends the call by telling the middleware what it has not yet been told.
func (c *call) deliver() {
	r := &c.x.response
	c.x.mu.Lock()
	begun, status, answer := c.begun, c.status, c.answer
	answered, aborted, hijacked := r.answered, r.aborted, r.hijacked != nil
	c.err = cmp.Or(c.err, errReturned)
	c.x.mu.Unlock()

	switch {
	case hijacked:
	case aborted, answered != 0 && begun: // in the second case middleware had buffered all that was written
		c.cut = true
	case answered != 0:
		c.next.WriteHeader(int(answered)) // the response drops it, but an access log or a span records it
	case answer != nil:
		answer.write(c.ctx.Parent, c.next, c.x.guard.config.ErrorBody)
	case status != 0 && !begun:
		c.held.WriteHeader(c.next, int(status))
	}
}

func (c *call) cleanUp(s *stream) {
	c.ctx.Release()
	removeUploads(&c.request, c.inherited)
	if s != nil {
		c.x.releaseAfterHijack(s.admission, s)
	} else {
		c.x.releaseAfterHijack(c.admission, nil)
	}
}

// refuseBody answers 413 if it still can. The handler would most likely call it a 400 or a 500.
func (c *call) refuseBody() {
	c.logTooLarge()
	c.x.locked(func() {
		if c.err == nil && !c.begun && !c.x.response.begun && c.x.response.hijacked == nil {
			c.x.response.interruptLocked(TooLarge)
		}
	})
}

func (c *call) logTooLarge() {
	c.x.logLimit(c.ctx.Parent, c.subject, "refused a request whose body is too large", c.policy.BodySetting, zap.Int64("limit", c.policy.MaxBodyBytes))
}

// sharePattern shows middleware, in its request r, the pattern that a mounted router
// matched. Under net/http the two would have one request.
func (c *call) sharePattern(r *http.Request) {
	pattern := r.Pattern
	if c.returned.Load() {
		pattern = c.request.Pattern
	} else if mux, ok := c.policy.Handler.(*http.ServeMux); ok && c.x.guard.config.HasMiddleware {
		// The handler never ran, or may still be changing its request.
		_, pattern = mux.Handler(&http.Request{Method: r.Method, Host: r.Host, URL: &url.URL{Path: c.path}})
	}
	if r.Pattern != pattern {
		r.Pattern = pattern
	}
}
