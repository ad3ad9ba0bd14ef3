package fxgrpc

import (
	"context"
	"testing"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/serve"
)

func TestACallThatEndsAtTheWorkDeadlineIsAnsweredOrNamed(t *testing.T) {
	t.Parallel()
	for range 20_000 {
		c := &calls{counter: new(fxdrain.Counter), cancelled: make(chan struct{})}
		m := &serve.Endpoint{Name: "/shop.Orders/Place", Shared: &c.unary}
		c.methods = map[string]*serve.Endpoint{m.Name: m}
		named := make(chan []string)
		err := c.run(t.Context(), m, dismissal{}, func(context.Context) error {
			go func() {
				names := c.abandon()
				c.cancelAll()
				named <- names
			}()
			return nil
		})
		if names := <-named; err != nil && len(names) == 0 {
			t.Fatalf("the call got %v, and the stop would not have failed", err)
		}
		c.running.Wait()
	}
}
