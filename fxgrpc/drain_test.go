package fxgrpc_test

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/load"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// traffic is four callers on each of several clients, which connect through a router.
type traffic struct {
	noStats
	router  *load.Router
	callers sync.WaitGroup
	ok      atomic.Int64

	mu       sync.Mutex
	failures []error
}

func startTraffic(t *testing.T, addr string, clients int, options ...grpc.DialOption) *traffic {
	tr := &traffic{router: load.NewRouter(addr, 10*time.Millisecond)}
	dialer := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return tr.router.Dial(ctx) })
	for range clients {
		c := dial(t, addr, append(options, dialer, grpc.WithStatsHandler(tr))...)
		for range 4 {
			tr.callers.Go(func() { tr.call(t.Context(), c) })
		}
	}
	t.Cleanup(tr.callers.Wait)
	testkit.Until(t, "the load runs", func() bool { return tr.ok.Load() >= int64(8*clients) })
	return tr
}

// call goes on until the router sends the client elsewhere, or a call fails.
func (tr *traffic) call(ctx context.Context, c client) {
	for {
		err := c.call(ctx)
		if err != nil {
			if !strings.Contains(err.Error(), load.ErrUnrouted.Error()) {
				tr.fail(err)
			}
			return
		}
		tr.ok.Add(1)
	}
}

func (tr *traffic) fail(err error) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.failures = append(tr.failures, err)
}

// HandleRPC catches what grpc-go hides even with retries off: it sends a stream again if the server refused it.
func (tr *traffic) HandleRPC(_ context.Context, s stats.RPCStats) {
	if end, ok := s.(*stats.End); ok && strings.Contains(status.Convert(end.Error).Message(), "the stream is rejected") {
		tr.fail(end.Error)
	}
}

// noStats is all of a stats.Handler but HandleRPC.
type noStats struct{}

func (noStats) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (noStats) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (noStats) HandleConn(context.Context, stats.ConnStats)                       {}

func TestNoCallFailsAcrossAStop(t *testing.T) {
	t.Parallel()
	rounds := 1
	if testkit.Soak() {
		rounds = 5
	}
	const clients = 4
	serverTLS, clientTLS := secure()
	for name, c := range map[string]struct {
		delay, lag time.Duration
		tls        bool
	}{
		"routing inside the delay":      {2 * time.Second, 500 * time.Millisecond, false},
		"routing past the delay":        {100 * time.Millisecond, 3500 * time.Millisecond, false},
		"TLS, routing inside the delay": {2 * time.Second, 500 * time.Millisecond, true},
		"TLS, routing past the delay":   {100 * time.Millisecond, 3500 * time.Millisecond, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for range rounds {
				var dialOptions []grpc.DialOption
				a := start(t, handlers{}, delay(c.delay), configured(func(o *fxgrpc.Options) {
					o.QuietPeriod = 2 * time.Second // a busy machine may hold every client back for one
					if c.tls {
						o.Credentials, dialOptions = serverTLS, []grpc.DialOption{grpc.WithTransportCredentials(clientTLS)}
					}
				}))
				tr := startTraffic(t, a.server.Addr().String(), clients, dialOptions...)
				began, stopped := time.Now(), a.beginStop()
				time.Sleep(c.lag)
				tr.router.Unroute()
				routed := time.Since(began)
				tr.callers.Wait()
				a.wantClean(stopped)

				t.Logf("%d calls on %d connections, %d during the stop", tr.ok.Load(), tr.router.Opened(), a.tally().Finished)
				if len(tr.failures) > 0 || a.tally().Finished == 0 {
					t.Errorf("%d calls finished during the stop, and these failed: %v", a.tally().Finished, tr.failures)
				}
				most := clients // and one more for each time that they are sent away: after 0, 1, 2, 4... seconds
				for since := time.Duration(0); c.delay+since < routed; since = max(2*since, time.Second) {
					most += clients
				}
				if tr.router.Opened() > most {
					t.Errorf("%d connections were opened, want at most %d", tr.router.Opened(), most)
				}
			}
		})
	}
}

func TestProbersDoNotKeepTheListenerOpen(t *testing.T) {
	t.Parallel()
	a := start(t, handlers{}, delay(100*time.Millisecond))
	stopped := a.beginStop()
	testkit.Until(t, "the listener closes", func() bool {
		prober := a.dial()
		defer prober.Close()
		return prober.check(t.Context(), "liveness") != "SERVING"
	})
	a.wantClean(stopped)
}

