package fxhttp

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/limiter"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// exchange is one request on one route. It runs the handler, and decides when a
// timeout, a panic or a stop takes the response away from it. Each part keeps
// its own state, and they share one allocation, whose size is most of what a
// request costs.
//
// With middleware a request has two exchanges: the front's, around the
// middleware, and the route's inside it.
type exchange struct {
	in       incoming
	request  http.Request // the handler's copy
	ctx      requestContext
	response response

	ticket         limiter.Ticket
	ticketReturned atomic.Bool
	streamed       atomic.Bool // only on the front: the request has reached a Route.Stream

	timer *requestTimer // nil if the route has no timeout
	// answered is nil unless the handler has a goroutine of its own. It receives
	// once the response is settled: true from the handler, false from the timer.
	answered chan bool
	unwatch  func() // undoes watchStream; nil for any other route

	crash atomic.Pointer[crashReport] // only on the front
}

func (rt *route) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	x := newExchange(rt, w, r)
	returned := false
	if ticket, refusal := rt.admit(r.ContentLength); refusal != nil {
		x.refuse(refusal)
	} else {
		x.ticket = ticket
		returned = x.serve()
	}
	x.sharePattern(returned)
	if x.response.aborted {
		if x.in.front != nil { // middleware may swallow the panic
			x.in.front.response.interrupt(nil)
		}
		panic(http.ErrAbortHandler)
	}
	if x.in.front == nil {
		x.in.awaitRefusedUpload()
	}
}

func newExchange(rt *route, w http.ResponseWriter, r *http.Request) *exchange {
	x := new(exchange)
	x.in.route, x.in.w, x.in.request, x.in.path = rt, w, r, r.URL.Path
	if !rt.isFront() {
		x.in.front = rt.dispatcher.frontOf(r)
	}
	x.ctx.parent, x.ctx.exchange = r.Context(), x
	x.response.in, x.response.ctx = &x.in, &x.ctx
	x.request = *r.WithContext(&x.ctx)
	if r.Body != nil && r.Body != http.NoBody {
		x.in.body = newBody(r, &x.request, rt.maxBody, x.response.refuseBody)
		x.request.Body = x.in.body
	}
	return x
}

func (x *exchange) refuse(e *Error) {
	x.response.interrupt(e)
	if d := x.in.route.dispatcher; e == errOverloaded {
		d.refusals.note(d.log, x.in.route.pattern)
	}
}

// serve returns when the response is settled, and says whether the handler has returned too.
func (x *exchange) serve() (returned bool) {
	rt := x.in.route
	if rt.stream {
		x.watchStream()
	}
	if rt.readTimeout != 0 && x.in.body != nil {
		_ = x.in.control().SetReadDeadline(deadlineIn(rt.readTimeout))
	}
	if rt.timeout > 0 {
		if !x.timerCanAnswer() {
			x.answered = make(chan bool, 2)
		}
		x.ctx.deadline = time.Now().Add(rt.timeout)
		x.timer = rt.dispatcher.timers.start(rt.timeout, x)
	}
	if x.answered == nil {
		x.run()
		return true
	}
	go x.run() // it holds the request's slots, so the drain waits for it
	return <-x.answered
}

// sharePattern shows middleware the pattern that a mounted router matched. Under
// net/http the two would share one request.
func (x *exchange) sharePattern(returned bool) {
	pattern := x.in.request.Pattern
	if returned {
		pattern = x.request.Pattern
	} else if mux, ok := x.in.route.handler.(*http.ServeMux); ok && x.in.front != nil {
		// The handler never ran, or may still be changing its request.
		_, pattern = mux.Handler(&http.Request{Method: x.in.request.Method, Host: x.in.request.Host, URL: &url.URL{Path: x.in.path}})
	}
	if x.in.request.Pattern != pattern {
		x.in.request.Pattern = pattern
	}
}

// timerCanAnswer says whether the timer can send a whole 504 while the handler
// keeps this goroutine. It cannot on HTTP/2, nor through middleware that wraps the
// writer or encodes the body: those end a response only when we return.
func (x *exchange) timerCanAnswer() bool {
	switch {
	case !x.in.isHTTP1():
		return false
	case !x.in.route.dispatcher.hasMiddleware:
		return true
	default:
		w, ours := x.in.w.(http1Writer)
		return ours && w.x == x.in.front && !w.x.response.hasHeader("Content-Encoding")
	}
}

