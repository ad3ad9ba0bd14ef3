package fxgrpc

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/frames"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// backend is one grpc.Server. GracefulStop, the only way to have grpc-go send its GOAWAYs,
// also closes the server's listener, and for good. So a backend has no socket of its own: it
// is handed its connections, and can retire while the port stays open for its successor.
type backend struct {
	server  *grpc.Server
	handoff *handoff
	calls   *calls
	health  *health
	streams *serve.Streams
	limits  *serve.LimitLog
	timers  serve.Timers

	streaming atomic.Int64              // how many of its streams have yet to get their status
	heard     atomic.Pointer[time.Time] // when part of a request last came, during the stop

	// These are set before told is closed.
	deadline time.Time     // the work deadline
	patience time.Duration // for a client that neither sends nor receives

	// These are closed in this order as it retires: when its clients have their GOAWAY, when
	// it waits no more for requests that have stopped halfway or streams that are not read, and when
	// grpc-go has done with it.
	told, overdue, retired chan struct{}

	// The rest is for the drain, and is kept only once the stop has begun.
	draining <-chan struct{}
	routing  *serve.Routing
	called   atomic.Bool // by a client that is no probe
	checked  sync.Map    // from *peer.Peer, of which grpc-go makes one for each connection, to its last health check
}

// newBackend returns a backend with the services that s has now. It needs s.mu.
func (s *Server) newBackend() *backend {
	b := &backend{
		handoff: newHandoff(), calls: s.calls, streams: serve.NewStreams(context.Background(), s.timers), limits: s.calls.limits, timers: s.timers,
		told: make(chan struct{}), overdue: make(chan struct{}), retired: make(chan struct{}), draining: s.seq.Draining(), routing: &s.routing,
	}
	b.server = grpc.NewServer(append([]grpc.ServerOption{grpc.ChainStreamInterceptor(b.interceptStream)}, s.opts.serverOptions()...)...)
	b.health = &health{ready: s.ready, services: s.calls.services, draining: b.draining, told: b.told, overdue: b.overdue, onCheck: b.noteCheck}
	b.health.register(b.server)
	for _, service := range s.services {
		b.register(service.desc, service.impl)
	}
	return b
}

// noteCall counts a call as a sign that routing still points here. Once its client has
// been told to leave, only a new connection can show that.
func (b *backend) noteCall() {
	if event.Fired(b.draining) && !event.Fired(b.told) {
		b.called.Store(true)
		b.routing.Note()
	}
}

// noteData is told of each piece of a request. grpc-go does not say which call a piece is
// for, so a request that is half sent is waited for while any is still arriving.
func (b *backend) noteData(uint32, []byte) {
	if event.Fired(b.draining) {
		b.heard.Store(new(time.Now()))
	}
}

func (b *backend) isReceiving() bool {
	heard := b.heard.Load()
	return heard != nil && time.Since(*heard) < b.patience
}

// probeInterval is less than any prober waits between two checks.
const probeInterval = 200 * time.Millisecond

// noteCheck counts a health check only if it is one of a quick series, as from a load test.
// A prober comes wherever routing points, and must not keep the listener open.
func (b *backend) noteCheck(ctx context.Context) {
	if event.Fired(b.draining) {
		p, _ := peer.FromContext(ctx)
		if last, ok := b.checked.Swap(p, time.Now()); ok && time.Since(last.(time.Time)) < probeInterval {
			b.noteCall()
		}
	}
}

// register puts the guard around each unary method, where it is outside every
// interceptor and the decoding of the request.
func (b *backend) register(desc *grpc.ServiceDesc, impl any) {
	guarded := *desc
	guarded.Methods = slices.Clone(desc.Methods)
	for i, unary := range desc.Methods {
		m := b.calls.method(fullName(desc, unary.MethodName))
		guarded.Methods[i].Handler = func(impl any, ctx context.Context, decode func(any) error, chain grpc.UnaryServerInterceptor) (any, error) {
			return b.serveUnary(ctx, m, decode, func(ctx context.Context, decode func(any) error) (any, error) {
				return unary.Handler(impl, ctx, decode, chain)
			})
		}
	}
	b.server.RegisterService(&guarded, impl)
}

