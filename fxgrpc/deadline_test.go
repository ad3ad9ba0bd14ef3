package fxgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/stats"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// noTime brings the work deadline at once. Its long reserve keeps a busy machine from mattering.
var noTime = budget(fxdrain.Options{Timeout: 30200 * time.Millisecond, Reserve: 30 * time.Second})

func TestHandlersThatIgnoreTheStopAreNamedAndLeftBehind(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	a := start(t, g.handlers(), noTime)
	c := a.dial()
	results := []<-chan error{background(t.Context(), c.call), background(t.Context(), c.call), background(t.Context(), c.stream)}
	var contexts []context.Context
	for range results {
		contexts = append(contexts, testkit.Receive(t, g.entered))
	}

	err := testkit.Receive(t, a.beginStop())
	if wantError(t, err, unaryMethod+" (2)", streamMethod+" (1)"); !errors.Is(err, fxdrain.ErrDeadline) {
		t.Errorf("got %v, want ErrDeadline", err)
	}
	for i, result := range results {
		wantCode(t, testkit.Receive(t, result), codes.Unavailable)
		if cause := context.Cause(contexts[i]); !errors.Is(cause, fxdrain.ErrDeadline) {
			t.Errorf("a handler's context ended with %v", cause)
		}
	}
	if a.tally() != (fxdrain.Tally{Abandoned: 3}) {
		t.Errorf("got %+v", a.tally())
	}
	if logged := fmt.Sprint(a.logs.FilterMessageSnippet("abandoned the calls").All()[0].ContextMap()); !strings.Contains(logged, "(*gate).hold") {
		t.Errorf("the log does not say where the handlers are: %s", logged)
	}
}

func TestACallThatArrivesAfterTheWorkDeadlineCountsAsAbandoned(t *testing.T) {
	t.Parallel()
	inHandler, inTransit, answered := newGate(t), newGate(t), make(chan struct{})
	a := start(t, inHandler.handlers(), noTime, fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StopHook(func() { <-answered })) }),
		configured(func(o *fxgrpc.Options) {
			o.ServerOptions = []grpc.ServerOption{grpc.StatsHandler(&holdLater{gate: inTransit})}
		}))
	c := a.dial()
	running := background(t.Context(), c.call)
	testkit.Receive(t, inHandler.entered)
	late := background(t.Context(), c.call)
	testkit.Receive(t, inTransit.entered)

	stopped := a.beginStop()
	wantCode(t, testkit.Receive(t, running), codes.Unavailable)
	inTransit.open()
	wantCode(t, testkit.Receive(t, late), codes.Unavailable)
	inHandler.open()
	close(answered)
	if err := testkit.Receive(t, stopped); err == nil || a.tally() != (fxdrain.Tally{Abandoned: 2}) {
		t.Errorf("got %v and %+v", err, a.tally())
	}
}

// holdLater keeps every call but the first inside grpc-go, before the server has seen them.
type holdLater struct {
	noStats
	gate  *gate
	begun atomic.Bool
}

func (h *holdLater) HandleRPC(ctx context.Context, s stats.RPCStats) {
	if _, ok := s.(*stats.Begin); ok && h.begun.Swap(true) {
		_ = h.gate.hold(ctx)
	}
}

func TestAHandlerInsideItsStreamIsWokenAndUnwindsBeforePoolsClose(t *testing.T) {
	t.Parallel()
	for name, use := range map[string]func(duplex) error{
		"receiving": func(s duplex) error { _, err := s.Recv(); return err },
		"sending": func(s duplex) error {
			time.Sleep(time.Millisecond)
			return s.Send(&pb.StreamingOutputCallResponse{})
		},
	} {
		t.Run(name, func(t *testing.T) {
			entered, unwound := make(chan struct{}), make(chan struct{})
			a := start(t, handlers{stream: func(s duplex) (err error) {
				defer close(unwound)
				for close(entered); err == nil; {
					err = use(s)
				}
				return err
			}}, delay(0), configured(func(o *fxgrpc.Options) { o.StreamGrace = 0 }), fx.Invoke(func(lc fx.Lifecycle) {
				lc.Append(fx.StopHook(func() {
					if !event.Fired(unwound) {
						t.Error("the pool closed under the handler")
					}
				}))
			}))
			stream, err := a.dial().FullDuplexCall(t.Context())
			if err != nil {
				t.Fatal(err)
			}
			testkit.Receive(t, entered)
			stopped := a.beginStop()
			for err == nil {
				_, err = stream.Recv()
			}
			wantError(t, err, "Unavailable", "the server is shutting down")
			a.wantClean(stopped)
		})
	}
}

// greet connects a client that sends its half of the handshake and nothing else.
func greet(t *testing.T, a *app) net.Conn {
	conn, err := net.Dial("tcp", a.server.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	const emptySettings = "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
	_, _ = io.WriteString(conn, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"+emptySettings)
	return conn
}

// handshakes is told of each connection whose handshake the server has finished.
type handshakes struct {
	noStats
	done chan struct{}
}

func (handshakes) HandleRPC(context.Context, stats.RPCStats) {}

func (h handshakes) HandleConn(_ context.Context, s stats.ConnStats) {
	if _, ok := s.(*stats.ConnBegin); ok {
		h.done <- struct{}{}
	}
}

// startWithFrozenClient starts an app, and a client that makes its handshake and then does nothing.
func startWithFrozenClient(t *testing.T, budget fx.Option) *app {
	h := handshakes{done: make(chan struct{}, 1)}
	a := start(t, handlers{}, budget, configured(func(o *fxgrpc.Options) { o.ServerOptions = []grpc.ServerOption{grpc.StatsHandler(h)} }))
	greet(t, a)
	testkit.Receive(t, h.done)
	return a
}

func TestAFrozenClientThatHasAskedNothingFailsNoStop(t *testing.T) {
	t.Parallel()
	patient, hurried := startWithFrozenClient(t, delay(0)), startWithFrozenClient(t, noTime)
	stopped := patient.beginStop()
	hurried.wantClean(hurried.beginStop())
	patient.wantClean(stopped)
}
