// Grpcserver is an fx gRPC service that stops in one of two ways.
//
//	grpcserver fxgrace|sleep
package main

import (
	"context"
	"net"
	"os"
	"time"

	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/fxgrpc/example/shoppb"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/bench/stops/work"
)

func main() {
	fx.New(fx.NopLogger, map[string]fx.Option{
		"fxgrace": graceful(),
		"sleep":   fx.Invoke(sleepThenStop),
	}[os.Args[1]]).Run()
}

func graceful() fx.Option {
	register := func(s *fxgrpc.Server) { shoppb.RegisterOrdersServer(s, orders{}) }
	announce := func(lc fx.Lifecycle, s *fxgrpc.Server) { lc.Append(fx.StartHook(func() { work.Announce(s.Addr()) })) }
	return fx.Options(fxdrain.Module, fxhealth.Module, fxgrpc.Module, fx.Invoke(register),
		fx.Module("announce", fxdrain.In(fxdrain.Readiness), fx.Invoke(announce)))
}

type orders struct {
	shoppb.UnimplementedOrdersServer
}

func (orders) Place(_ context.Context, req *shoppb.PlaceRequest) (*shoppb.Order, error) {
	time.Sleep(work.Duration)
	return &shoppb.Order{Item: req.GetItem()}, nil
}

// sleepThenStop is the usual hook: fail the health check, sleep, and call GracefulStop.
func sleepThenStop(lc fx.Lifecycle) {
	server, checks := grpc.NewServer(), health.NewServer()
	shoppb.RegisterOrdersServer(server, orders{})
	healthpb.RegisterHealthServer(server, checks)
	start := func() error {
		ln, err := net.Listen("tcp", os.Getenv("GRPC_ADDR"))
		if err == nil {
			go func() { _ = server.Serve(ln) }()
			work.Announce(ln.Addr())
		}
		return err
	}
	lc.Append(fx.StartStopHook(start, func() {
		checks.Shutdown()
		time.Sleep(time.Second)
		server.GracefulStop()
	}))
}
