package fxgrpc

import (
	"errors"
	"fmt"
	"net"
	"reflect"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/socket"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// Server is the server that [Module] runs. It is a [grpc.ServiceRegistrar], so
// generated code registers on it, and so does reflection.Register.
type Server struct {
	opts  Options
	seq   *fxdrain.Sequence
	log   *zap.Logger
	calls *calls
	// grpc-go tells its clients to leave only by stopping, after which it takes no
	// connection. So early serves those made before the stop, and late the rest.
	early, late *backend

	running sync.WaitGroup // the backends' goroutines

	mu       sync.Mutex
	listener *listener // nil until the server starts
}

// lateConnAge is how long a connection made during the stop is used before it gets
// its GOAWAY. Were that sent at once, clients would reconnect for every call.
const lateConnAge = 500 * time.Millisecond

func newServer(o Options, seq *fxdrain.Sequence, ready readiness, log *zap.Logger) (*Server, error) {
	o = o.withDefaults()
	if err := o.validate(); err != nil {
		return nil, err
	}
	s := &Server{opts: o, seq: seq, log: log, calls: newCalls(o, seq, log)}

	age := lateConnAge
	if o.QuietPeriod > 0 { // a busy client has to come back within that to be noticed
		age = min(age, o.QuietPeriod/2)
	}
	s.early = newBackend(s.calls, ready, nil, o.serverOptions())
	s.late = newBackend(s.calls, ready, newArrivals(), append(o.serverOptions(), grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionAge: age})))
	if o.hasLoneStreamInterceptor() {
		log.Warn("grpc.StreamInterceptor runs outside the panic recovery, and on the health service too: move it to Options.StreamInterceptors")
	}
	return s, nil
}

// RegisterService adds a service. Call it before the server starts, as from an
// fx.Invoke. A mistake that makes grpc-go exit the process fails the app instead.
func (s *Server) RegisterService(desc *grpc.ServiceDesc, impl any) {
	if err := s.register(desc, impl); err != nil {
		s.seq.Stop(fmt.Errorf("fxgrpc: cannot register %s: %w", desc.ServiceName, err))
	}
}

func (s *Server) register(desc *grpc.ServiceDesc, impl any) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, taken := s.early.server.GetServiceInfo()[desc.ServiceName]
	switch {
	case s.listener != nil:
		return errors.New("the server has started: register it in an fx.Invoke")
	case desc.ServiceName == healthService:
		return errors.New("the module serves it: remove yours, and give fxhealth a check or a hold for what it reported")
	case taken:
		return errors.New("it is already registered")
	case impl != nil && !reflect.TypeOf(impl).Implements(reflect.TypeOf(desc.HandlerType).Elem()):
		return fmt.Errorf("%T does not implement %v", impl, reflect.TypeOf(desc.HandlerType).Elem())
	}
	s.calls.declare(desc)
	s.early.register(desc, impl)
	s.late.register(desc, impl)
	return nil
}

// GetServiceInfo describes the services, as [grpc.Server.GetServiceInfo] does.
func (s *Server) GetServiceInfo() map[string]grpc.ServiceInfo {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.early.server.GetServiceInfo()
}

// Addr returns the address that the server listens on, or nil before it has started.
func (s *Server) Addr() net.Addr {
	if l := s.currentListener(); l != nil {
		return l.Addr()
	}
	return nil
}

func (s *Server) currentListener() *listener {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.listener
}

// listener is the server's socket, and the state of its accept loop.
type listener struct {
	net.Listener
	once    sync.Once
	closing chan struct{} // we are closing it, so its error is no failure
	served  chan struct{} // no more connections will come from it
}

func (l *listener) close() {
	l.once.Do(func() {
		close(l.closing)
		_ = l.Close() // the accept loop ends either way
	})
}

func (s *Server) listen() error {
	opened, err := s.open()
	if err != nil {
		return err
	}
	l := &listener{Listener: opened, closing: make(chan struct{}), served: make(chan struct{})}
	s.mu.Lock()
	s.listener = l
	s.mu.Unlock()
	s.log.Info("listening", zap.Stringer("addr", l.Addr()), zap.Strings("services", s.calls.services()),
		zap.Duration("callTimeout", s.opts.CallTimeout), zap.Int("maxInFlight", s.opts.MaxInFlight), zap.Int("maxStreams", s.opts.MaxStreams))

	addr := l.Addr()
	s.running.Go(func() { s.early.serve(addr) })
	s.running.Go(func() { s.late.serve(addr) })
	s.running.Go(func() {
		<-s.seq.Draining()
		s.early.retire(s.handshakeGrace())
	})
	go usercode.Call(func() error { return s.accept(l) }, func(err error) {
		defer close(l.served)
		if !event.Fired(l.closing) {
			s.seq.Stop(fmt.Errorf("fxgrpc: the listener on %s failed: %w", addr, err))
			l.close() // or clients would wait in its backlog through the delay
		}
	})
	return nil
}

func (s *Server) open() (net.Listener, error) {
	if s.opts.Listener != nil {
		return s.opts.Listener, nil
	}
	l, err := socket.Listen(s.opts.Addr)
	switch {
	case err != nil && s.opts.held():
		return nil, fmt.Errorf("fxgrpc: cannot listen on %q, which GRPC_ADDR names: %w", s.opts.Addr, err)
	case err != nil:
		return nil, fmt.Errorf("fxgrpc: cannot listen on %q (set GRPC_ADDR to a free port or host:port): %w", s.opts.Addr, err)
	}
	return l, nil
}

// accept hands each connection to a backend, until l fails or is closed.
func (s *Server) accept(l *listener) error {
	var warnings throttle
	for {
		accepted, err := l.Accept()
		if err == nil {
			limitWriteStall(accepted, s.opts.WriteStallTimeout)
			if !s.early.adopt(accepted) && !s.late.adopt(accepted) {
				_ = accepted.Close()
			}
			continue
		}
		// Running out of file descriptors is such an error.
		if passing, ok := err.(interface{ Temporary() bool }); !ok || !passing.Temporary() || event.Fired(l.closing) {
			return err
		}
		if warnings.allow() {
			s.log.Warn("cannot accept a connection, and will keep trying", zap.Error(err))
		}
		select {
		case <-time.After(50 * time.Millisecond):
		case <-l.closing:
		}
	}
}

// releaseIfUnstarted does what the drain would have, had the start not failed before our hook.
func (s *Server) releaseIfUnstarted() {
	if s.currentListener() != nil {
		return
	}
	s.early.server.Stop()
	s.late.server.Stop()
	if s.opts.Listener != nil {
		_ = s.opts.Listener.Close() // the start's error is what matters
	}
}
