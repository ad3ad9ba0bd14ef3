package exchange

import (
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/limiter"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// Config is what the exchanges of one server share.
type Config struct {
	Log    *zap.Logger
	Limits *serve.LimitLog
	// Draining is closed when the stop begins. HTTP/1 responses then carry "Connection: close".
	Draining  <-chan struct{}
	Streams   *serve.Streams
	ErrorBody ErrorBody
	// HasMiddleware says that a route's writer is never net/http's own.
	HasMiddleware bool
	// ReadTimeout is the server's, which net/http enforces. WriteStallTimeout bounds each
	// write on a route that has no timeout of its own. Either is off if it is negative.
	ReadTimeout, WriteStallTimeout time.Duration

	Timers Timers
}

// Timers is the waits of this package that no option sets.
type Timers struct {
	// Finish is the time to end a response that began just before its deadline, and a
	// stream whose context was cancelled.
	Finish time.Duration
	// Answer is the time that a client gets to take an answer of ours, and to finish an
	// upload that we refused.
	Answer time.Duration
	// Skip is how long to wait for the small body of a refused request. Reading past it
	// saves the connection, so an overloaded server need not also accept a new one.
	Skip time.Duration
}

// DefaultTimers returns the waits of a real server.
func DefaultTimers() Timers {
	return Timers{Finish: time.Second, Answer: 5 * time.Second, Skip: 100 * time.Millisecond}
}

// Policy is a route as the guard sees it. It must not change once it is in use.
type Policy struct {
	// Endpoint gives the route's name for the log, and counts its timeouts and panics.
	Endpoint *serve.Endpoint
	Handler  http.Handler

	Timeout time.Duration // off unless positive
	// HardTimeout says that Timeout is the route's own, which holds for streams and downloads too.
	HardTimeout  bool
	MaxBodyBytes int64  // off if negative
	BodySetting  string // what changes MaxBodyBytes, for the log
	// ReadTimeout replaces the server's if it is positive. A stream has neither.
	ReadTimeout time.Duration
	// Stream says that each request is a stream from its beginning.
	Stream bool
}

// Admission is what a request holds of the server's limits. Each method is called once, on any goroutine.
type Admission interface {
	// Report is called when the handler returns. If it hijacks its connection or begins an
	// event stream, Report is called then, since how long a stream lasts is no latency.
	Report(limiter.Outcome)
	// BecomeStream trades the request's slot for a stream's, or returns nil if none is free.
	// Release is then called on the result instead, and Report still on this one.
	BecomeStream() Admission
	// Release is called when the handler has returned, however long after its client was
	// answered, and a connection that it hijacked has ended.
	Release()
}

// Guard makes the exchanges of one server.
type Guard struct {
	config Config
	timers timerPool
}

// NewGuard returns a Guard.
func NewGuard(config Config) *Guard { return &Guard{config: config} }

// Front begins an exchange outside the middleware. p.Handler is the middleware, which
// calls [Guard.Route] or [Guard.Refuse] unless it answers the request itself. p's limits
// are not used, and a hears only of the release.
func (g *Guard) Front(w http.ResponseWriter, r *http.Request, p *Policy, a Admission) {
	x := g.newExchange(w, r)
	x.front = newFront(x, p, a)
	x.serve(!x.isHTTP1(), nil)
}

// Route runs p.Handler within p's limits. Like any handler, it panics with
// http.ErrAbortHandler if the response had to be cut.
func (g *Guard) Route(w http.ResponseWriter, r *http.Request, p *Policy, a Admission) {
	g.route(w, r, p, a, nil)
}

// Refuse answers a request without running p.Handler.
func (g *Guard) Refuse(w http.ResponseWriter, r *http.Request, p *Policy, answer *Answer) {
	g.route(w, r, p, nil, answer)
}

// route makes the route's call in the exchange that Front began, or else in one of its own.
func (g *Guard) route(w http.ResponseWriter, r *http.Request, p *Policy, a Admission, refusal *Answer) {
	outer := g.frontOf(r)
	if outer != nil && outer.join(w, r, p, a) {
		defer outer.call.sharePattern(r)
		outer.call.serve(refusal)
		return
	}
	x := g.newExchange(w, r)
	x.outer, x.nested = outer, g.config.HasMiddleware
	x.call.bind(x.response.forHandler(), r, p, a)
	if x.upload = x.call.body; outer != nil {
		x.upload = outer.upload
	} else if !x.nested {
		x.upload.watch(x)
	}
	defer x.call.sharePattern(r)
	// Middleware's writer, like HTTP/2's, may hold back the end of a 504 until we return.
	x.serve(refusal == nil && p.Timeout > 0 && (x.nested || !x.isHTTP1()), refusal)
}

// frontOf returns the exchange that Front began for r, or nil.
func (g *Guard) frontOf(r *http.Request) *exchange {
	if x := from(r.Context()); x != nil && x.front != nil && x.guard == g {
		return x
	}
	return nil
}

func (g *Guard) isDraining() bool { return event.Fired(g.config.Draining) }
