package fxgrpc

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"reflect"
	"sync"

	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// Server is the server that [Module] runs. It is a [grpc.ServiceRegistrar], so
// generated code registers on it, and so does reflection.Register. The app's lifecycle
// starts and stops it, so it has no method for either.
type Server struct {
	opts  Options
	seq   *fxdrain.Sequence
	log   *zap.Logger
	calls *calls

	ready    readiness
	timers   serve.Timers
	listener *serve.Listener
	conns    *serve.Conns[*conn]
	routing  serve.Routing
	first    *backend // serves the connections from before the drain

	running sync.WaitGroup // the backends' goroutines, and the connections

	mu       sync.Mutex
	services []service
	started  bool
	// current takes new connections. grpc-go tells its clients to leave only by stopping, so
	// the drain retires it each time, and it is then nil until another connection comes.
	current *backend
	closed  bool // the drain has retired the last one
}

type service struct {
	desc *grpc.ServiceDesc
	impl any
}

func newServer(o Options, seq *fxdrain.Sequence, ready readiness, log *zap.Logger) (*Server, error) {
	o = o.withDefaults()
	o.MaxConnections = cmp.Or(o.MaxConnections, serve.MainPortCap())
	if err := o.validate(); err != nil {
		return nil, err
	}
	s := &Server{opts: o, seq: seq, log: log, calls: newCalls(o, seq, log), ready: ready, timers: serve.DefaultTimers()}
	s.listener = serve.NewListener(serve.ListenConfig{
		Module: "fxgrpc", Addr: o.Addr, Variable: "GRPC_ADDR", Supplied: o.Listener, Fail: seq.Stop, Log: log, Timers: s.timers,
	})
	s.conns = serve.NewConns[*conn](serve.CapConfig{Limit: o.MaxConnections, Variable: "GRPC_MAX_CONNECTIONS", Log: log, Timers: s.timers})
	s.first = s.newBackend()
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
	_, taken := s.first.server.GetServiceInfo()[desc.ServiceName]
	switch {
	case s.started:
		return errors.New("the server has started: register it in an fx.Invoke")
	case desc.ServiceName == healthService:
		return errors.New("the module serves it: remove yours, and give fxhealth a check or a hold for what it reported")
	case taken:
		return errors.New("it is already registered")
	case impl != nil && !reflect.TypeOf(impl).Implements(reflect.TypeOf(desc.HandlerType).Elem()):
		return fmt.Errorf("%T does not implement %v", impl, reflect.TypeOf(desc.HandlerType).Elem())
	}
	s.calls.declare(desc)
	s.first.register(desc, impl)
	s.services = append(s.services, service{desc, impl})
	return nil
}

// GetServiceInfo describes the services, as [grpc.Server.GetServiceInfo] does.
func (s *Server) GetServiceInfo() map[string]grpc.ServiceInfo {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.first.server.GetServiceInfo()
}

// Addr returns the address that the server listens on, or nil before it has started.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// listen is the start hook.
func (s *Server) listen() error {
	if err := s.listener.Open(); err != nil {
		return err
	}
	s.mu.Lock()
	s.started = true
	s.useLocked(s.first)
	s.mu.Unlock()
	s.log.Info("listening", zap.Stringer("addr", s.Addr()), zap.Strings("services", s.calls.services()),
		zap.Duration("callTimeout", s.opts.CallTimeout), zap.Int("maxInFlight", s.opts.MaxInFlight), zap.Int("maxStreams", s.opts.MaxStreams))

	s.listener.Serve(s.accept, s.conns.Reclaim)
	return nil
}

// useLocked starts b, and has it take new connections.
func (s *Server) useLocked(b *backend) {
	s.current, b.handoff.addr = b, s.Addr()
	s.running.Go(func() { _ = b.server.Serve(b.handoff) }) // it returns when b has retired
}

func (s *Server) accept(accepted net.Conn) {
	s.conns.MakeRoom(s.listener.Closing())
	if c := s.adopt(accepted); c != nil {
		c.backend.handoff.send(c)
	} else {
		_ = accepted.Close()
	}
}

// adopt makes a connection the current backend's. It returns nil if the drain has no more backends.
func (s *Server) adopt(accepted net.Conn) *conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	if s.current == nil {
		s.useLocked(s.newBackend())
	}
	s.running.Add(1)
	c := newConn(accepted, s.current, s.opts.WriteStallTimeout, func(c *conn) {
		s.conns.Remove(c)
		s.running.Done()
	})
	s.conns.Add(c)
	return c
}

// releaseIfUnstarted does what the drain would have, had the start not failed before our hook.
func (s *Server) releaseIfUnstarted() {
	if s.Addr() == nil {
		s.first.server.Stop()
		s.listener.Close()
	}
}