func (b *backend) serveUnary(ctx context.Context, m *serve.Endpoint, decode func(any) error, handler func(context.Context, func(any) error) (any, error)) (any, error) {
	b.noteCall()
	var call struct {
		asked atomic.Bool
		reply any
	}
	mayGoOn := func() bool { return call.asked.Load() || b.isReceiving() }
	err := b.calls.run(withDraining(ctx, b.told), m, dismissal{at: b.overdue, unless: mayGoOn}, func(ctx context.Context) (err error) {
		call.reply, err = handler(ctx, func(request any) error {
			defer call.asked.Store(true)
			return b.warnIfTooLarge(m, decode(request))
		})
		return err
	})
	if errors.Is(err, errDismissed) {
		b.warnOfSilentClient(m)
	}
	if err != nil {
		return nil, err // the handler may still be running, and own reply
	}
	return call.reply, nil
}

func (b *backend) warnOfSilentClient(m *serve.Endpoint) {
	b.limits.Warn("the stop gave up on a client that never finished its request", "", m.Name, zap.String("method", m.Name))
}

// warnIfTooLarge returns err, which is from receiving a message.
func (b *backend) warnIfTooLarge(m *serve.Endpoint, err error) error {
	if status.Code(err) == codes.ResourceExhausted {
		b.limits.Warn("refused a call whose request is too large", "grpc.MaxRecvMsgSize", m.Name, zap.String("method", m.Name))
	}
	return err
}

// retire tells the clients of conns to leave, and returns once grpc-go has done with them.
// It sends a GOAWAY that refuses nothing, and the final one once the client has settled.
//
// Handshakes come first, and then first calls. GracefulStop would drop a connection that it
// had not begun on, and would hold back every GOAWAY for a silent one. Streams come last, or
// their clients would open them again on the same connections.
func (b *backend) retire(ctx context.Context, conns []*conn, handshakeGrace, streamGrace time.Duration) {
	firstCalls, cancel := serve.WithHalf(ctx)
	defer cancel()
	handshakes, cancel := serve.WithHalf(firstCalls)
	defer cancel()
	for _, c := range conns {
		c.awaitHandshake(handshakes, handshakeGrace)
	}
	for _, c := range conns {
		c.awaitFirstUse(firstCalls)
	}
	go func() {
		defer close(b.retired)
		b.server.GracefulStop()
	}()
	telling, cancel := context.WithTimeout(ctx, 4*frames.Settle) // a client that has stopped reading cannot be told
	defer cancel()
	for _, c := range conns {
		c.awaitGoAway(telling)
	}
	b.deadline, _ = ctx.Deadline()
	b.patience = min(b.timers.Upload, serve.Half(ctx))
	close(b.told)
	b.streams.Close(min(streamGrace, serve.Half(ctx)))
	defer time.AfterFunc(serve.Half(ctx), func() { close(b.overdue) }).Stop()
	for {
		ended := b.streaming.Load() == 0 // read first, so that grpc-go has the wait to write the last status
		select {
		case <-b.retired:
			return
		case <-time.After(b.timers.Poll):
		}
		if ended && event.Fired(b.overdue) {
			for _, c := range conns {
				c.closeIfStreamsStalled(b.patience)
			}
		}
	}
}

// handoff is the listener of a backend's grpc.Server. It yields what it is sent.
type handoff struct {
	addr   net.Addr
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newHandoff() *handoff {
	return &handoff{addr: new(net.TCPAddr), conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (h *handoff) send(c net.Conn) {
	select {
	case h.conns <- c:
	case <-h.closed:
		_ = c.Close()
	}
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
