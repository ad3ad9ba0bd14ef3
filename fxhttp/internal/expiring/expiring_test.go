package expiring

import (
	"context"
	"errors"
	"io"
	"runtime"
	"testing"
	"testing/synctest"
	"time"
)

type key struct{}

func TestTheFirstEndReachesTheContextAndItsChildren(t *testing.T) {
	for name, tc := range map[string]struct {
		end        func(*Context, context.CancelCauseFunc)
		err, cause error
	}{
		"expired":          {func(c *Context, _ context.CancelCauseFunc) { c.Expire() }, context.DeadlineExceeded, context.DeadlineExceeded},
		"cancelled":        {func(c *Context, _ context.CancelCauseFunc) { c.Cancel(io.EOF) }, context.Canceled, io.EOF},
		"its parent ended": {func(_ *Context, parent context.CancelCauseFunc) { parent(io.EOF) }, context.Canceled, io.EOF},
	} {
		for _, childFirst := range []bool{true, false} {
			synctest.Test(t, func(t *testing.T) {
				parent, cancel := context.WithCancelCause(t.Context())
				c := &Context{Parent: parent}
				if !childFirst {
					tc.end(c, cancel)
				}
				child, stop := context.WithTimeout(context.WithValue(c, key{}, 1), time.Hour)
				defer stop()
				tc.end(c, cancel)
				<-child.Done()
				c.Expire()
				cancel(io.ErrClosedPipe)
				for _, ctx := range []context.Context{c, child} {
					if !errors.Is(ctx.Err(), tc.err) || !errors.Is(context.Cause(ctx), tc.cause) {
						t.Errorf("%s: %v says %v, with the cause %v", name, ctx, ctx.Err(), context.Cause(ctx))
					}
				}
			})
		}
	}
}

func TestChildrenCostNoGoroutine(t *testing.T) {
	c := &Context{Parent: t.Context()}
	defer c.Release()
	before := runtime.NumGoroutine()
	for range 100 {
		_, cancel := context.WithCancel(context.WithValue(c, key{}, 1))
		defer cancel()
	}
	if more := runtime.NumGoroutine() - before; more > 50 {
		t.Errorf("100 children have %d goroutines", more)
	}
}

func TestTheDeadlineIsTheSoonerOne(t *testing.T) {
	soon, late := time.Now().Add(time.Hour), time.Now().Add(2*time.Hour)
	for _, times := range [][2]time.Time{{soon, late}, {late, soon}} {
		parent, cancel := context.WithDeadline(t.Context(), times[0])
		defer cancel()
		if got, _ := (&Context{Parent: parent, Due: &times[1]}).Deadline(); !got.Equal(soon) {
			t.Errorf("got %v, want %v", got, soon)
		}
	}
	if got, ok := (&Context{Parent: t.Context()}).Deadline(); ok {
		t.Errorf("with nothing due it has the deadline %v", got)
	}
}
