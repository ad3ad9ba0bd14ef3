package fxhttp

import (
	"cmp"
	"context"
	"net"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// AdminOptions configures [Admin]. The port speaks HTTP/1.1 and HTTP/2, and has no TLS,
// no middleware and no request timeout. Its other limits are the defaults of [Options]. Each [Route]
// can set its own.
type AdminOptions struct {
	// Addr is the host and port to listen on, a port alone, or "systemd:NAME" for
	// a socket that systemd holds. Default ":8081"; ADMIN_ADDR.
	Addr string `env:"ADMIN_ADDR"`
}

const defaultAdminAddr = ":8081"

func newAdminOptions(seq *fxdrain.Sequence) (AdminOptions, error) {
	o, err := settings.FromEnv(AdminOptions{Addr: defaultAdminAddr})
	if seq.UnderTest() {
		o.Addr = serve.TestAddr
	}
	return o, err
}

// AdminServer is the server that [Admin] runs. It stays open, and its connections stay
// usable, while the rest of the app drains. Take it from the graph to learn its address.
type AdminServer struct {
	server  *Server
	closing chan struct{}
}

// newAdmin builds the admin port. config has what comes from the graph, and newAdmin adds the rest.
func newAdmin(o AdminOptions, config serverConfig) (*AdminServer, error) {
	config.variable, config.options = "ADMIN_ADDR", Options{
		Addr: cmp.Or(o.Addr, defaultAdminAddr), MaxConnections: serve.AdminPortCap(),
		UnencryptedHTTP2: true,                   // a proxy checks health in the protocol of its upstream
		RequestTimeout:   -1,                     // profiles and traces take as long as they are asked to
		IdleGrace:        250 * time.Millisecond, // on a held socket, for a busy client to hear "Connection: close"
	}
	// The port has a stop of its own, with no delay, whose requests are not the app's work.
	closing, none := make(chan struct{}), func() time.Duration { return 0 }
	config.draining, config.delay, config.unwind, config.counter = closing, none, none, new(fxdrain.Counter)
	s, err := newServer(config)
	if err != nil {
		return nil, err
	}
	return &AdminServer{server: s, closing: closing}, nil
}

// Addr returns the address that the server listens on, or nil before it has started.
func (a *AdminServer) Addr() net.Addr { return a.server.Addr() }

func (a *AdminServer) listen() error {
	if config := a.server.config; config.probes == nil && len(config.routes) == 0 {
		config.log.Warn("the admin port serves nothing: list fxhealth.Module for the probes, or provide a route with fxhttp.AsAdminRoute")
	}
	return a.server.open()
}

// close lets a scrape finish. A profile that is still running must neither hold
// up the exit nor fail it.
func (a *AdminServer) close(ctx context.Context) {
	close(a.closing)
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if err := a.server.drain(ctx); err != nil {
		a.server.config.log.Warn("closed the admin port while it was in use", zap.Error(err))
	}
}
