package wiring

import (
	"context"
	"net/http"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/queuetest"
)

func newCheck() fxhealth.Check {
	return fxhealth.Check{Name: "db", Run: func(context.Context) error { return nil }}
}

func newRoute() fxhttp.Route {
	return fxhttp.Route{Pattern: "/orders", Handler: http.NotFoundHandler()}
}

func newHTTPMiddleware() fxhttp.Middleware {
	return fxhttp.Middleware{Name: "auth", Wrap: func(next http.Handler) http.Handler { return next }}
}

func newQueueMiddleware() fxqueue.Middleware {
	return fxqueue.Middleware{Name: "auth", Wrap: func(next fxqueue.HandlerFunc) fxqueue.HandlerFunc { return next }}
}

func newConsumer() fxqueue.Consumer {
	return fxqueue.Consumer{Stream: "ORDERS", Name: "billing", Handle: func(context.Context, *fxqueue.Message) error { return nil }}
}

func newConsumers() []fxqueue.Consumer { return []fxqueue.Consumer{newConsumer()} }

func newSubscription() fxqueue.Subscription {
	return fxqueue.Subscription{Subject: "quotes", Handle: func(context.Context, *fxqueue.Message) ([]byte, error) { return nil, nil }}
}

func newStream() fxqueue.Stream {
	return fxqueue.Stream{Config: jetstream.StreamConfig{Name: "ORDERS"}}
}

func TestAValueThatMissesItsModuleFailsTheStart(t *testing.T) {
	testKind(t, "fxhealth.AsCheck", fxhealth.AsCheck, newCheck)
	testKind(t, "fxhttp.AsRoute", fxhttp.AsRoute, newRoute)
	testKind(t, "fxhttp.AsAdminRoute", fxhttp.AsAdminRoute, newRoute)
	testKind(t, "fxhttp.AsMiddleware", fxhttp.AsMiddleware, newHTTPMiddleware)
	testKind(t, "fxqueue.AsMiddleware", fxqueue.AsMiddleware, newQueueMiddleware)
	testKind(t, "fxqueue.AsConsumer", fxqueue.AsConsumer, newConsumer)
	testKind(t, "fxqueue.AsConsumers", fxqueue.AsConsumers, newConsumers)
	testKind(t, "fxqueue.AsSubscription", fxqueue.AsSubscription, newSubscription)
	testKind(t, "fxqueue.AsStream", fxqueue.AsStream, newStream)
}

