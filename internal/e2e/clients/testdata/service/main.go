// Service takes orders over HTTP and gRPC. It says where it listens, and when its stop begins.
package main

import (
	"context"
	"fmt"
	"io"
	"net/http"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/fxgrpc/example/shoppb"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
)

func main() {
	fx.New(fx.NopLogger, fxdrain.Module, fxhealth.Module, fxhttp.Module, fxgrpc.Module,
		fx.Provide(fxhttp.AsRoute(newOrders)),
		fx.Invoke(func(s *fxgrpc.Server) { shoppb.RegisterOrdersServer(s, orders{}) }),
		fx.Module("announce", fxdrain.In(fxdrain.Readiness), fx.Invoke(announce)),
	).Run()
}

func announce(lc fx.Lifecycle, h *fxhttp.Server, g *fxgrpc.Server) {
	lc.Append(fx.StartStopHook(
		func() { fmt.Printf("http at %s\ngrpc at %s\n", h.Addr(), g.Addr()) },
		func() { fmt.Println("the stop has begun") }))
}

func newOrders() fxhttp.Route {
	accept := func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.WriteHeader(http.StatusAccepted)
	}
	return fxhttp.Route{Pattern: "POST /orders", Handler: http.HandlerFunc(accept)}
}

type orders struct {
	shoppb.UnimplementedOrdersServer
}

func (orders) Place(_ context.Context, req *shoppb.PlaceRequest) (*shoppb.Order, error) {
	return &shoppb.Order{Item: req.GetItem()}, nil
}
