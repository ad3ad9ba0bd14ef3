package fxgrpc_test

import (
	"context"
	"crypto/tls"
	"flag"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "24") // most tests wait for a timeout, not for a core
	goleak.VerifyTestMain(m)
}

const (
	serviceName  = "grpc.testing.TestService"
	unaryMethod  = pb.TestService_UnaryCall_FullMethodName
	streamMethod = pb.TestService_FullDuplexCall_FullMethodName
)

type duplex = pb.TestService_FullDuplexCallServer

// handlers is a service made of a test's functions.
type handlers struct {
	pb.UnimplementedTestServiceServer

	unary  func(context.Context) error
	stream func(duplex) error
}

func (h handlers) UnaryCall(ctx context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	if h.unary != nil {
		if err := h.unary(ctx); err != nil {
			return nil, err
		}
	}
	return &pb.SimpleResponse{Payload: &pb.Payload{Body: make([]byte, req.GetResponseSize())}}, nil
}

func (h handlers) FullDuplexCall(stream duplex) error { return h.stream(stream) }

// app is a service under test.
type app struct {
	*fx.App
	t      *testing.T
	server *fxgrpc.Server
	seq    *fxdrain.Sequence
	logs   *observer.ObservedLogs
}

// build makes an app without fxhealth.
func build(t *testing.T, h handlers, options ...fx.Option) *app {
	core, logs := observer.New(zap.InfoLevel)
	a := &app{t: t, logs: logs}
	a.App = fx.New(fx.NopLogger, fx.Supply(zap.New(core)), fxdrain.Module, fxgrpc.Module, draintest.Option,
		fx.Invoke(func(s *fxgrpc.Server) { pb.RegisterTestServiceServer(s, h) }),
		fx.Populate(&a.server, &a.seq), fx.Options(options...))
	return a
}

func start(t *testing.T, h handlers, options ...fx.Option) *app {
	t.Helper()
	return build(t, h, append(options, fxhealth.Module)...).start()
}

func (a *app) start() *app {
	a.t.Helper()
	if err := a.Start(context.Background()); err != nil {
		a.t.Fatal(err)
	}
	a.t.Cleanup(func() { _ = a.Stop(context.Background()) })
	return a
}

func configured(edit func(*fxgrpc.Options)) fx.Option {
	return fx.Decorate(func(o fxgrpc.Options) fxgrpc.Options { edit(&o); return o })
}

func budget(o fxdrain.Options) fx.Option {
	return fx.Decorate(func(fxdrain.Options) fxdrain.Options { return o })
}

// delay leaves so much time after it that a busy machine cannot use it up.
func delay(d time.Duration) fx.Option {
	return budget(fxdrain.Options{Delay: d, Timeout: 3 * testkit.Patience})
}

// beginStop returns once the stop has begun.
func (a *app) beginStop() <-chan error {
	stopped := make(chan error, 1)
	go func() { stopped <- a.Stop(context.Background()) }()
	testkit.Receive(a.t, a.seq.Draining())
	return stopped
}

func (a *app) wantClean(stopped <-chan error) {
	a.t.Helper()
	if err := testkit.Receive(a.t, stopped); err != nil {
		a.t.Errorf("the stop failed: %v", err)
	}
}

func (a *app) tally() fxdrain.Tally {
	report, _ := a.seq.Report()
	return report.Tallies["calls"]
}

// client is a real grpc-go client with retries off.
type client struct {
	*grpc.ClientConn
	pb.TestServiceClient
	health healthpb.HealthClient
}

func dial(t *testing.T, addr string, options ...grpc.DialOption) client {
	t.Helper()
	conn, err := grpc.NewClient("passthrough:///"+addr,
		append([]grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDisableRetry()}, options...)...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return client{conn, pb.NewTestServiceClient(conn), healthpb.NewHealthClient(conn)}
}

func (a *app) dial(options ...grpc.DialOption) client {
	return dial(a.t, a.server.Addr().String(), options...)
}

func (c client) call(ctx context.Context) error {
	_, err := c.UnaryCall(ctx, &pb.SimpleRequest{})
	return err
}

// stream opens one and returns its status.
func (c client) stream(ctx context.Context) error {
	s, err := c.FullDuplexCall(ctx)
	if err == nil {
		_, err = s.Recv()
	}
	return err
}

func (c client) check(ctx context.Context, name string) string {
	resp, err := c.health.Check(ctx, &healthpb.HealthCheckRequest{Service: name})
	if err != nil {
		return status.Code(err).String()
	}
	return resp.GetStatus().String()
}

func background(ctx context.Context, call func(context.Context) error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call(ctx) }()
	return result
}

// gate holds handlers until it opens, whatever their contexts say.
type gate struct {
	entered chan context.Context
	opened  chan struct{}
	open    func()
}

func newGate(t *testing.T) *gate {
	g := &gate{entered: make(chan context.Context, 16), opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	context.AfterFunc(t.Context(), g.open)
	return g
}

func (g *gate) hold(ctx context.Context) error {
	g.entered <- ctx
	<-g.opened
	return nil
}

func (g *gate) handlers() handlers {
	return handlers{unary: g.hold, stream: func(s duplex) error { return g.hold(s.Context()) }}
}

const stuckMethod = "/test.Stuck/Call"

// stuckService holds the calls of stuckMethod before their requests are read. So
// however late its handler is scheduled, a call that has timed out is held too.
func (g *gate) stuckService() fx.Option {
	hold := func(_ any, ctx context.Context, _ func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		return &pb.Empty{}, g.hold(ctx)
	}
	return fx.Invoke(func(s *fxgrpc.Server) {
		s.RegisterService(&grpc.ServiceDesc{ServiceName: "test.Stuck", Methods: []grpc.MethodDesc{{MethodName: "Call", Handler: hold}}}, nil)
	})
}

func (c client) callStuck(ctx context.Context) error {
	return c.Invoke(ctx, stuckMethod, &pb.Empty{}, &pb.Empty{})
}

func wantCode(t *testing.T, err error, want codes.Code) {
	t.Helper()
	if status.Code(err) != want {
		t.Errorf("got %v, want %v", err, want)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want an error with %q", err, part)
		}
	}
}

// secure returns a server's credentials, and those of a client that trusts it.
var secure = sync.OnceValues(func() (server, client credentials.TransportCredentials) {
	donor := httptest.NewTLSServer(http.NotFoundHandler())
	defer donor.Close()
	roots := donor.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
	return credentials.NewTLS(&tls.Config{Certificates: donor.TLS.Certificates}), credentials.NewClientTLSFromCert(roots, "")
})

func withAndWithoutTLS(t *testing.T, test func(t *testing.T, serverCreds, clientCreds credentials.TransportCredentials)) {
	t.Parallel()
	serverTLS, clientTLS := secure()
	t.Run("plain", func(t *testing.T) { t.Parallel(); test(t, nil, insecure.NewCredentials()) })
	t.Run("TLS", func(t *testing.T) { t.Parallel(); test(t, serverTLS, clientTLS) })
}

// awaitLimit waits for the record that names a setting, and wants no second one.
func (a *app) awaitLimit(setting string) {
	a.t.Helper()
	records := func() int { return a.logs.FilterField(zap.String("setting", setting)).Len() }
	if testkit.Until(a.t, "the log names "+setting, func() bool { return records() > 0 }); records() != 1 {
		a.t.Errorf("%d records name %s", records(), setting)
	}
}
