package exchange

import (
	"context"
	"errors"
	"mime/multipart"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhttp/internal/conns"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// exchange is one request, from net/http's call until its response is settled and its
// handler has returned. Its parts share one allocation, whose size is most of what a
// request costs.
type exchange struct {
	guard   *Guard
	request *http.Request // as we received it
	upload  *body         // what the client sends; nil if the request has no body

	front *front // nil if no middleware is inside this exchange

	// nested says that the real writer is middleware's, and so may not lead to the client.
	// outer is the exchange around that middleware, unless it has dropped our context.
	nested bool
	outer  *exchange

	// settled is nil unless run has a goroutine of its own. It is sent once net/http may return.
	settled serve.Signal
	exited  atomic.Bool // the handler called runtime.Goexit, which the call has answered

	mu       sync.Mutex
	turn     *serve.Turn // nil until it is asked for
	response response
	call     call
}

func (g *Guard) newExchange(w http.ResponseWriter, r *http.Request) *exchange {
	x := &exchange{guard: g, request: r}
	x.response.writer = writer{x: x, layer: &x.response, next: w}
	x.call.x, x.call.ctx.Parent = x, r.Context()
	return x
}

// serve returns when the response is settled. If detach is set, that may be before the handler returns.
// A refusal is sent in place of running the call.
func (x *exchange) serve(detach bool, refusal *Answer) {
	if !x.isHTTP1() && x.outer == nil { // on HTTP/1 net/http may go on to read the body
		defer x.upload.unwatch()
	}
	if detach {
		x.settled = serve.NewSignal()
		go x.run(refusal)
		<-x.settled
	} else {
		x.run(refusal)
	}
	if x.response.aborted {
		if x.outer != nil { // middleware may swallow the panic
			x.outer.interrupt(nil)
		}
		panic(http.ErrAbortHandler)
	}
	if x.outer == nil {
		x.awaitRefusedUpload()
	}
}

// HandlerFrame is on the stack of every handler and middleware.
const HandlerFrame = "exchange.(*exchange).run"

func (x *exchange) run(refusal *Answer) {
	usercode.Call(func() error {
		if x.front != nil {
			x.front.policy.Handler.ServeHTTP(x.response.forHandler(), &x.front.request)
		} else {
			x.call.serve(refusal)
		}
		return nil
	}, x.finish)
}

// finish settles the response once the middleware, or else the call, has returned or crashed.
func (x *exchange) finish(crash error) {
	defer x.settled.Send()
	if x.front != nil {
		defer x.front.release()
	}
	switch {
	case crash == nil:
		if x.front != nil && x.cancelledByStop(x.request.Context()) && x.untouched() {
			x.interrupt(ShuttingDown) // or the client would take the silence for a 200
		}
	case errors.Is(crash, http.ErrAbortHandler):
		x.interrupt(nil)
	case !x.exited.Load() || crashAnswer(crash) != goexit:
		x.outermost().policy.Endpoint.Panicked.Add(1)
		x.interrupt(crashAnswer(crash))
		x.logFailure(x.crashContext(), x.outermost(), "handler panicked", crash)
	}
	x.locked(x.response.completeLocked)
}

// cancelledByStop says whether ctx has ended because a stop has no more time for it.
func (x *exchange) cancelledByStop(ctx context.Context) bool {
	return x.guard.isDraining() && errors.Is(context.Cause(ctx), fxdrain.ErrDeadline)
}

// untouched says whether nobody has given a status yet, and the connection is not hijacked.
func (x *exchange) untouched() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.call.status == 0 && !x.call.begun && !x.response.begun && x.response.hijacked == nil
}

// interrupt ends the response now. The client gets answer if nothing was sent yet, and
// otherwise, or if answer is nil, a broken connection or stream.
func (x *exchange) interrupt(answer *Answer) {
	x.locked(func() { x.response.interruptLocked(answer) })
}

// settleIfInterrupted lets net/http's goroutine return without waiting for a handler that has lost its response.
func (x *exchange) settleIfInterrupted() {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.response.interruptedLocked() {
		x.settled.Send()
	}
}

