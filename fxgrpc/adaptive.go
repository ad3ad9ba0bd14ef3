package fxgrpc

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/fxgrace/fxgrace/internal/limiter"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// admitAdaptive asks the adaptive limit, which only unary methods have. It returns a
// zero ticket if there is none, and counts a refusal.
func (c *calls) admitAdaptive(m *serve.Endpoint) (limiter.Ticket, bool) {
	route := c.adaptive[m]
	if route == nil {
		return limiter.Ticket{}, true
	}
	ticket, ok := route.Admit()
	if !ok { // the limiter has logged why
		m.Shed.Add(1)
	}
	return ticket, ok
}

// outcomeOf tells the adaptive limit how a call ended. ctx is its handler's,
// and ownDeadline says that its deadline is the server's default.
func outcomeOf(ctx context.Context, ownDeadline bool, answer error) limiter.Outcome {
	switch {
	case ctx.Err() == nil:
	case ownDeadline && errors.Is(ctx.Err(), context.DeadlineExceeded):
		return limiter.Failed
	default:
		return limiter.ClientLeft
	}
	switch status.Code(answer) {
	case codes.DeadlineExceeded, codes.Unavailable, codes.Internal, codes.Unknown: // the like of HTTP's 5xx
		return limiter.Failed
	default:
		return limiter.Answered
	}
}
