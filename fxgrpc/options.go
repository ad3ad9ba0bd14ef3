package fxgrpc

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// Options configures [Module]: the defaults, then the environment, then the
// app's fx.Decorate. Unless a field says otherwise, zero takes the default and
// a negative value lifts the limit.
type Options struct {
	// Addr is the host and port to listen on, a port alone, or "systemd:NAME" for
	// the socket with that FileDescriptorName. Default ":9090"; GRPC_ADDR.
	Addr string `env:"GRPC_ADDR"`
	// Listener is served in place of Addr, and closed by the stop or a failed start.
	Listener net.Listener `env:"-"`

	// CallTimeout is the deadline of a unary call whose client set none.
	// Default 25s; GRPC_CALL_TIMEOUT.
	CallTimeout time.Duration `env:"GRPC_CALL_TIMEOUT"`
	// WriteStallTimeout is how long a client may take nothing of what was sent to it
	// before its connection is closed. Default 20s; GRPC_WRITE_STALL_TIMEOUT.
	WriteStallTimeout time.Duration `env:"GRPC_WRITE_STALL_TIMEOUT"`
	// MaxInFlight limits the unary calls handled at once. Default 10,000; GRPC_MAX_IN_FLIGHT.
	MaxInFlight int `env:"GRPC_MAX_IN_FLIGHT"`
	// MaxStreams limits the streaming calls open at once. Default 10,000; GRPC_MAX_STREAMS.
	MaxStreams int `env:"GRPC_MAX_STREAMS"`
	// MaxConnections limits open connections. At the limit the oldest idle ones are closed to
	// make room. Default as for fxhttp, a little below the descriptor limit; GRPC_MAX_CONNECTIONS.
	MaxConnections int `env:"GRPC_MAX_CONNECTIONS"`
	// Adaptive refuses unary calls (ResourceExhausted) while a method's backend or the CPU is
	// overloaded, with no number to tune. MaxInFlight stays as a ceiling. Default true; GRPC_ADAPTIVE.
	Adaptive bool `env:"GRPC_ADAPTIVE"`

	// QuietPeriod keeps the listener open past the drain's delay, until no new
	// connection has brought a call for this long. Zero is no wait.
	// Default 1s; GRPC_QUIET_PERIOD.
	QuietPeriod time.Duration `env:"GRPC_QUIET_PERIOD" zero:"ok"`
	// StreamGrace is how long after their GOAWAY streams are cancelled. [Draining] tells
	// them within the first half of it. An upload that keeps moving is spared, and so is a stream
	// whose deadline comes before the work deadline. Zero is no wait. Default 5s; GRPC_STREAM_GRACE.
	StreamGrace time.Duration `env:"GRPC_STREAM_GRACE" zero:"ok"`
	// HandshakeGrace is how long a stop lets a connection take over
	// its handshake. It cannot be lifted. Default 5s; GRPC_HANDSHAKE_GRACE.
	HandshakeGrace time.Duration `env:"GRPC_HANDSHAKE_GRACE"`

	// Credentials secure the connections, as with credentials.NewTLS. Default none.
	Credentials credentials.TransportCredentials `env:"-"`
	// UnaryInterceptors and StreamInterceptors wrap every call but the health
	// service's; the first is outermost. They run inside the limits and the recovery.
	UnaryInterceptors  []grpc.UnaryServerInterceptor  `env:"-"`
	StreamInterceptors []grpc.StreamServerInterceptor `env:"-"`
	// ServerOptions are passed to grpc.NewServer, after those for the fields above.
	// grpc.Creds and grpc.StreamInterceptor among them fail the start: use those fields.
	ServerOptions []grpc.ServerOption `env:"-"`
}

func newOptions(seq *fxdrain.Sequence) (Options, error) {
	o, err := settings.FromEnv(Options{Adaptive: true, QuietPeriod: time.Second, StreamGrace: 5 * time.Second}.withDefaults())
	if seq.UnderTest() {
		o.Addr = serve.TestAddr
	}
	return o, err
}

func (o Options) withDefaults() Options {
	o.Addr = serve.HostPort(cmp.Or(o.Addr, ":9090"))
	o.CallTimeout = cmp.Or(o.CallTimeout, 25*time.Second)
	o.WriteStallTimeout = cmp.Or(o.WriteStallTimeout, 20*time.Second)
	o.MaxInFlight = cmp.Or(o.MaxInFlight, 10_000)
	o.MaxStreams = cmp.Or(o.MaxStreams, 10_000)
	o.HandshakeGrace = cmp.Or(o.HandshakeGrace, 5*time.Second)
	return o
}

