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

	listener *serve.Listener
	// grpc-go tells its clients to leave only by stopping, after which it takes no
	// connection. So early serves those made before the stop, and late the rest.
	early, late *backend

	running sync.WaitGroup // the backends' goroutines

	mu      sync.Mutex // keeps a late registration apart from the start
	started bool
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
	s.listener = serve.NewListener(serve.ListenConfig{
		Module: "fxgrpc", Addr: o.Addr, Variable: "GRPC_ADDR", Supplied: o.Listener, Fail: seq.Stop, Log: log, Timers: serve.DefaultTimers(),
	})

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
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// listen is the start hook. It also starts the goroutine that retires the early backend
// when the stop begins, which is a delay before the stop hook is called.
func (s *Server) listen() error {
	if err := s.listener.Open(); err != nil {
		return err
	}
	s.mu.Lock()
	s.started = true
	s.mu.Unlock()
	addr := s.Addr()
	s.log.Info("listening", zap.Stringer("addr", addr), zap.Strings("services", s.calls.services()),
		zap.Duration("callTimeout", s.opts.CallTimeout), zap.Int("maxInFlight", s.opts.MaxInFlight), zap.Int("maxStreams", s.opts.MaxStreams))

	s.running.Go(func() { s.early.serve(addr) })
	s.running.Go(func() { s.late.serve(addr) })
	s.running.Go(func() {
		<-s.seq.Draining()
		s.early.retire(s.handshakeGrace())
	})
	s.listener.Serve(s.accept, nil)
	return nil
}

// accept hands a connection to the first backend that has not begun to retire.
func (s *Server) accept(accepted net.Conn) {
	limitWriteStall(accepted, s.opts.WriteStallTimeout)
	if !s.early.adopt(accepted) && !s.late.adopt(accepted) {
		_ = accepted.Close()
	}
}

// releaseIfUnstarted does what the drain would have, had the start not failed before our hook.
func (s *Server) releaseIfUnstarted() {
	if s.Addr() == nil {
		s.early.server.Stop()
		s.late.server.Stop()
		s.listener.Close()
	}
}
