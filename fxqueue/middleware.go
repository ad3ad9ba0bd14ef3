package fxqueue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// HandlerFunc is the handler of a [Consumer] or a [Subscription], as middleware sees it.
type HandlerFunc func(context.Context, *Message) error

// Middleware wraps the handler of every consumer and subscription, also in a
// replay. Provide it with [AsMiddleware], from any module. It runs inside the
// handler's timeout and span, and the error that it returns decides what becomes
// of the message. [OriginOf] tells it where the message comes from.
type Middleware struct {
	// Name identifies it in errors.
	Name string
	// Order places it in the chain: the lowest is outermost. No two may be equal.
	Order int
	// Wrap is called once for each consumer and subscription. A panic in next
	// comes back as an error: see [PanicOf].
	Wrap func(next HandlerFunc) HandlerFunc
}

// IsPermanent says whether err was marked with [Permanent].
func IsPermanent(err error) bool { return handle.IsPermanent(err) }

// IsSnooze says whether err is no failure, and only puts its message off: it is
// from [Snooze], or from [Message.Checkpoint] during a stop.
func IsSnooze(err error) bool { return handle.IsSnooze(err) }

// RetryDelayOf returns the delay of an error that was marked with [RetryAfter].
func RetryDelayOf(err error) (delay time.Duration, ok bool) { return handle.RetryDelayOf(err) }

// PanicOf returns the value and the stack of the panic that err stands for.
func PanicOf(err error) (value any, stack []byte, ok bool) {
	if crash, ok := errors.AsType[*usercode.Crash](err); ok {
		return crash.Value, crash.Stack, true
	}
	return nil, nil, false
}

// sortMiddleware returns the middleware from the outermost to the innermost.
func sortMiddleware(all []Middleware) ([]Middleware, error) {
	all = slices.SortedFunc(slices.Values(all), func(a, b Middleware) int {
		return cmp.Or(cmp.Compare(a.Order, b.Order), cmp.Compare(a.Name, b.Name))
	})
	var errs []error
	for i, m := range all {
		switch {
		case m.Name == "":
			errs = append(errs, fmt.Errorf("the middleware with Order %d has no Name", m.Order))
		case m.Wrap == nil:
			errs = append(errs, fmt.Errorf("middleware %q has no Wrap", m.Name))
		case i > 0 && all[i-1].Order == m.Order:
			errs = append(errs, fmt.Errorf("middleware %q and %q both have Order %d: give the outer one a lower Order", all[i-1].Name, m.Name, m.Order))
		}
	}
	return all, errors.Join(errs...)
}

// chain wraps handler in sorted middleware.
func chain(middleware []Middleware, handler HandlerFunc) (HandlerFunc, error) {
	if len(middleware) == 0 {
		return handler, nil
	}
	next := func(ctx context.Context, m *Message) error {
		handle.KeepContext(ctx)
		return handler(ctx, m)
	}
	for _, m := range slices.Backward(middleware) {
		if next = m.Wrap(recovering(next)); next == nil {
			return nil, fmt.Errorf("middleware %q returned a nil handler from Wrap", m.Name)
		}
	}
	return next, nil
}

// recovering turns a panic into an error, for the middleware outside it to see.
func recovering(next HandlerFunc) HandlerFunc {
	return func(ctx context.Context, m *Message) (err error) {
		usercode.Call(func() error { return next(ctx, m) }, func(result error) { err = result })
		return err
	}
}
