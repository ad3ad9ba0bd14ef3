package handle

import (
	"context"
	"testing"
	"time"
)

func TestUnusedTracingMiddlewareAndMetricsAllocateNothing(t *testing.T) {
	ctx, msg := t.Context(), Input{Message: &Message{}}
	h := New(Config{Timeout: time.Minute, Func: func(context.Context, *Message) error { return nil }})
	allocations := testing.AllocsPerRun(1000, func() {
		_, end := h.config.Tracing.StartSend(ctx, nil)
		end(nil)
		h.Run(ctx, msg, func(Result) {})
	})
	if allocations != 1 {
		t.Errorf("%v allocations, want only the handler's context", allocations)
	}
}