// watchStream cancels the handler's context when the streams' grace ends, and
// hangs up on a handler that ignores that too.
func (x *exchange) watchStream() {
	if x.in.front == nil || !x.in.front.streamed.Swap(true) { // middleware may call a route twice
		connOf(x.ctx.parent).noteStream()
	}
	var cancel context.CancelCauseFunc
	x.ctx.parent, cancel = context.WithCancelCause(x.ctx.parent)
	stop := context.AfterFunc(x.in.route.dispatcher.streamsOver, func() {
		cancel(fxdrain.ErrDeadline)
		time.AfterFunc(finishGrace, func() { x.response.interrupt(errShuttingDown) })
	})
	x.unwatch = func() { stop(); cancel(nil) }
}

func (x *exchange) stopWatch() {
	if x.unwatch != nil {
		x.unwatch()
	}
}

// handlerFrame is on the stack of every handler and middleware.
const handlerFrame = "fxhttp.(*exchange).run"

func (x *exchange) run() {
	usercode.Call(func() error {
		var w http.ResponseWriter = http2Writer{writer{x}}
		if x.in.isHTTP1() {
			w = http1Writer{writer{x}}
		}
		x.in.route.handler.ServeHTTP(w, &x.request)
		return nil
	}, x.finish)
}

// finish settles the response of a handler that has returned or crashed.
func (x *exchange) finish(crash error) {
	defer x.cleanUp()
	d := x.in.route.dispatcher
	d.timers.stop(x.timer)
	expired := x.ctx.timeLeft() <= 0
	if x.in.route.adaptive != nil {
		x.returnTicket(outcomeOf(x.ctx.parent, expired))
	}
	if crash != nil {
		x.crashed(crash)
	}
	if expired {
		x.timeOut(true)
	}
	if d.isDraining() && errors.Is(context.Cause(x.ctx.parent), fxdrain.ErrDeadline) && x.gaveUp() {
		x.response.interrupt(errShuttingDown)
	}
	if x.in.route.readTimeout < 0 && x.in.isHTTP1() && x.in.upload().incomplete() && x.response.currentHijack() == nil {
		// net/http reads on after us, and must not wait for ever.
		_ = writer{x}.SetReadDeadline(deadlineIn(d.opts.ReadTimeout))
	}
	x.response.complete()
}

// returnTicket ends the request for the adaptive limit, once. A request that turns
// into a stream ends there, since the stream's life is no latency.
func (x *exchange) returnTicket(outcome limiter.Outcome) {
	if adaptive := x.in.route.adaptive; adaptive != nil && !x.ticketReturned.Swap(true) {
		adaptive.Done(x.ticket, outcome)
	}
}

func (x *exchange) crashed(crash error) {
	if errors.Is(crash, http.ErrAbortHandler) {
		x.response.interrupt(nil)
		return
	}
	ctx := x.ctx.parent
	if report := x.crash.Load(); report != nil {
		if report.answered {
			return
		}
		ctx = report.ctx
	}
	answer := crashAnswer(crash)
	if answer == errGoexit && x.in.front != nil && x.answered == nil {
		x.in.front.crash.Store(&crashReport{answered: true})
	}
	x.in.route.panicked.Add(1)
	x.response.interrupt(answer)
	logFailure(ctx, &x.in, "handler panicked", crash)
}

// timeOut ends a response whose deadline has passed. Both the timer and the
// returning handler call it, and the first one acts.
func (x *exchange) timeOut(returned bool) {
	// The handler must see DeadlineExceeded, not the hang-up of a client that has its 504.
	<-x.ctx.live().Done()
	// A handler that has looked at its context since it began to write may have stopped short.
	state, grace := x.response.expire(returned && x.ctx.checked.Load())
	if !returned {
		switch {
		case state == stillWriting:
			time.AfterFunc(grace, func() { x.timeOut(false) })
		case state != wasHijacked && x.answered != nil:
			x.answered <- false
		}
	}
	if state == endedNow {
		logRequest(x.ctx.parent, &x.in, zap.WarnLevel, "request timed out", zap.Duration("timeout", x.in.route.timeout))
	}
}

// gaveUp says whether a cancelled handler left what would pass for a success:
// no answer at all, or one that it may have stopped short.
func (x *exchange) gaveUp() bool {
	if x.response.untouched() {
		return true
	}
	return x.response.hasBegun() && !x.in.route.stream && !x.in.route.isFront() && x.ctx.checked.Load()
}

func (x *exchange) cleanUp() {
	x.ctx.stop()
	// net/http removes the uploads of its own request, and knows nothing of our copy.
	if form := x.request.MultipartForm; form != nil && form != x.in.request.MultipartForm {
		_ = form.RemoveAll()
	}
	if h := x.response.currentHijack(); h != nil && !h.isClosed() && !h.handedOn.Load() {
		go x.outlive(h) // it still counts as a request, so the drain waits for it
	} else {
		x.stopWatch()
		x.in.route.release()
	}
	if x.answered != nil {
		x.answered <- true
	}
}
