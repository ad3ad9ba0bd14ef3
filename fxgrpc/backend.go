package fxgrpc

import (
	"context"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
)

// backend is one grpc.Server and its connections. GracefulStop, the only way to have
// grpc-go send its GOAWAYs, also closes the server's listener. So a backend has no socket
// of its own: it is handed its connections, and can retire while the port stays open.
type backend struct {
	server   *grpc.Server
	calls    *calls
	health   *health
	arrivals *arrivals // nil unless this is the late backend
	handoff  handoff
	// retiring is closed as the GOAWAYs go out, and retired once grpc-go has done with every connection.
	retiring, retired chan struct{}
	retiringSince     time.Time // set before retiring is closed
	// These end when the stop has no more time to wait for handshakes, and for first calls.
	handshakes, firstCalls       context.Context
	endHandshakes, endFirstCalls context.CancelFunc

	open   sync.WaitGroup // counts conns
	mu     sync.Mutex
	conns  map[*conn]struct{}
	sealed bool // it adopts no more
}

func newBackend(c *calls, ready readiness, a *arrivals, options []grpc.ServerOption) *backend {
	b := &backend{
		calls: c, arrivals: a, conns: map[*conn]struct{}{},
		handoff:  handoff{conns: make(chan net.Conn), closed: make(chan struct{})},
		retiring: make(chan struct{}), retired: make(chan struct{}),
	}
	b.handshakes, b.endHandshakes = context.WithCancel(context.Background())
	b.firstCalls, b.endFirstCalls = context.WithCancel(context.Background())
	b.server = grpc.NewServer(append([]grpc.ServerOption{grpc.ChainStreamInterceptor(b.interceptStream)}, options...)...)
	b.health = &health{ready: ready, services: c.services, arrivals: a, retiring: b.retiring}
	b.health.register(b.server)
	return b
}

// register puts the guard around each unary method, where it is outside every
// interceptor and the decoding of the request.
func (b *backend) register(desc *grpc.ServiceDesc, impl any) {
	guarded := *desc
	guarded.Methods = slices.Clone(desc.Methods)
	for i, unary := range desc.Methods {
		m := b.calls.method(fullName(desc, unary.MethodName))
		guarded.Methods[i].Handler = func(impl any, ctx context.Context, decode func(any) error, chain grpc.UnaryServerInterceptor) (any, error) {
			b.arrivals.noteCall(ctx)
			var reply any
			err := b.calls.run(ctx, m, nil, func(ctx context.Context) (err error) {
				reply, err = unary.Handler(impl, ctx, decode, chain)
				return err
			})
			if err != nil {
				return nil, err // the handler may still be running, and own reply
			}
			return reply, nil
		}
	}
	b.server.RegisterService(&guarded, impl)
}

// interceptStream puts the guard around each stream. It is the first of the chain.
func (b *backend) interceptStream(impl any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
	if info.FullMethod == watchMethod {
		return b.health.serveWatch(stream)
	}
	b.arrivals.noteCall(stream.Context())
	// Tools keep a reflection stream open for good. It holds no work, so it need not hold the stop.
	var dismiss <-chan struct{}
	if strings.HasPrefix(info.FullMethod, "/grpc.reflection.") {
		dismiss = b.retiring
	}
	return b.calls.run(stream.Context(), b.calls.method(info.FullMethod), dismiss, func(ctx context.Context) error {
		return next(impl, contextStream{stream, ctx})
	})
}

// contextStream is a stream with another context.
type contextStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s contextStream) Context() context.Context { return s.ctx }

// serve returns once the backend has retired.
func (b *backend) serve(addr net.Addr) {
	b.handoff.addr = addr
	_ = b.server.Serve(&b.handoff) // a handoff fails only when retire closes it
}

// adopt serves a connection, unless the backend has begun to retire.
func (b *backend) adopt(accepted net.Conn) bool {
	c := b.track(accepted)
	if c == nil {
		return false
	}
	select {
	case b.handoff.conns <- c:
	case <-b.handoff.closed: // retire has given up on it, and aborted it
	}
	return true
}

// track wraps a connection and adds it to the backend, or returns nil if that is sealed.
func (b *backend) track(accepted net.Conn) *conn {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.sealed {
		return nil
	}
	c := newConn(accepted, b.calls.draining, b.forget)
	b.conns[c] = struct{}{}
	b.open.Add(1)
	return c
}

func (b *backend) forget(c *conn) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.conns, c)
	b.open.Done()
}

// seal stops the backend from adopting connections, and returns those that it has.
func (b *backend) seal() []*conn {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sealed = true
	return slices.Collect(maps.Keys(b.conns))
}

// limitWaits has retire give up on handshakes after d. It gives up on first calls
// later, so that a handshake that ends at the last moment has time for one.
func (b *backend) limitWaits(d time.Duration) (stop func()) {
	handshakes := time.AfterFunc(d, b.endHandshakes)
	firstCalls := time.AfterFunc(d+min(firstUse, d/2), b.endFirstCalls)
	return func() { handshakes.Stop(); firstCalls.Stop() }
}

// retire tells every client to leave, and returns once all connections have closed.
// grpc-go sends a GOAWAY that refuses nothing, and the final one once the client has settled.
//
// Handshakes come first, for at most grace, and then first calls. GracefulStop would drop a
// connection that it had not begun on, and would hold back every GOAWAY for a silent one.
func (b *backend) retire(grace time.Duration) {
	handshakes, cancel := context.WithTimeout(b.handshakes, grace)
	defer cancel()
	conns := b.seal()
	for _, c := range conns {
		c.awaitHandshake(handshakes)
	}
	for _, c := range conns {
		c.awaitFirstUse(b.firstCalls)
	}
	b.retiringSince = time.Now()
	close(b.retiring)
	b.server.GracefulStop()
	close(b.retired)
	b.open.Wait()
}

// abort closes every connection at once, and says how many may have had more to send.
func (b *backend) abort() (cut int) {
	for _, c := range b.seal() {
		if c.mayOweResponse() {
			cut++
		}
		c.abort()
	}
	return cut
}

// handoff is the listener of a backend's grpc.Server. It yields what adopt sends it.
type handoff struct {
	addr   net.Addr
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func (h *handoff) Addr() net.Addr { return h.addr }

func (h *handoff) Accept() (net.Conn, error) {
	select {
	case c := <-h.conns:
		return c, nil
	case <-h.closed:
		return nil, net.ErrClosed
	}
}

func (h *handoff) Close() error {
	h.once.Do(func() { close(h.closed) })
	return nil
}