func (o Options) validate() error {
	var errs []error
	check := func(ok bool, problem string) {
		if !ok {
			errs = append(errs, errors.New("fxgrpc: Options."+problem))
		}
	}
	check(o.QuietPeriod >= 0, "QuietPeriod (GRPC_QUIET_PERIOD) is negative: use 0s for no wait")
	check(o.StreamGrace >= 0, "StreamGrace (GRPC_STREAM_GRACE) is negative: use 0s for no wait")
	check(o.MaxConnections < serve.DescriptorLimit(),
		fmt.Sprintf("MaxConnections (GRPC_MAX_CONNECTIONS) must be below the process's limit of %d descriptors: unset it, or raise ulimit -n", serve.DescriptorLimit()))
	check(o.HandshakeGrace > 0, "HandshakeGrace (GRPC_HANDSHAKE_GRACE) cannot be lifted: use a positive duration")
	check(!slices.ContainsFunc(o.UnaryInterceptors, func(i grpc.UnaryServerInterceptor) bool { return i == nil }), "UnaryInterceptors holds a nil function")
	check(!slices.ContainsFunc(o.StreamInterceptors, func(i grpc.StreamServerInterceptor) bool { return i == nil }), "StreamInterceptors holds a nil function")
	check(!slices.ContainsFunc(o.ServerOptions, func(s grpc.ServerOption) bool { return s == nil }), "ServerOptions holds a nil option")
	check(len(errs) > 0 || !o.replacesCredentials(), "ServerOptions holds grpc.Creds, with which a stop could refuse calls: put them in Options.Credentials")
	check(len(errs) > 0 || !o.hasLoneStreamInterceptor(), "ServerOptions holds grpc.StreamInterceptor, whose panic would end the process: move it to Options.StreamInterceptors")
	return errors.Join(append(errs, settings.CheckUnits("fxgrpc: Options", o))...)
}

// serverOptions returns all that the app has set, as grpc-go takes it.
func (o Options) serverOptions() []grpc.ServerOption {
	return append([]grpc.ServerOption{
		grpc.Creds(settling(o.Credentials)),
		// By default grpc-go hangs up on a client that pings an idle connection, or more often
		// than every five minutes. Clients behind a NAT or a balancer commonly do both.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 500 * time.Millisecond, PermitWithoutStream: true}),
		grpc.ChainUnaryInterceptor(o.UnaryInterceptors...),
		grpc.ChainStreamInterceptor(o.StreamInterceptors...),
	}, o.ServerOptions...)
}

// hasLoneStreamInterceptor says whether ServerOptions holds grpc.StreamInterceptor,
// which grpc-go runs before any chained one, and so before ours. Options are opaque,
// but grpc-go panics when it meets that one twice.
func (o Options) hasLoneStreamInterceptor() (found bool) {
	defer func() { found = recover() != nil }()
	grpc.NewServer(append(slices.Clone(o.ServerOptions), grpc.StreamInterceptor(nil))...).Stop()
	return false
}

// replacesCredentials says whether ServerOptions holds grpc.Creds, which would take the place
// of our wrapper. It gives a trial server a dead connection, and sees whose credentials get it.
func (o Options) replacesCredentials() bool {
	if len(o.ServerOptions) == 0 {
		return false
	}
	ours, l := &trialCredentials{TransportCredentials: settling(nil)}, newHandoff()
	trial := grpc.NewServer(append([]grpc.ServerOption{grpc.Creds(ours)}, o.ServerOptions...)...)
	dead, peer := net.Pipe()
	_ = peer.Close()
	closed := closeSignal{dead, serve.NewSignal()}
	go func() { _ = trial.Serve(l) }() // Stop waits for it
	l.send(closed)
	<-closed.signal
	trial.Stop()
	return !ours.asked
}

type trialCredentials struct {
	credentials.TransportCredentials
	asked bool
}

func (c *trialCredentials) ServerHandshake(net.Conn) (net.Conn, credentials.AuthInfo, error) {
	c.asked = true
	return nil, nil, io.EOF // grpc-go logs any other error
}

// closeSignal is a connection that tells when it is closed.
type closeSignal struct {
	net.Conn
	signal serve.Signal
}

func (c closeSignal) Close() error {
	c.signal.Send()
	return c.Conn.Close()
}
