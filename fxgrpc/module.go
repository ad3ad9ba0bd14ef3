package fxgrpc

import (
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/meters"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// Module serves the services registered on [*Server], and the health service.
// It provides [Options] and [*Server].
var Module = fx.Module("fxgrpc",
	fxdrain.In(fxdrain.Servers),
	fx.Provide(newOptions, provideServer, settings.NewSource[Options]),
	fx.Invoke(func(lc fx.Lifecycle, s *Server) {
		if !s.listener.Held() {
			lc.Append(fx.StartStopHook(s.listen, s.drain))
		}
	}),
	// Nothing is routed to a socket that systemd holds, so it stops with no delay, as consumers do.
	fx.Module("systemd", fxdrain.In(fxdrain.Consumers), fx.Invoke(func(lc fx.Lifecycle, s *Server) {
		if s.listener.Held() {
			lc.Append(fx.StartStopHook(s.listen, s.drain))
		}
	})),
)

type params struct {
	fx.In

	Options  Options
	Source   *settings.Source[Options]
	Sequence *fxdrain.Sequence
	Logging  fxdrain.Logging
	Probes   *fxhealth.Probes `optional:"true"`
	Meters   meters.Providers
}

func provideServer(p params) (*Server, error) {
	ready := readyOnceStarted(p.Sequence)
	if p.Probes != nil {
		p.Probes.MarkServed()
		ready = readyByProbes(p.Probes)
	}
	log := p.Logging.Logger("fxgrpc")
	p.Source.Warn(log, p.Options)
	s, err := newServer(p.Options, p.Sequence, ready, log)
	if err != nil {
		if p.Options.Listener != nil {
			_ = p.Options.Listener.Close() // err is what matters
		}
		return nil, err
	}
	p.Sequence.OnOutcome(func(fxdrain.Report) { s.releaseIfUnstarted() })
	return s, p.Meters.Each(s.calls.observe)
}
