package fxgrpc_test

import (
	"context"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	_ "google.golang.org/grpc/health" // the client's half of healthCheckConfig
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/load"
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
	a := start(t, handlers{stream: func(s duplex) error { entered <- true; <-s.Context().Done(); return s.Context().Err() }},
		budget(fxdrain.Options{Timeout: testkit.Patience / 2}))
	result := background(t.Context(), a.dial().stream)
	testkit.Receive(t, entered)
	a.wantClean(a.beginStop())
	wantCode(t, testkit.Receive(t, result), codes.Unavailable)
	a.awaitLimit("GRPC_STREAM_GRACE")
}

func TestAClientThatNeverSendsItsRequestFailsNoStop(t *testing.T) {
	t.Parallel()
	a := start(t, handlers{}, budget(fxdrain.Options{Timeout: 38 * time.Second, Reserve: 30 * time.Second}))
	c := a.dial()
	stalled, err := c.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true}, unaryMethod)
	if err != nil {
		t.Fatal(err)
	}
	wantCode(t, c.call(t.Context()), codes.OK) // so the server has the call before it
	a.wantClean(a.beginStop())
	if wantCode(t, stalled.RecvMsg(new(pb.SimpleResponse)), codes.Unavailable); a.logs.FilterMessageSnippet("never finished its request").Len() != 1 {
		t.Errorf("logged %v", a.logs.All())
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
