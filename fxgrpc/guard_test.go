package fxgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestACrashIsInternalAndItsDetailIsOnlyLogged(t *testing.T) {
	t.Parallel()
	explode := func() { panic("card 4111 at postgres://app:hunter2@db/orders") }
	inHandlers := func(crash func()) handlers {
		return handlers{unary: func(context.Context) error { crash(); return nil }, stream: func(duplex) error { crash(); return nil }}
	}
	for name, c := range map[string]struct {
		handlers handlers
		option   fx.Option
	}{
		"a handler's panic": {inHandlers(explode), fx.Options()},
		"Goexit":            {inHandlers(runtime.Goexit), fx.Options()},
		"an interceptor's panic": {handlers{}, configured(func(o *fxgrpc.Options) {
			o.ServerOptions = []grpc.ServerOption{
				grpc.UnaryInterceptor(func(context.Context, any, *grpc.UnaryServerInfo, grpc.UnaryHandler) (any, error) {
					explode()
					return nil, nil
				}),
				grpc.ChainStreamInterceptor(func(any, grpc.ServerStream, *grpc.StreamServerInfo, grpc.StreamHandler) error { explode(); return nil }),
			}
		})},
		"a logger that panics too": {inHandlers(explode), fx.Decorate(func(log *zap.Logger) *zap.Logger {
			return log.WithOptions(zap.Hooks(func(e zapcore.Entry) error {
				if e.Level == zap.ErrorLevel {
					explode()
				}
				return nil
			}))
		})},
	} {
		t.Run(name, func(t *testing.T) {
			a := start(t, c.handlers, c.option)
			client := a.dial()
			for _, err := range []error{client.call(t.Context()), client.stream(t.Context())} {
				if s := status.Convert(err); s.Code() != codes.Internal || s.Message() != "internal error" {
					t.Errorf("got %v", err)
				}
			}
			records := a.logs.FilterMessage("handler panicked").All()
			if len(records) != 2 {
				t.Fatalf("got %v", records)
			}
			if logged := fmt.Sprint(records[0].ContextMap()); !strings.Contains(logged, unaryMethod) || !strings.Contains(logged, "guard_test.go") || strings.Contains(logged, "hunter2") {
				t.Errorf("want the method and the stack, and no password: %s", logged)
			}
			a.wantClean(a.beginStop())
		})
	}
}

func TestOnlyAUnaryCallWithNoDeadlineGetsTheDefault(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	a := start(t, g.handlers(), g.stuckService(), configured(func(o *fxgrpc.Options) { o.CallTimeout, o.MaxInFlight = 300*time.Millisecond, 2 }))
	c := a.dial()

	patient, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	own := background(patient, c.call)
	if deadline, _ := testkit.Receive(t, g.entered).Deadline(); time.Until(deadline) < time.Minute {
		t.Errorf("the client's deadline became %v", deadline)
	}
	stream := background(t.Context(), c.stream)
	if _, has := testkit.Receive(t, g.entered).Deadline(); has {
		t.Error("a stream has a deadline")
	}

	// The handler ignores its context, so its client is answered without it, and it keeps its slot.
	wantCode(t, c.callStuck(t.Context()), codes.DeadlineExceeded)
	wantCode(t, c.call(t.Context()), codes.ResourceExhausted)
	a.awaitLimit("GRPC_CALL_TIMEOUT")
	a.awaitLimit("GRPC_MAX_IN_FLIGHT")
	g.open()
	if own, stream := testkit.Receive(t, own), testkit.Receive(t, stream); own != nil || !errors.Is(stream, io.EOF) {
		t.Errorf("got %v and %v", own, stream)
	}
}

func TestAClientThatNeverSendsItsRequestLosesItsSlot(t *testing.T) {
	t.Parallel()
	a := start(t, handlers{}, configured(func(o *fxgrpc.Options) { o.CallTimeout, o.MaxInFlight = 300*time.Millisecond, 1 }))
	c := a.dial()
	stalled, err := c.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true}, unaryMethod)
	if err != nil {
		t.Fatal(err)
	}
	wantCode(t, stalled.RecvMsg(new(pb.SimpleResponse)), codes.DeadlineExceeded)
	testkit.Until(t, "the slot is free", func() bool { return c.call(t.Context()) == nil })
}

func TestCallsAndStreamsHaveLimitsOfTheirOwn(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	a := start(t, g.handlers(), configured(func(o *fxgrpc.Options) { o.MaxInFlight, o.MaxStreams = 1, 1 }))
	c := a.dial()
	var held []<-chan error
	for _, call := range []func(context.Context) error{c.call, c.stream} {
		held = append(held, background(t.Context(), call))
		testkit.Receive(t, g.entered)
		for range 3 {
			wantCode(t, call(t.Context()), codes.ResourceExhausted)
		}
	}
	g.open()
	for _, result := range held {
		_ = testkit.Receive(t, result)
	}
	for range 10 { // a slot is free by the time that its client has the answer
		wantCode(t, c.call(t.Context()), codes.OK)
	}
	if a.wantClean(a.beginStop()); a.logs.FilterMessageSnippet("refusing calls").Len() == 0 || a.logs.FilterMessageSnippet("refusing calls").Len() > 2 {
		t.Errorf("want the refusals logged, but not each one: %v", a.logs.All())
	}
}

func TestAHandlerWorksAsUnderGRPC(t *testing.T) {
	t.Parallel()
	order, cancelled := make(chan string, 8), make(chan error, 1)
	named := func(name string) grpc.UnaryServerInterceptor {
		return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			order <- name + info.FullMethod
			return next(ctx, req)
		}
	}
	a := start(t, handlers{
		unary: func(ctx context.Context) error {
			_ = grpc.SetTrailer(ctx, metadata.Pairs("tenant", metadata.ValueFromIncomingContext(ctx, "tenant")[0]))
			return status.Error(codes.NotFound, "no such order")
		},
		stream: func(s duplex) error {
			_ = s.Send(&pb.StreamingOutputCallResponse{})
			<-s.Context().Done()
			cancelled <- s.Context().Err()
			return nil
		},
	}, configured(func(o *fxgrpc.Options) {
		o.UnaryInterceptors = []grpc.UnaryServerInterceptor{named("a"), named("b")}
		o.ServerOptions = []grpc.ServerOption{
			grpc.ChainUnaryInterceptor(named("c")), grpc.NumStreamWorkers(2),
			grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { panic("lost") }),
		}
	}))
	c := a.dial()

	var trailer metadata.MD
	_, err := c.UnaryCall(metadata.AppendToOutgoingContext(t.Context(), "tenant", "7"), &pb.SimpleRequest{}, grpc.Trailer(&trailer))
	if wantCode(t, err, codes.NotFound); fmt.Sprint(trailer.Get("tenant")) != "[7]" {
		t.Errorf("got the trailer %v", trailer)
	}
	if got := <-order + <-order + <-order; got != "a"+unaryMethod+"b"+unaryMethod+"c"+unaryMethod {
		t.Errorf("the interceptors ran as %s", got)
	}
	wantCode(t, c.Invoke(t.Context(), "/no.Such/Method", &pb.Empty{}, &pb.Empty{}), codes.Internal)

	ctx, cancel := context.WithCancel(t.Context())
	wantCode(t, c.stream(ctx), codes.OK)
	cancel()
	if err := testkit.Receive(t, cancelled); !errors.Is(err, context.Canceled) {
		t.Errorf("a handler whose client left got %v", err)
	}
}
