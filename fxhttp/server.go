package fxhttp

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp/internal/conns"
	"github.com/fxgrace/fxgrace/fxhttp/internal/exchange"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// Server is the server that [Module] runs. The app's lifecycle starts and stops it, so it
// has no method for either. Take it from the graph to learn its address, or to call its
// routes in a test.
type Server struct {
	config     serverConfig
	listener   *serve.Listener
	conns      *conns.Server
	dispatcher *dispatcher
	// cancelWork cancels the context of every request, at the work deadline.
	cancelWork context.CancelCauseFunc
}

// serverConfig is all that differs between the main port and the admin port.
type serverConfig struct {
	options    Options
	variable   string // what an operator sets to change the address
	log        *zap.Logger
	routes     []Route
	middleware []Middleware
	probes     *fxhealth.Probes // may be nil
	timers     conns.Timers     // zero takes the defaults
	underTest  bool             // the app lists draintest.Option

	draining      <-chan struct{}      // closed when the stop begins
	delay, unwind func() time.Duration // the stop's, which are known only once it has begun
	counter       *fxdrain.Counter     // of the requests that the stop finishes or abandons
	fail          func(error)          // stops the app
	logsStacks    bool                 // of the handlers that the stop abandons
}

// newServer checks the options and the routes, and builds a server that has yet to listen.
func newServer(config serverConfig) (*Server, error) {
	o := config.options.withDefaults()
	o.MaxConnections = cmp.Or(o.MaxConnections, serve.MainPortCap())
	if err := o.validate(); err != nil {
		return nil, err
	}
	config.options = o
	timers := cmp.Or(config.timers, conns.DefaultTimers())
	tlsConfig, err := tlsSource(o, config.log, timers.Timers)
	if err != nil {
		return nil, err
	}

	work, cancelWork := context.WithCancelCause(context.Background())
	s := &Server{config: config, cancelWork: cancelWork}
	streams, limits := serve.NewStreams(work, timers.Timers), &serve.LimitLog{Log: config.log}
	s.listener = serve.NewListener(serve.ListenConfig{
		Module: "fxhttp", Addr: o.Addr, Variable: config.variable, Supplied: o.Listener, Fail: config.fail, Log: config.log, Timers: timers.Timers,
	})
	s.conns = conns.NewServer(conns.Config{
		Listener: s.listener, Handler: s, Context: work, Draining: config.draining, Streams: streams, Log: config.log, Limits: limits,
		TLS: tlsConfig, UnencryptedHTTP2: o.UnencryptedHTTP2,
		ReadHeaderTimeout: o.ReadHeaderTimeout, ReadTimeout: o.ReadTimeout, IdleTimeout: o.IdleTimeout, WriteStallTimeout: o.WriteStallTimeout,
		MaxHeaderBytes: o.MaxHeaderBytes, MaxConnections: o.MaxConnections,
		QuietPeriod: o.QuietPeriod, IdleGrace: o.IdleGrace, StreamGrace: o.StreamGrace, Timers: timers,
	})
	guard := exchange.NewGuard(exchange.Config{
		Log: config.log, Limits: limits, Draining: config.draining, Streams: streams, HasMiddleware: len(config.middleware) > 0,
		ErrorBody:   func(ctx context.Context, a exchange.Answer) (string, []byte) { return o.ErrorBody(ctx, Error(a)) },
		ReadTimeout: o.ReadTimeout, WriteStallTimeout: o.WriteStallTimeout, Timers: exchange.DefaultTimers(),
	})
	s.dispatcher, err = newDispatcher(config, guard, s.conns.Wake)
	return s, err
}

// tlsSource returns what gives each handshake its configuration, or nil if o does not ask for TLS.
func tlsSource(o Options, log *zap.Logger, timers serve.Timers) (func() *tls.Config, error) {
	if !o.usesTLS() {
		return nil, nil
	}
	base, err := conns.OfferHTTP2(cmp.Or(o.TLSConfig, new(tls.Config)))
	if err != nil {
		return nil, fmt.Errorf("fxhttp: Options.TLSConfig: %w", err)
	}
	if o.TLSCertFile == "" {
		return func() *tls.Config { return base }, nil
	}
	files, err := serve.LoadCertificates(serve.CertificateConfig{Base: base, CertFile: o.TLSCertFile, KeyFile: o.TLSKeyFile, Log: log, Timers: timers})
	if err != nil {
		return nil, fmt.Errorf("fxhttp: loading HTTP_TLS_CERT_FILE and HTTP_TLS_KEY_FILE: %w", err)
	}
	return files.Current, nil
}

// Addr returns the address that the server listens on, or nil before it has started.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// ServeHTTP handles a request as the listener would: probes, middleware, limits
// and routes. A test can call it without starting the app.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.dispatcher.ServeHTTP(w, r) }

// listen is the main port's start hook.
func (s *Server) listen() error { return s.open(s.config.options.logFields()...) }

// open opens the port and begins to serve it. fields are added to the record that says so.
func (s *Server) open(fields ...zap.Field) error {
	if err := s.listener.Open(); err != nil {
		return err
	}
	s.config.log.Info("listening", append([]zap.Field{
		zap.Stringer("addr", s.Addr()), zap.Bool("tls", s.config.options.usesTLS()), zap.Strings("routes", s.dispatcher.router.patterns()),
	}, fields...)...)
	s.conns.Serve()
	return nil
}

// drain is the stop hook. fxdrain calls it after the delay, with a context that ends at the work deadline.
func (s *Server) drain(ctx context.Context) error {
	defer s.cancelWork(fxdrain.ErrDeadline)
	if s.conns.Drain(ctx, s.config.delay(), s.dispatcher.admission) {
		return nil
	}
	return s.abandon()
}

// abandon ends what is left at the work deadline, and returns an error that names it.
// Handlers are cancelled, and get the unwind time to answer before their connections close.
func (s *Server) abandon() error {
	unwind := s.config.unwind()
	routes := s.dispatcher.abandon()
	if len(routes) > 0 && s.config.logsStacks {
		defer serve.LogStacks(s.config.log, "abandoned the requests that were still running", zap.Strings("routes", routes), exchange.HandlerFrame, unwind)()
	}
	s.cancelWork(fxdrain.ErrDeadline)
	unwinding, cancel := context.WithTimeout(context.Background(), unwind)
	defer cancel()
	cut := s.conns.Abort(unwinding, s.dispatcher.admission)

	switch {
	case len(routes) > 0:
		return fmt.Errorf("fxhttp: requests still running were abandoned: %s: %w", strings.Join(routes, ", "), fxdrain.ErrDeadline)
	case cut > 0:
		return fmt.Errorf("fxhttp: connections still sending or receiving were closed (%d): %w", cut, fxdrain.ErrDeadline)
	default:
		return nil
	}
}
