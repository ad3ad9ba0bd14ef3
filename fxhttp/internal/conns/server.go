package conns

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/frames"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// Config is all that a [Server] is told. The limits and waits mean what the fields of
// fxhttp.Options with their names do, with the defaults filled in.
type Config struct {
	Listener *serve.Listener
	Handler  http.Handler
	// Context is the parent of every request's context.
	Context context.Context
	// Draining is closed when the stop begins, which is before Drain is called.
	Draining <-chan struct{}
	Streams  *serve.Streams
	Log      *zap.Logger
	Limits   *serve.LimitLog

	// TLS returns the configuration for one handshake, as made by [OfferHTTP2]. Nil is no TLS.
	TLS              func() *tls.Config
	UnencryptedHTTP2 bool

	ReadHeaderTimeout, ReadTimeout, IdleTimeout, WriteStallTimeout time.Duration
	MaxHeaderBytes, MaxConnections                                 int
	QuietPeriod, IdleGrace, StreamGrace                            time.Duration

	Timers Timers
}

// Timers is the waits of this package that no option sets.
type Timers struct {
	serve.Timers

	// Evict is how long a connection must have gone without a request to be evicted
	// at the cap. It spares those whose request is probably on its way.
	Evict IdleLimits
	// Headers is how long the drain gives a request whose headers have begun to arrive.
	Headers time.Duration
	// HandOver is the least idle grace on a held socket, where a connection may have
	// been accepted at the last moment with its request still on the way.
	HandOver time.Duration
	// Goodbye bounds the write of TLS's closing alert, which waits if the client has no room.
	Goodbye time.Duration
	// HalfClosed is how long a hijacked connection may be silent after its client has
	// hung up, before the server takes it for one that the app has dropped.
	HalfClosed time.Duration

	// Gap is how long the advisory GOAWAY waits for a moment between two requests, or
	// for a new connection's first. See http2Conn.sendAway.
	Gap time.Duration
	// Advisory is the least time that a client has to act on the advisory GOAWAY
	// before the final one, even in a stop with no idle grace.
	Advisory time.Duration
	// Settle is [frames.Settle].
	Settle time.Duration
}

// DefaultTimers returns the waits of a real server.
func DefaultTimers() Timers {
	return Timers{
		Timers: serve.DefaultTimers(),
		// A distant client's TLS handshake takes up to a second, and 10 s is the default ReadHeaderTimeout.
		Evict:   IdleLimits{Silent: time.Second, Idle: 250 * time.Millisecond, Receiving: 10 * time.Second},
		Headers: time.Second, HandOver: 500 * time.Millisecond, Goodbye: 5 * time.Second, HalfClosed: 5 * time.Second,
		Gap: 600 * time.Millisecond, Advisory: time.Second, Settle: frames.Settle,
	}
}

// Server serves the connections of one listener. It has an http.Server for each
// protocol, and neither of those listens: they are handed one connection at a time.
type Server struct {
	config       Config
	http1, http2 *http.Server

	open     *serve.Conns[*Conn]
	early    atomic.Int64 // how many of the open ones were accepted before the stop
	routing  serve.Routing
	leftOpen serve.Throttle // for the warning of a hijacked connection that was never closed
}

// NewServer returns a Server that has yet to serve.
func NewServer(config Config) *Server {
	s := &Server{config: config, open: serve.NewConns[*Conn](serve.CapConfig{
		Limit: config.MaxConnections, Variable: "HTTP_MAX_CONNECTIONS", Log: config.Log, Timers: config.Timers.Timers,
	})}
	s.http1, s.http2 = s.newHTTPServer(s.serveHTTP1), s.newHTTPServer(s.serveHTTP2)
	s.http1.Protocols.SetHTTP1(true)
	s.http2.Protocols.SetUnencryptedHTTP2(true)
	return s
}

func (s *Server) newHTTPServer(handler http.HandlerFunc) *http.Server {
	errorLog, _ := zap.NewStdLogAt(s.config.Log, zap.WarnLevel) // fails only for an unknown level
	return &http.Server{
		Handler:           handler,
		Protocols:         new(http.Protocols),
		ReadHeaderTimeout: s.config.ReadHeaderTimeout,
		ReadTimeout:       s.config.ReadTimeout,
		IdleTimeout:       s.config.IdleTimeout,
		MaxHeaderBytes:    s.config.MaxHeaderBytes,
		HTTP2:             &http.HTTP2Config{WriteByteTimeout: s.config.WriteStallTimeout},
		ErrorLog:          errorLog,
		BaseContext:       func(net.Listener) context.Context { return s.config.Context },
		ConnContext:       withConn,
		ConnState:         trackState,
	}
}

// Serve begins to accept connections, and returns at once. The listener must be open.
func (s *Server) Serve() { s.config.Listener.Serve(s.accept, s.open.Reclaim) }

// Len returns how many connections are open.
func (s *Server) Len() int { return s.open.Len() }

// Crowded says whether a new connection is waiting for room. Responses should then ask their clients to leave.
func (s *Server) Crowded() bool { return s.open.Crowded() }

func (s *Server) accept(accepted net.Conn) {
	s.open.MakeRoom(s.config.Listener.Closing())
	c := &Conn{Conn: accepted, socket: accepted, server: s, accepted: time.Now(), late: s.isDraining()}
	if secure, ok := accepted.(*tls.Conn); ok {
		c.socket = secure.NetConn()
	}
	c.stall.Conn, c.stall.Limit, c.stall.Stalled = c.socket, s.config.WriteStallTimeout, c.dropStalled
	if !c.late {
		s.early.Add(1)
	}
	s.open.Add(c)
	s.negotiate(c)
}

// forget takes a connection out of the set, without closing it. It may be called twice.
func (s *Server) forget(c *Conn) {
	if !c.forgotten.Swap(true) && !c.late {
		s.early.Add(-1)
	}
	s.open.Remove(c)
}

func (s *Server) isDraining() bool { return event.Fired(s.config.Draining) }

func (s *Server) warnOfLargeHeaders() {
	s.config.Limits.Warn("refused a request whose headers are too large", "HTTP_MAX_HEADER_BYTES", "", zap.Int("limit", s.config.MaxHeaderBytes))
}

func (s *Server) serveHTTP1(w http.ResponseWriter, r *http.Request) {
	c := From(r.Context())
	c.beginHTTP1Request()
	defer c.flushing.Store(true)
	if s.Crowded() && r.Header.Get("Upgrade") == "" {
		w.Header().Set("Connection", "close")
	}
	s.config.Handler.ServeHTTP(w, r)
}

func (s *Server) serveHTTP2(w http.ResponseWriter, r *http.Request) {
	c := From(r.Context())
	if c.phase.load() == closed { // no answer could be sent, so the work must not be done
		panic(http.ErrAbortHandler)
	}
	c.beginRequest()
	running := &c.http2.Load().running
	running.Add(1)
	defer running.Add(-1)
	r.TLS = c.tls
	s.config.Handler.ServeHTTP(w, r)
}
