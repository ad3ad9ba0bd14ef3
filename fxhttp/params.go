package fxhttp

import (
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp/internal/conns"
	"github.com/fxgrace/fxgrace/internal/meters"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// sharedParams is what the graph gives both ports.
type sharedParams struct {
	fx.In

	Sequence *fxdrain.Sequence
	Logging  fxdrain.Logging
	Probes   *fxhealth.Probes `optional:"true"`
}

type mainParams struct {
	fx.In

	Shared     sharedParams
	Options    Options
	Routes     []Route      `group:"fxhttp.routes"`
	Middleware []Middleware `group:"fxhttp.middleware"`
	Meters     meters.Providers
	Timers     conns.Timers `optional:"true"` // only our tests can name the type
}

type adminParams struct {
	fx.In

	Shared  sharedParams
	Options AdminOptions
	Routes  []Route `group:"fxhttp.admin"`
}

func provideServer(p mainParams) (_ *Server, err error) {
	seq, log := p.Shared.Sequence, p.Shared.Logging.Logger("fxhttp")
	settings.Warn(log, p.Options)
	defer func() {
		if err != nil && p.Options.Listener != nil {
			_ = p.Options.Listener.Close() // err is what matters
		}
	}()
	s, err := newServer(serverConfig{
		options: p.Options, variable: "HTTP_ADDR or PORT", log: log, routes: p.Routes, middleware: p.Middleware, probes: p.Shared.Probes,
		draining: seq.Draining(), delay: seq.Delay, unwind: seq.Unwind, counter: seq.Counter("requests"), fail: seq.Stop, logsStacks: true,
		timers: p.Timers, underTest: seq.UnderTest(),
	})
	if err != nil {
		return nil, err
	}
	if err := p.Meters.Each(s.dispatcher.observe); err != nil {
		return nil, err
	}
	// If the start fails before our hook, no drain closes a supplied listener.
	seq.OnOutcome(func(fxdrain.Report) { s.listener.Close() })
	return s, nil
}

func provideAdmin(p adminParams) (*AdminServer, error) {
	log := p.Shared.Logging.Logger("fxhttp.admin")
	settings.Warn(log, p.Options)
	return newAdmin(p.Options, serverConfig{log: log, routes: p.Routes, probes: p.Shared.Probes, fail: p.Shared.Sequence.Stop})
}
