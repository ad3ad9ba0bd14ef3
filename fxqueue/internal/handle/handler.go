package handle

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/trace"

	"github.com/fxgrace/fxgrace/internal/usercode"
)

// Message is fxqueue.Message, which documents it. The two have the same fields,
// so that a pointer to one converts to the other at no cost.
type Message struct {
	Subject    string
	Data       []byte
	Header     nats.Header
	Attempt    int
	Deliveries int
	Sequence   uint64
	Progress   []byte
}

// Origin is fxqueue.Origin, and converts to it.
type Origin struct {
	Stream, Consumer    string
	Subscription, Queue string
	Published           time.Time
	Replay              bool
}

// Input is a Message with what its run needs besides.
type Input struct {
	Message   *Message
	Published int64     // when its stream stored it, in Unix nanoseconds, or zero
	Request   *nats.Msg // to reply to if the run succeeds, or nil
	Keeper    Keeper    // stores checkpoints; without one they only restart the timeout
}

// Result is how a run ended.
type Result struct {
	// Err is nil for success, and a *usercode.Crash after a panic or runtime.Goexit.
	Err   error
	Began time.Time
	// Hung says that a worker's run failed after it had ignored its timeout.
	Hung bool
	// Context is the innermost one that the user's code had. It is only for its
	// values, such as the trace to log with.
	Context context.Context
}

// Config describes a Handler.
type Config struct {
	// Func is the user's code, with its middleware around it.
	Func   func(context.Context, *Message) error
	Origin Origin
	// Filter is a consumer's, and names its spans.
	Filter []string
	// Timeout ends Func's context, if it is positive.
	Timeout time.Duration
	// Stopping is closed when the app's stop begins. Checkpoints then return an error.
	Stopping <-chan struct{}
	// Tracing and Durations are nil in an app without traces or metrics.
	Tracing   *Tracing
	Durations Histograms
}

// Handler runs the code of one consumer or subscription. It is safe for concurrent use.
type Handler struct {
	config    Config
	durations *durations // nil without metrics

	running, handled, failed atomic.Int64
}

// New returns the handler for config.
func New(config Config) *Handler {
	return &Handler{config: config, durations: newDurations(config.Durations, config.Origin)}
}

// ForReplay returns a handler that runs the same code, and stays out of the consumer's metrics.
func (h *Handler) ForReplay() *Handler {
	config := h.config
	config.Origin.Replay, config.Durations = true, nil
	return New(config)
}

// Origin says whose handler this is.
func (h *Handler) Origin() Origin { return h.config.Origin }

// Trace returns ctx with the trace that a message's header carries, for a log record about it outside a run.
func (h *Handler) Trace(ctx context.Context, header nats.Header) context.Context {
	return h.config.Tracing.extract(ctx, header)
}

// Stats counts a handler's runs. One that snoozes is neither handled nor failed.
type Stats struct{ Running, Handled, Failed int64 }

// Stats returns the counts so far.
func (h *Handler) Stats() Stats { return Stats{h.running.Load(), h.handled.Load(), h.failed.Load()} }

// Run calls the user's code and then done, on the calling goroutine. The result
// goes to a callback because after runtime.Goexit, Run does not return.
func (h *Handler) Run(ctx context.Context, in Input, done func(Result)) {
	h.run(ctx, in, time.Now(), nil, done)
}

func (h *Handler) run(ctx context.Context, in Input, began time.Time, w *Worker, done func(Result)) {
	var span trace.Span
	if h.config.Tracing != nil {
		ctx, span = h.config.Tracing.startProcess(ctx, h.config.Origin, h.config.Filter, in.Message)
	}
	run := &runContext{Context: ctx, handler: h, published: in.Published, request: in.Request, keeper: in.Keeper, worker: w}
	if h.config.Timeout > 0 {
		run.limit.parent, run.limit.deadline = ctx, began.Add(h.config.Timeout)
		run.Context = &run.limit
		defer run.limit.end()
	}
	h.running.Add(1)
	usercode.Call(func() error {
		if err := h.config.Func(run, in.Message); err != nil {
			return err
		}
		return run.respond()
	}, func(err error) {
		run.endCheckpoints()
		h.running.Add(-1)
		if err == nil {
			h.handled.Add(1)
		} else if !IsSnooze(err) {
			h.failed.Add(1)
		}
		if h.durations != nil {
			h.durations.record(ctx, time.Since(began), err)
		}
		if span != nil {
			endSpan(span, err)
		}
		result := Result{Err: err, Began: began, Context: run}
		if innermost := run.innermost.Load(); innermost != nil {
			result.Context = *innermost
		}
		done(result)
	})
}

// runContext is the context of one run of a handler. It holds all of the run's
// state, so that a run makes one allocation.
type runContext struct {
	context.Context
	limit     timeout
	handler   *Handler
	published int64
	request   *nats.Msg
	keeper    Keeper
	worker    *Worker // nil in a replay

	mu       sync.Mutex // held through a checkpoint
	returned bool

	// Atomic, because a middleware may call the handler on another goroutine.
	reply     atomic.Pointer[[]byte]
	innermost atomic.Pointer[context.Context]
}

type runKey struct{}

// runOf returns nil outside a handler.
func runOf(ctx context.Context) *runContext {
	run, _ := ctx.Value(runKey{}).(*runContext)
	return run
}

func (c *runContext) Value(key any) any {
	if key == (runKey{}) {
		return c
	}
	return c.Context.Value(key)
}

func (c *runContext) respond() error {
	if c.request == nil {
		return nil
	}
	if reply := c.reply.Load(); reply != nil {
		return c.request.Respond(*reply)
	}
	return c.request.Respond(nil) // a middleware kept the handler from running, or from failing
}

// OriginOf returns the origin of the message that ctx is for, or the zero Origin outside a run.
func OriginOf(ctx context.Context) Origin {
	run := runOf(ctx)
	if run == nil {
		return Origin{}
	}
	origin := run.handler.config.Origin
	if run.published != 0 {
		origin.Published = time.Unix(0, run.published).UTC()
	}
	return origin
}

// KeepContext makes ctx the Result's Context. Call it inside all middleware, so
// that our records about the message carry what middleware has added.
func KeepContext(ctx context.Context) {
	if run := runOf(ctx); run != nil {
		run.innermost.Store(&ctx)
	}
}

// Answer calls a subscription's code and keeps its reply. That is sent only if
// the whole run succeeds, since middleware may yet fail, as a commit can.
func Answer(ctx context.Context, answer func() ([]byte, error)) error {
	run := runOf(ctx)
	if run == nil {
		return errors.New("a middleware has replaced the context, which carries the reply: derive yours from the one that it is given")
	}
	reply, err := answer()
	if err == nil && run.request != nil {
		run.reply.Store(&reply)
	}
	return err
}
