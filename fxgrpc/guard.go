package fxgrpc

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/limiter"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

var (
	errOverloaded   = status.Error(codes.ResourceExhausted, "the server is handling too many calls")
	errTimedOut     = status.Error(codes.DeadlineExceeded, "the call took longer than the server allows")
	errInternal     = status.Error(codes.Internal, "internal error")
	errShuttingDown = status.Error(codes.Unavailable, "the server is shutting down")
	errDismissed    = status.Error(codes.Unavailable, "the server is shutting down: call again")
)

// dismissal ends a call before the work deadline, with errDismissed. That is no lost work,
// so it does not fail the stop. The zero value never does.
type dismissal struct {
	at     <-chan struct{}
	unless func() bool // may be nil; from at on, it is asked every dismissPoll
}

const dismissPoll = 100 * time.Millisecond

// run serves one call within the limits, and returns its status.
//
// The handler has a goroutine of its own, so the client is answered on time even if
// the handler ignores its context or calls runtime.Goexit. Returning to grpc-go is
// also the only way to wake a handler that is blocked on its stream. A handler that
// is left behind keeps its slot, and the drain waits for it.
func (c *calls) run(ctx context.Context, m *serve.Endpoint, dismiss dismissal, handler func(context.Context) error) error {
	ticket, ok := c.admitAdaptive(m)
	if !ok {
		return errOverloaded
	}
	if refusal := c.admit(m); refusal != nil {
		ticket.Done(limiter.ClientLeft) // which, so soon, does not count
		if errors.Is(refusal, errOverloaded) && c.refusals.Allow(serve.WarnInterval) {
			// A refusal has to be quick, so it does not wait for the logger.
			setting := "GRPC_MAX_IN_FLIGHT"
			if m.Shared == &c.streams {
				setting = "GRPC_MAX_STREAMS"
			}
			c.running.Go(func() {
				c.log.Warn("refusing calls over the concurrency limit", zap.String("setting", setting), zap.String("method", m.Name))
			})
		}
		return refusal
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var timeout <-chan struct{}
	_, hasDeadline := ctx.Deadline()
	ownDeadline := !hasDeadline && m.Shared == &c.unary && c.timeout > 0
	if ownDeadline {
		var stop context.CancelFunc
		ctx, stop = context.WithTimeout(ctx, c.timeout)
		defer stop()
		timeout = ctx.Done()
	}

	result := c.start(ctx, m, handler, func(answer error) { ticket.Done(outcomeOf(ctx, ownDeadline, answer)) })
	var due <-chan time.Time
	for {
		select {
		case err := <-result:
			if err != nil && timeout != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
				return c.timedOut(ctx, m)
			}
			return err
		case <-timeout:
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				return c.timedOut(ctx, m)
			}
			timeout = nil // the client has left, and grpc-go's own limits count on our waiting
		case <-c.cancelled:
			if len(result) > 0 { // it may have been counted as finished
				return <-result
			}
			cancel(fxdrain.ErrDeadline)
			return errShuttingDown
		case <-dismiss.at:
			dismiss.at, due = nil, time.After(0)
		case <-due:
			if due = time.After(dismissPoll); len(result) == 0 && (dismiss.unless == nil || !dismiss.unless()) {
				cancel(fxdrain.ErrDeadline)
				return errDismissed
			}
		}
	}
}

// start runs the handler, and reports its end. Its slot is free by the time that its client has the result.
func (c *calls) start(ctx context.Context, m *serve.Endpoint, handler func(context.Context) error, report func(answer error)) <-chan error {
	result := make(chan error, 1)
	go usercode.Call(func() error { return invoke(ctx, handler) }, func(err error) {
		answer := err
		defer func() { c.end(m, result, answer) }() // also if the logger calls runtime.Goexit
		report(err)
		if usercode.IsCrash(err) {
			answer = errInternal
			m.Panicked.Add(1)
			c.log.Error("handler panicked", zap.String("method", m.Name), zap.Error(redact.Error(err)), usercode.Stack(err), fxdrain.LogContext(ctx))
		}
	})
	return result
}

// handlerFrame is in the stack of every goroutine that is inside a handler.
const handlerFrame = "fxgrpc.invoke"

func invoke(ctx context.Context, handler func(context.Context) error) error { return handler(ctx) }

// timedOut counts a call that the default deadline ended, and returns its status.
func (c *calls) timedOut(ctx context.Context, m *serve.Endpoint) error {
	c.limits.Warn("call timed out", "GRPC_CALL_TIMEOUT", m.Name, zap.String("method", m.Name), zap.Duration("timeout", c.timeout), fxdrain.LogContext(ctx))
	m.TimedOut.Add(1)
	return errTimedOut
}