var patientWithStreams = configured(func(o *fxgrpc.Options) { o.StreamGrace = time.Hour })

func TestStreamsAreToldAndAwaitedBeforePoolsClose(t *testing.T) {
	t.Parallel()
	g, poolClosed := newGate(t), make(chan struct{})
	a := start(t, handlers{stream: func(s duplex) error {
		_ = s.Send(&pb.StreamingOutputCallResponse{})
		<-fxgrpc.Draining(s.Context())
		_ = g.hold(s.Context())
		if event.Fired(poolClosed) || s.Context().Err() != nil {
			t.Error("the stream was not left to finish")
		}
		return s.Send(&pb.StreamingOutputCallResponse{})
	}}, delay(0), patientWithStreams, fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StopHook(func() { close(poolClosed) })) }))
	stream, err := a.dial().FullDuplexCall(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	_, first := stream.Recv()

	stopped := a.beginStop()
	testkit.Receive(t, g.entered)
	awaitRefusal(t, a)
	g.open()
	_, goodbye := stream.Recv()
	if _, end := stream.Recv(); first != nil || goodbye != nil || !errors.Is(end, io.EOF) {
		t.Errorf("got %v, %v and %v, want two messages and a clean end", first, goodbye, end)
	}
	if a.wantClean(stopped); a.tally() != (fxdrain.Tally{Finished: 1}) {
		t.Errorf("got %+v", a.tally())
	}
	if fxgrpc.Draining(t.Context()) != nil {
		t.Error("a context that is not a call's has a channel")
	}
}

func awaitRefusal(t *testing.T, a *app) {
	t.Helper()
	testkit.Until(t, "the listener closes", func() bool {
		conn, err := net.Dial("tcp", a.server.Addr().String())
		if err == nil {
			conn.Close()
		}
		return err != nil
	})
}

func TestASilentConnectionHoldsBackNoStopAndCostsNoCall(t *testing.T) {
	t.Parallel()
	// The silence outlasts the delay and the quiet period, so the others are told to leave late.
	a := start(t, handlers{}, delay(100*time.Millisecond), configured(func(o *fxgrpc.Options) {
		o.QuietPeriod, o.HandshakeGrace = 2*time.Second, 3*time.Second
	}))
	silent, err := net.Dial("tcp", a.server.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	tr := startTraffic(t, a.server.Addr().String(), 1)
	stopped := a.beginStop()
	testkit.Until(t, "the client comes back, or fails", func() bool {
		tr.mu.Lock()
		defer tr.mu.Unlock()
		return tr.router.Opened() > 1 || len(tr.failures) > 0
	})
	tr.router.Unroute()
	tr.callers.Wait()
	if a.wantClean(stopped); len(tr.failures) > 0 {
		t.Errorf("calls failed: %v", tr.failures)
	}
}

// grpc-go does not document the call from which conn.SetDeadline learns that a
// handshake is over. If this fails after an upgrade, look there.
func TestAConnectionInUseIsNotTakenForASilentOne(t *testing.T) {
	withAndWithoutTLS(t, func(t *testing.T, serverCreds, clientCreds credentials.TransportCredentials) {
		g := newGate(t)
		a := start(t, g.handlers(), delay(0), configured(func(o *fxgrpc.Options) { o.Credentials, o.HandshakeGrace = serverCreds, time.Millisecond }))
		client := a.dial(grpc.WithTransportCredentials(clientCreds))
		result := background(t.Context(), client.call)
		testkit.Receive(t, g.entered)
		stopped := a.beginStop()
		testkit.Until(t, "the client is told to leave, or cut off", func() bool { return client.GetState() != connectivity.Ready })
		g.open()
		if err := testkit.Receive(t, result); err != nil {
			t.Errorf("the call was cut: %v", err)
		}
		a.wantClean(stopped)
	})
}

func TestReflectionWorksAndDoesNotHoldTheStop(t *testing.T) {
	t.Parallel()
	a := start(t, handlers{}, delay(0), fx.Invoke(func(s *fxgrpc.Server) { reflection.Register(s) }))
	stream, err := reflectionpb.NewServerReflectionClient(a.dial()).ServerReflectionInfo(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	_ = stream.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}})
	if list, err := stream.Recv(); !strings.Contains(list.String(), serviceName) || !strings.Contains(list.String(), "grpc.health.v1.Health") {
		t.Errorf("got %v, %v", list, err)
	}
	a.wantClean(a.beginStop())
}
