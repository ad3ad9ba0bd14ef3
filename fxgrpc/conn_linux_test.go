package fxgrpc_test

import (
	"context"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// slowLink reads about 500 KB a second.
type slowLink struct{ net.Conn }

func (s slowLink) Read(b []byte) (int, error) {
	time.Sleep(20 * time.Millisecond)
	return s.Conn.Read(b[:min(len(b), 10_000)])
}

// download begins a call whose response only the link can hold back.
func download(a *app, size int32, creds credentials.TransportCredentials, link func(net.Conn) net.Conn) (client, <-chan error) {
	c := a.dial(grpc.WithTransportCredentials(creds), grpc.WithStaticStreamWindowSize(2*size), grpc.WithStaticConnWindowSize(2*size),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
			if err != nil {
				return nil, err
			}
			return link(conn), conn.(*net.TCPConn).SetReadBuffer(64 << 10)
		}))
	return c, background(a.t.Context(), func(ctx context.Context) error {
		// Over its limit, the client would reset the stream as soon as it had read the message's length.
		_, err := c.UnaryCall(ctx, &pb.SimpleRequest{ResponseSize: size}, grpc.MaxCallRecvMsgSize(2*int(size)))
		return err
	})
}

func TestASlowClientGetsItsWholeResponse(t *testing.T) {
	withAndWithoutTLS(t, func(t *testing.T, serverCreds, clientCreds credentials.TransportCredentials) {
		g := newGate(t)
		a := start(t, g.handlers(), delay(0), configured(func(o *fxgrpc.Options) { o.Credentials = serverCreds }))
		c, result := download(a, 1_500_000, clientCreds, func(conn net.Conn) net.Conn { return slowLink{conn} })
		testkit.Receive(t, g.entered)
		stopped := a.beginStop()
		// Once the client has acted on the first GOAWAY, the final one is on its way.
		testkit.Until(t, "the client is told to leave", func() bool { return c.GetState() != connectivity.Ready })
		g.open()
		if err := testkit.Receive(t, result); err != nil {
			t.Error(err)
		}
		a.wantClean(stopped)
	})
}

// stalledLink reads nothing between two events.
type stalledLink struct {
	net.Conn
	from, until <-chan struct{}
}

func (s stalledLink) Read(b []byte) (int, error) {
	if event.Fired(s.from) {
		<-s.until
	}
	return s.Conn.Read(b)
}

func TestAResponseThatItsClientNeverReadsFailsTheStop(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	// By this work deadline grpc-go has closed the connection, and only the kernel has the response.
	a := start(t, g.handlers(), budget(fxdrain.Options{Timeout: 37 * time.Second, Reserve: 30 * time.Second}),
		configured(func(o *fxgrpc.Options) { o.WriteStallTimeout = -1 }))
	download(a, 500_000, insecure.NewCredentials(), func(conn net.Conn) net.Conn { return stalledLink{conn, g.opened, t.Context().Done()} })
	testkit.Receive(t, g.entered)
	g.open()
	wantError(t, testkit.Receive(t, a.beginStop()), "had not left were closed (1)")
}

func TestAClientThatStopsReadingIsDroppedAtTheStallTimeout(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	a := start(t, g.handlers(), delay(0), configured(func(o *fxgrpc.Options) { o.WriteStallTimeout = 300 * time.Millisecond }))
	download(a, 16<<20, insecure.NewCredentials(), func(conn net.Conn) net.Conn { return stalledLink{conn, g.opened, t.Context().Done()} })
	testkit.Receive(t, g.entered)
	g.open()
	a.awaitLimit("GRPC_WRITE_STALL_TIMEOUT")
	a.wantClean(a.beginStop())
}

// spyListener hands a test the connections that it accepts.
type spyListener struct {
	net.Listener
	accepted chan *net.TCPConn
}

func (l spyListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.accepted <- conn.(*net.TCPConn)
	}
	return conn, err
}

// With TCP_USER_TIMEOUT, the kernel ends a quiet connection for one lost keepalive probe,
// whatever grpc.KeepaliveParams allows. To lose real packets would take root.
func TestTheKernelIsLeftToRideOutLostPackets(t *testing.T) {
	t.Parallel()
	spy := spyListener{listen(t), make(chan *net.TCPConn, 1)}
	a := start(t, handlers{}, configured(func(o *fxgrpc.Options) { o.Listener = spy }))
	if err := a.dial().call(t.Context()); err != nil {
		t.Fatal(err)
	}
	raw, _ := testkit.Receive(t, spy.accepted).SyscallConn()
	_ = raw.Control(func(fd uintptr) {
		ms, _ := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT)
		if probing, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_KEEPALIVE); ms != 0 || probing == 0 {
			t.Errorf("the user timeout is %d ms, and keepalive is %d (error: %v)", ms, probing, err)
		}
	})
}

// laggingListener accepts only once the stop has begun, and then slowly.
type laggingListener struct {
	*net.TCPListener
	stopping chan struct{}
}

func (l laggingListener) Accept() (net.Conn, error) {
	<-l.stopping
	time.Sleep(100 * time.Millisecond)
	return l.TCPListener.Accept()
}

func TestTheBacklogIsServedBeforeTheListenerCloses(t *testing.T) {
	t.Parallel()
	l := laggingListener{listen(t).(*net.TCPListener), make(chan struct{})}
	a := start(t, handlers{}, delay(time.Millisecond), configured(func(o *fxgrpc.Options) { o.Listener, o.QuietPeriod = l, 0 }))
	var waiting []net.Conn
	for range 3 {
		waiting = append(waiting, greet(t, a))
	}
	stopped := a.beginStop()
	close(l.stopping)
	for _, conn := range waiting {
		if _, err := conn.Read(make([]byte, 1)); err != nil {
			t.Errorf("a client in the backlog was not served: %v", err)
		}
		_ = conn.Close()
	}
	a.wantClean(stopped)
}
