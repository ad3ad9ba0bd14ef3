package fxgrpc_test

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/socket"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// listen opens a plain TCP socket, as systemd does. net.Listen's is multipath, which socket.Quiesce cannot harm.
func listen(t *testing.T) net.Listener {
	l, err := socket.Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func TestMistakesFailTheStartAndNameTheirFix(t *testing.T) {
	t.Parallel()
	taken := listen(t).Addr().String()
	_, port, _ := net.SplitHostPort(taken)
	for want, option := range map[string]fx.Option{
		"set GRPC_ADDR to a free port":     configured(func(o *fxgrpc.Options) { o.Addr = taken }),
		`cannot listen on ":` + port:       configured(func(o *fxgrpc.Options) { o.Addr = port }),
		"FileDescriptorName=grpc":          configured(func(o *fxgrpc.Options) { o.Addr = "systemd:grpc" }),
		"(GRPC_CALL_TIMEOUT) is 30ns":      configured(func(o *fxgrpc.Options) { o.CallTimeout = 30 }),
		"(GRPC_QUIET_PERIOD) is negative":  configured(func(o *fxgrpc.Options) { o.QuietPeriod = -time.Second }),
		"(GRPC_HANDSHAKE_GRACE) cannot be": configured(func(o *fxgrpc.Options) { o.HandshakeGrace = -1 }),
		"UnaryInterceptors holds a nil":    configured(func(o *fxgrpc.Options) { o.UnaryInterceptors = append(o.UnaryInterceptors, nil) }),
		"StreamInterceptors holds a nil":   configured(func(o *fxgrpc.Options) { o.StreamInterceptors = append(o.StreamInterceptors, nil) }),
		"ServerOptions holds a nil":        configured(func(o *fxgrpc.Options) { o.ServerOptions = append(o.ServerOptions, nil) }),
		"move it to Options.StreamInterceptors": configured(func(o *fxgrpc.Options) {
			o.ServerOptions = []grpc.ServerOption{grpc.StreamInterceptor(func(any, grpc.ServerStream, *grpc.StreamServerInfo, grpc.StreamHandler) error { return nil })}
		}),
		"put them in Options.Credentials": configured(func(o *fxgrpc.Options) {
			server, _ := secure()
			o.ServerOptions = []grpc.ServerOption{grpc.Creds(server)}
		}),
		"(GRPC_STREAM_GRACE) is negative": configured(func(o *fxgrpc.Options) { o.StreamGrace = -time.Second }),
		"already registered":              fx.Invoke(func(s *fxgrpc.Server) { pb.RegisterTestServiceServer(s, handlers{}) }),
		"give fxhealth a check":           fx.Invoke(func(s *fxgrpc.Server) { healthpb.RegisterHealthServer(s, health.NewServer()) }),
		"string does not implement":       fx.Invoke(func(s *fxgrpc.Server) { s.RegisterService(&pb.ReconnectService_ServiceDesc, "tea") }),
		"register it in an fx.Invoke": fx.Module("late", fxdrain.In(fxdrain.Readiness), fx.Invoke(func(lc fx.Lifecycle, s *fxgrpc.Server) {
			lc.Append(fx.StartHook(func() { pb.RegisterReconnectServiceServer(s, pb.UnimplementedReconnectServiceServer{}) }))
		})),
	} {
		wantError(t, build(t, handlers{}, option).Start(t.Context()), want)
	}
}

func TestOptionsComeFromTheEnvironment(t *testing.T) {
	_, port, _ := net.SplitHostPort(testkit.FreeAddr(t))
	t.Setenv("GRPC_ADDR", " "+port+"\n")
	t.Setenv("GRPC_MAX_IN_FLIGHT", "7")
	t.Setenv("GRPC_QUIET_PERIOD", "0s")
	var o fxgrpc.Options
	if err := fx.New(fx.NopLogger, fxdrain.Module, fxgrpc.Module, fx.Populate(&o)).Err(); err != nil {
		t.Fatal(err)
	}
	if o.Addr != port || o.MaxInFlight != 7 || o.QuietPeriod != 0 || o.CallTimeout != 25*time.Second {
		t.Errorf("got %+v", o)
	}
	t.Setenv("GRPC_CALL_TIMEOUT", "30")
	wantError(t, build(t, handlers{}).Err(), "GRPC_CALL_TIMEOUT", "with a unit")
}

func TestASoundAppDrawsNoWarning(t *testing.T) {
	t.Parallel()
	if warnings := build(t, handlers{}, fxhealth.Module).start().logs.FilterLevelExact(zap.WarnLevel).All(); len(warnings) > 0 {
		t.Errorf("a sound app got %v", warnings)
	}
}

func TestTheSuppliedListenerIsClosedIfTheStartFailsFirst(t *testing.T) {
	t.Parallel()
	l := listen(t)
	a := build(t, handlers{}, configured(func(o *fxgrpc.Options) {
		o.Listener, o.ServerOptions = l, []grpc.ServerOption{grpc.NumStreamWorkers(2)} // the leak check sees those
	}), fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StartHook(func() error { return errors.New("no database") })) }))
	wantError(t, a.Start(t.Context()), "no database")
	if err := l.Close(); !errors.Is(err, net.ErrClosed) || a.server.Addr() != nil {
		t.Errorf("closing it again gave %v", err)
	}
}

// starvedListener runs out of file descriptors once.
type starvedListener struct {
	net.Listener
	failed atomic.Bool
}

func (l *starvedListener) Accept() (net.Conn, error) {
	if !l.failed.Swap(true) {
		return nil, &net.OpError{Op: "accept", Err: os.NewSyscallError("accept", syscall.EMFILE)}
	}
	return l.Listener.Accept()
}

func TestOnlyALastingFailureOfTheListenerStopsTheApp(t *testing.T) {
	t.Parallel()
	l := &starvedListener{Listener: listen(t)}
	a := start(t, handlers{}, configured(func(o *fxgrpc.Options) { o.Listener = l }))
	wantCode(t, a.dial().call(t.Context()), codes.OK)
	l.Close()
	testkit.Receive(t, a.seq.Draining())
	wantError(t, a.Stop(t.Context()), "fxgrpc: the listener on")
}

// brokenListener is open, and cannot accept once broken is closed.
type brokenListener struct {
	net.Listener
	broken chan struct{}
}

func (l brokenListener) Accept() (net.Conn, error) {
	<-l.broken
	return nil, errors.ErrUnsupported
}

func TestAListenerThatHasFailedLeavesNoClientWaiting(t *testing.T) {
	t.Parallel()
	l := brokenListener{listen(t), make(chan struct{})}
	g := newGate(t)
	a := start(t, handlers{}, configured(func(o *fxgrpc.Options) { o.Listener = l }),
		fx.Module("before the drain", fxdrain.In(fxdrain.Readiness), fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StopHook(g.hold)) })),
		budget(fxdrain.Options{Timeout: time.Hour}))
	close(l.broken)
	awaitRefusal(t, a)
	g.open()
	wantError(t, a.Stop(t.Context()), "fxgrpc: the listener on")
}