// locked runs f under mu. f may call ErrorBody or middleware's writer, perhaps on a timer's
// goroutine, where their panic would end the process. It cuts the response instead.
func (x *exchange) locked(f func()) {
	x.mu.Lock()
	usercode.Call(func() error { f(); return nil }, func(crash error) {
		if crash == nil {
			x.mu.Unlock()
			return
		}
		x.response.abortLocked()
		x.mu.Unlock()
		ctx, about := x.innermost()
		x.logFailure(ctx, about, "writing a response panicked", crash)
	})
}

// releaseAfterHijack releases a at once, unless the connection was hijacked and nobody follows
// it yet. Then the request goes on for as long as the connection, and so does s, which may be nil.
func (x *exchange) releaseAfterHijack(a Admission, s *stream) {
	if x.response.unfollowed.Load() && x.response.unfollowed.Swap(false) {
		if conn := conns.From(x.request.Context()); conn != nil {
			go func() {
				defer s.end()
				conn.Follow(a.Release)
			}()
			return
		}
	}
	s.end()
	a.Release()
}

func (x *exchange) isHTTP1() bool { return x.request.ProtoMajor < 2 }

// control sets deadlines on the HTTP/1 connection or the HTTP/2 stream. It reaches past
// middleware, whose writer may hide them.
func (x *exchange) control() *http.ResponseController {
	if x.outer != nil {
		return http.NewResponseController(&x.outer.response.writer)
	}
	return http.NewResponseController(x.response.next)
}

// maxSkip is the largest body of a refused request that is read past.
const maxSkip = 64 << 10

// skipUpload reads past a small body that is already on its way. It says whether
// the connection is ready for another request.
func (x *exchange) skipUpload() bool {
	if !x.upload.incomplete() {
		return true
	}
	r := x.upload.original
	return r.ContentLength > 0 && r.ContentLength <= maxSkip && r.Header.Get("Expect") == "" &&
		x.upload.discard(x.control(), x.guard.config.Timers.Skip)
}

// awaitRefusedUpload lets the client finish sending a body that nobody will read. Closing
// a socket that has unread data resets it, and the client would lose our answer.
func (x *exchange) awaitRefusedUpload() {
	if x.upload != nil && x.upload.refused.Load() {
		_ = x.control().Flush()
		x.upload.discard(x.control(), x.guard.config.Timers.Answer)
	}
}

// longAgo is a deadline that fails a call at once.
var longAgo = time.Unix(1, 0)

// removeUploads removes the files of a form that was parsed on our copy of a request.
// net/http removes those of its own request, and knows nothing of the copy.
func removeUploads(copied *http.Request, inherited *multipart.Form) {
	if form := copied.MultipartForm; form != nil && form != inherited {
		_ = form.RemoveAll()
	}
}

// subject is what a log record is about: a route, or the middleware.
type subject struct {
	policy *Policy
	path   string // as it was on the way in, since a handler may change the URL
}

// outermost returns the middleware if there is any, and otherwise the route.
func (x *exchange) outermost() subject {
	if x.front != nil {
		return x.front.subject
	}
	return x.call.subject
}

// innermost returns the route and its context if the request has reached one, and otherwise the middleware.
func (x *exchange) innermost() (context.Context, subject) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.call.policy != nil {
		return x.call.ctx.Parent, x.call.subject
	}
	return x.request.Context(), x.front.subject
}

// fields describes the request, with the trace ID and the app's own fields from ctx.
func (x *exchange) fields(ctx context.Context, about subject, more ...zap.Field) []zap.Field {
	return append(more, zap.String("route", about.policy.Endpoint.Name),
		zap.String("method", x.request.Method), zap.String("path", about.path), fxdrain.LogContext(ctx))
}

// logLimit says that the limit which setting changes has refused or ended the request.
func (x *exchange) logLimit(ctx context.Context, about subject, message, setting string, fields ...zap.Field) {
	x.guard.config.Limits.Warn(message, setting, about.policy.Endpoint.Name, x.fields(ctx, about, fields...)...)
}

// logFailure logs an error, with its stack if it is a crash.
func (x *exchange) logFailure(ctx context.Context, about subject, message string, err error) {
	x.guard.config.Log.Error(message, x.fields(ctx, about, zap.Error(redact.Error(err)), usercode.Stack(err))...)
}
