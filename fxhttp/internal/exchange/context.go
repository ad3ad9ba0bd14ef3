package exchange

import (
	"context"

	"github.com/fxgrace/fxgrace/fxhttp/internal/expiring"
)

type exchangeKey struct{}

// from returns the innermost exchange of the request that has ctx, or nil.
func from(ctx context.Context) *exchange {
	x, _ := ctx.Value(exchangeKey{}).(*exchange)
	return x
}

// frontContext is the context that middleware gets. It is context.WithValue, without its allocation.
type frontContext struct {
	context.Context
	x *exchange
}

func (c *frontContext) Value(key any) any {
	if key == (exchangeKey{}) {
		return c.x
	}
	return c.Context.Value(key)
}

// callContext is the context that a handler gets.
type callContext struct {
	expiring.Context
	x *exchange
}

func (c *callContext) Value(key any) any {
	if key == (exchangeKey{}) {
		return c.x
	}
	return c.Context.Value(key)
}
