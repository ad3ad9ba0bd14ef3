package fxgrpc_test

import (
	"context"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	_ "google.golang.org/grpc/health" // the client's half of healthCheckConfig
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/load"
	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestAClientThatWatchesHealthBehindOneAddressFailsNoCall(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	a := start(t, handlers{}, delay(time.Millisecond), pauseStop(g))
	tr := startTraffic(t, a.server.Addr().String(), 2,
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}`))
	stopped, before := a.beginStop(), tr.ok.Load()
	testkit.Until(t, "calls go on, or fail", func() bool {
		tr.mu.Lock()
		defer tr.mu.Unlock()
		return tr.ok.Load() > before+200 || len(tr.failures) > 0
	})
	tr.router.Unroute()
	g.open()
	tr.callers.Wait()
	if a.wantClean(stopped); len(tr.failures) > 0 || tr.router.Opened() != 2 {
		t.Errorf("2 clients opened %d connections, and these calls failed: %v", tr.router.Opened(), tr.failures)
	}
}

func TestStreamsLeaveOnceAndNotTogether(t *testing.T) {
	t.Parallel()
	const streams = 50
	var opened atomic.Int64
	g, left := newGate(t), make(chan time.Time, streams)
	a := start(t, handlers{stream: func(s duplex) error {
		opened.Add(1)
		<-fxgrpc.Draining(s.Context())
		if !event.Fired(g.opened) {
			t.Error("a stream was told to leave while routing still points here")
			return nil
		}
		left <- time.Now()
		return status.Error(codes.Unavailable, "call again")
	}}, delay(time.Millisecond), pauseStop(g))
	router := load.NewRouter(a.server.Addr().String(), 0)
	c := a.dial(grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return router.Dial(ctx) }))
	var clients sync.WaitGroup
	for range streams {
		clients.Go(func() {
			for status.Convert(c.stream(t.Context())).Message() == "call again" {
				continue
			}
		})
	}
	testkit.Until(t, "all are open", func() bool { return opened.Load() == streams })
	stopped := a.beginStop()
	wantCode(t, c.call(t.Context()), codes.OK)
	router.Unroute()
	began := time.Now()
	g.open()
	clients.Wait()
	if a.wantClean(stopped); opened.Load() != streams || len(left) != streams {
		t.Fatalf("%d streams were opened %d times", streams, opened.Load())
	}
	close(left)
	var times []time.Time
	for at := range left {
		times = append(times, at)
	}
	if took := slices.MaxFunc(times, time.Time.Compare).Sub(began); took < 900*time.Millisecond {
		t.Errorf("they all left within %v", took)
	}
}

func TestAStreamThatWatchesOnlyItsContextEndsAfterItsGrace(t *testing.T) {
	t.Parallel()
	entered := make(chan bool, 1)
	a := start(t, handlers{stream: func(s duplex) error { entered <- true; <-s.Context().Done(); return nil }},
		budget(fxdrain.Options{Timeout: testkit.Patience / 2}))
	result := background(t.Context(), a.dial().stream)
	testkit.Receive(t, entered)
	a.wantClean(a.beginStop())
	wantCode(t, testkit.Receive(t, result), codes.Unavailable) // and not the handler's OK, which would pass for a whole result
	a.awaitLimit("GRPC_STREAM_GRACE")
}

// shortStop gives up on slow clients after 4 s, and reaches the work deadline 4 s later.
var shortStop = budget(fxdrain.Options{Timeout: 38 * time.Second, Reserve: 30 * time.Second})

func TestAClientThatNeverSendsItsRequestFailsNoStop(t *testing.T) {
	t.Parallel()
	a := start(t, handlers{}, shortStop)
	c := a.dial()
	var stalled []grpc.ClientStream
	for _, method := range []string{unaryMethod, healthpb.Health_Check_FullMethodName, healthpb.Health_Watch_FullMethodName} {
		call, err := c.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true}, method)
		if err != nil {
			t.Fatal(err)
		}
		stalled = append(stalled, call)
	}
	wantCode(t, c.call(t.Context()), codes.OK) // so the server has the calls before it
	a.wantClean(a.beginStop())
	for _, call := range stalled {
		wantCode(t, call.RecvMsg(new(pb.SimpleResponse)), codes.Unavailable)
	}
	if a.logs.FilterMessageSnippet("never finished its request").Len() != 1 {
		t.Errorf("logged %v", a.logs.All())
	}
}

// slowUplink writes 10 KB a second, until its test ends.
type slowUplink struct {
	net.Conn
	t *testing.T
}

func (s slowUplink) Write(p []byte) (written int, err error) {
	for part := range slices.Chunk(p, 100) {
		serve.Await(s.t.Context(), time.After(10*time.Millisecond))
		n, err := s.Conn.Write(part)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

func TestAStopWaitsForARequestThatIsStillArriving(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := bufconn.Listen(1 << 20)
		a := build(t, handlers{}, configured(func(o *fxgrpc.Options) { o.Listener = l })).start()
		c := dial(t, "memory", grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			conn, err := l.DialContext(ctx)
			return slowUplink{conn, t}, err
		}))
		result := background(t.Context(), func(ctx context.Context) error { // it takes 15 s of the stop's 20
			_, err := c.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: make([]byte, 160_000)}})
			return err
		})
		time.Sleep(time.Second)
		stopped := a.beginStop()
		wantCode(t, testkit.Receive(t, result), codes.OK)
		a.wantClean(stopped)
	})
}

// Flow control holds back the rest of such a call, and its status too, so grpc-go never ends it.
func TestAClientThatHasStoppedReceivingFailsTheStopOnlyForAUnaryReply(t *testing.T) {
	t.Parallel()
	for name, unaryToo := range map[string]bool{"a stream": false, "a stream and a unary call": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const window = 64 << 10
			full := make(chan bool, 1)
			a := start(t, handlers{stream: func(s duplex) (err error) {
				for sent := 0; err == nil; sent += 1000 {
					if sent == 100_000 { // more than the window, and less than makes Send wait
						full <- true
					}
					err = s.Send(&pb.StreamingOutputCallResponse{Payload: &pb.Payload{Body: make([]byte, 1000)}})
				}
				return err
			}}, shortStop)
			c := a.dial(grpc.WithStaticStreamWindowSize(window))
			if _, err := c.FullDuplexCall(t.Context()); err != nil {
				t.Fatal(err)
			}
			testkit.Receive(t, full)
			wantCode(t, c.call(t.Context()), codes.OK) // a reply that has arrived is owed no more
			if !unaryToo {
				if a.wantClean(a.beginStop()); a.logs.FilterMessageSnippet("had yet to receive").Len() != 1 {
					t.Errorf("logged %v", a.logs.All())
				}
				return
			}
			unread, err := c.NewStream(t.Context(), &grpc.StreamDesc{}, unaryMethod)
			if err != nil {
				t.Fatal(err)
			}
			_ = unread.SendMsg(&pb.SimpleRequest{ResponseSize: 2 * window})
			_, _ = unread.Header()
			wantError(t, testkit.Receive(t, a.beginStop()), "had not left were closed (1)")
		})
	}
}

func TestAProberThatKeepsItsConnectionDoesNotKeepTheListenerOpen(t *testing.T) {
	t.Parallel()
	a := start(t, handlers{}, budget(fxdrain.Options{Delay: 100 * time.Millisecond, Timeout: time.Hour}))
	prober, stopped := a.dial(), a.beginStop()
	testkit.Until(t, "the listener closes", func() bool {
		time.Sleep(300 * time.Millisecond)
		return prober.check(t.Context(), "liveness") != "SERVING"
	})
	a.wantClean(stopped)
}

func TestAClientMayPingAnIdleConnection(t *testing.T) {
	t.Parallel()
	w := connect(t, start(t, handlers{}), insecure.NewCredentials())
	for range 4 { // grpc-go hangs up at the third strike
		time.Sleep(time.Second)
		_ = w.WritePing(false, [8]byte{})
		await[*http2.PingFrame](w)
	}
	_ = w.conn.Close()
}

func TestARequestThatIsTooLargeNamesItsSetting(t *testing.T) {
	t.Parallel()
	a := start(t, handlers{}, configured(func(o *fxgrpc.Options) { o.ServerOptions = []grpc.ServerOption{grpc.MaxRecvMsgSize(10)} }))
	c := a.dial()
	for range 3 {
		_, err := c.UnaryCall(t.Context(), &pb.SimpleRequest{Payload: &pb.Payload{Body: make([]byte, 100)}})
		wantCode(t, err, codes.ResourceExhausted)
	}
	a.awaitLimit("grpc.MaxRecvMsgSize")
}

func TestAStreamsMessageThatIsTooLargeNamesItsSetting(t *testing.T) {
	t.Parallel()
	a := start(t, handlers{stream: func(s duplex) error { _, err := s.Recv(); return err }},
		configured(func(o *fxgrpc.Options) { o.ServerOptions = []grpc.ServerOption{grpc.MaxRecvMsgSize(10)} }))
	stream, err := a.dial().FullDuplexCall(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	_ = stream.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: make([]byte, 100)}})
	_, err = stream.Recv()
	wantCode(t, err, codes.ResourceExhausted)
	a.awaitLimit("grpc.MaxRecvMsgSize")
}