func testKind[T any](t *testing.T, helper string, as func(any) any, constructor func() T) {
	type (
		pool   struct{}
		result struct {
			fx.Out

			Pool  *pool
			Value T
		}
		own struct {
			fx.In

			Values []T `group:"own"`
		}
	)
	usePool, named, grouped := fx.Invoke(func(*pool) {}), fx.ResultTags(`name:"a"`), fx.ResultTags(`group:"own"`)
	for name, tc := range map[string]struct {
		option fx.Option
		want   string // beside the helper's name
	}{
		"bare":                {fx.Provide(constructor), "e2e/wiring.new"},
		"supplied":            {fx.Supply(constructor()), "fx.Supply"},
		"a pointer":           {fx.Provide(func() *T { return nil }), ""},
		"a slice":             {fx.Provide(func() []T { return nil }), ""},
		"named":               {fx.Provide(fx.Annotate(constructor, named)), ""},
		"another name":        {fx.Options(fx.Provide(constructor, fx.Annotate(constructor, named)), fx.Invoke(func(T) {})), ""},
		"another group":       {fx.Provide(fx.Annotated{Group: "own", Target: constructor}), `group "own"`},
		"a second result":     {fx.Options(fx.Provide(func() (*pool, T) { return nil, constructor() }), usePool), ""},
		"in fx.Out":           {fx.Options(fx.Provide(func() result { return result{} }), usePool), ""},
		"only decorated":      {fx.Options(fx.Provide(constructor), fx.Decorate(func(v T) T { return v })), ""},
		"invoked for nothing": {fx.Invoke(as(constructor)), "fx.Provide"},
		"private and bare":    {fx.Module("shop", fx.Provide(constructor, fx.Private)), `"shop"`},
		"private":             {fx.Module("shop", fx.Provide(as(constructor), fx.Private)), "fx.Private hides"},
	} {
		t.Run(helper+"/"+name, func(t *testing.T) {
			want := helper
			if name != "private" {
				want = strings.TrimSuffix(helper, "s") // AsConsumer and AsConsumers are named together
			}
			wantText(t, build(tc.option), want, tc.want)
		})
	}
	for name, option := range map[string]fx.Option{
		"in a module":         fx.Module("shop", fx.Module("inner", fx.Provide(as(constructor)))),
		"private at the root": fx.Provide(as(constructor), fx.Private),
		"passed on":           fx.Module("shop", fx.Provide(constructor, fx.Private), fx.Provide(as(func(v T) T { return v }))),
		"invoked":             fx.Options(fx.Provide(constructor), fx.Invoke(func(T) {})),
		"invoked in private":  fx.Module("shop", fx.Provide(constructor, fx.Private), fx.Invoke(func(T) {})),
		"populated":           fx.Options(fx.Supply(constructor()), fx.Populate(new(T))),
		"by a constructor":    fx.Options(fx.Provide(constructor, func(T) *pool { return nil }), usePool),
		"by a decorator":      fx.Options(fx.Provide(constructor), fx.Supply(&pool{}), fx.Decorate(func(p *pool, _ T) *pool { return p }), usePool),
		"by name":             fx.Options(fx.Provide(fx.Annotate(constructor, named)), fx.Invoke(fx.Annotate(func(T) {}, fx.ParamTags(`name:"a"`)))),
		"in its own group":    fx.Options(fx.Provide(fx.Annotate(constructor, grouped)), fx.Invoke(func(own) {})),
		"flattened": fx.Options(fx.Provide(fx.Annotate(func() []T { return nil }, fx.ResultTags(`group:"own,flatten"`))),
			fx.Invoke(fx.Annotate(func(...T) {}, fx.ParamTags(`group:"own"`)))),
		"as an interface": fx.Options(fx.Provide(fx.Annotate(constructor, fx.As(new(any)))), fx.Invoke(func(any) {})),
	} {
		t.Run(helper+"/"+name, func(t *testing.T) {
			if err := build(option); err != nil {
				t.Error(err)
			}
		})
	}
}

type orders struct {
	pb.UnimplementedTestServiceServer
}

func newOrders() *orders { return &orders{} }

func TestAGRPCServiceThatNothingRegistersFailsTheStart(t *testing.T) {
	behindInterface := fx.Provide(fx.Annotate(newOrders, fx.As(new(pb.TestServiceServer))))
	for _, forgotten := range []fx.Option{fx.Provide(newOrders), behindInterface, fx.Provide(func() pb.TestServiceServer { return newOrders() })} {
		wantText(t, build(forgotten), "gRPC service", "fx.Invoke")
	}
	for _, registered := range []fx.Option{
		fx.Options(fx.Provide(newOrders), fx.Invoke(func(s *fxgrpc.Server, o *orders) { pb.RegisterTestServiceServer(s, o) })),
		fx.Options(behindInterface, fx.Invoke(func(s *fxgrpc.Server, o pb.TestServiceServer) { pb.RegisterTestServiceServer(s, o) })),
	} {
		if err := build(registered); err != nil {
			t.Error(err)
		}
	}
}

// An API and a worker may share their wiring, so this cannot be an error.
func TestAValueWhoseModuleIsNotListedDrawsAWarning(t *testing.T) {
	for module, constructor := range map[string]any{
		"fxhealth.Module": fxhealth.AsCheck(newCheck),
		"fxhttp.Module":   fxhttp.AsRoute(newRoute),
		"fxhttp.Admin":    fxhttp.AsAdminRoute(newRoute),
		"fxqueue.Module":  fxqueue.AsConsumer(newConsumer),
	} {
		wantText(t, warningsOf(t, fx.Provide(constructor)), "module:"+module, "e2e/wiring.new")
	}
	// The check that fxqueue provides is not the app's wiring.
	if got := warningsOf(t, fxqueue.Module, queuetest.Start(t).Option(), fxhttp.Module, fx.Provide(fxhttp.AsRoute(newRoute))); got != "" {
		t.Error(got)
	}
}
