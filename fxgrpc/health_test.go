package fxgrpc_test

import (
	"context"
	"testing"

	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func wantHealth(t *testing.T, c client, ready string) {
	t.Helper()
	list, err := c.health.List(t.Context(), &healthpb.HealthListRequest{})
	if len(list.GetStatuses()) != 4 {
		t.Errorf("got the list %v, %v", list, err)
	}
	// This is for a balancer that reads only the code.
	code := map[string]codes.Code{"SERVING": codes.OK, "NOT_SERVING": codes.Unavailable}[ready]
	wantCode(t, c.Invoke(t.Context(), "/grpc.health.v1.Health/Ready", &healthpb.HealthCheckRequest{}, &healthpb.HealthCheckResponse{}), code)
	for name, want := range map[string]string{"": ready, "readiness": ready, serviceName: ready, "liveness": "SERVING"} {
		if got, listed := c.check(t.Context(), name), list.GetStatuses()[name].GetStatus().String(); got != want || listed != want {
			t.Errorf("%q is %s, and listed as %s, want %s", name, got, listed, want)
		}
	}
}

// watch returns a function that gives the next status, or the code that ended the stream.
func watch(t *testing.T, c client, name string) func() string {
	stream, err := c.health.Watch(t.Context(), &healthpb.HealthCheckRequest{Service: name})
	if err != nil {
		t.Fatal(err)
	}
	return func() string {
		resp, err := stream.Recv()
		if err != nil {
			return status.Code(err).String()
		}
		return resp.GetStatus().String()
	}
}

func wantNext(t *testing.T, next func() string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if got := next(); got != want {
			t.Errorf("the watch gave %s, want %s", got, want)
		}
	}
}

// pauseStop holds a stop in its first phase, with the listener open, until the gate opens.
func pauseStop(g *gate) fx.Option {
	return fx.Module("pause", fxdrain.In(fxdrain.Readiness), fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StopHook(g.hold)) }))
}

func TestHealthFollowsReadiness(t *testing.T) {
	t.Parallel()
	var probes *fxhealth.Probes
	g := newGate(t)
	a := start(t, handlers{}, delay(0), pauseStop(g), fx.Populate(&probes))
	c := a.dial()
	next := watch(t, c, "")
	wantHealth(t, c, "SERVING")
	wantNext(t, next, "SERVING")

	release := probes.Hold("warming")
	wantHealth(t, c, "NOT_SERVING")
	wantNext(t, next, "NOT_SERVING")
	release()
	wantNext(t, next, "SERVING")

	if got := c.check(t.Context(), "typo"); got != "NotFound" {
		t.Errorf("an unknown name is %s", got)
	}
	stopped := a.beginStop()
	wantHealth(t, c, "NOT_SERVING")
	wantHealth(t, a.dial(), "NOT_SERVING")
	g.open()
	wantNext(t, next, "NOT_SERVING", "Unavailable")
	a.wantClean(stopped)
}

func TestAWatchIsToldAndDoesNotHoldTheStop(t *testing.T) {
	t.Parallel()
	for name, health := range map[string]fx.Option{"with fxhealth": fxhealth.Module, "without": fx.Options()} {
		t.Run(name, func(t *testing.T) {
			g := newGate(t)
			a := build(t, handlers{}, health, delay(0), pauseStop(g)).start()
			c := a.dial()
			ready, live, unknown := watch(t, c, serviceName), watch(t, c, "liveness"), watch(t, c, "typo")
			wantNext(t, ready, "SERVING")
			wantNext(t, live, "SERVING")
			wantNext(t, unknown, "SERVICE_UNKNOWN")

			stopped := a.beginStop()
			late := watch(t, a.dial(), "")
			wantNext(t, late, "SERVING") // its calls are still served, and it has had no GOAWAY
			g.open()
			a.wantClean(stopped)
			wantNext(t, ready, "NOT_SERVING")
			wantNext(t, late, "NOT_SERVING")
			for _, next := range []func() string{ready, live, unknown, late} {
				wantNext(t, next, "Unavailable")
			}
		})
	}
}

func TestHealthIsOutsideTheLimitsAndTheInterceptors(t *testing.T) {
	t.Parallel()
	g, denied := newGate(t), status.Error(codes.Unauthenticated, "no token")
	a := start(t, handlers{}, configured(func(o *fxgrpc.Options) {
		o.MaxInFlight, o.MaxStreams = 1, 1
		o.ServerOptions = []grpc.ServerOption{grpc.UnaryInterceptor(func(ctx context.Context, _ any, _ *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
			_ = g.hold(ctx)
			return nil, denied
		})}
		o.StreamInterceptors = append(o.StreamInterceptors, func(_ any, s grpc.ServerStream, _ *grpc.StreamServerInfo, _ grpc.StreamHandler) error {
			_ = g.hold(s.Context())
			return denied
		})
	}))
	c := a.dial()
	results := []<-chan error{background(t.Context(), c.call), background(t.Context(), c.stream)}
	for range results {
		testkit.Receive(t, g.entered)
	}
	wantHealth(t, c, "SERVING")
	wantNext(t, watch(t, c, ""), "SERVING")
	g.open()
	for _, result := range results {
		wantCode(t, testkit.Receive(t, result), codes.Unauthenticated)
	}
}
