package fxfatal

import (
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/meters"
	"github.com/fxgrace/fxgrace/internal/wiring"
)

// Module provides [Options] and [*Supervisor]. It needs fxdrain.Module.
var Module = fx.Module("fxfatal",
	fxdrain.In(fxdrain.Workers),
	// Supervisor does not depend on the logger, so that the logger may use its FatalHook.
	fx.Provide(newOptions, newSupervisor),
	wiring.Options[Options](),
	fx.Invoke(func(lc fx.Lifecycle, s *Supervisor, logging fxdrain.Logging) {
		s.attach(logging.Logger("fxfatal"))
		lc.Append(fx.StartStopHook(s.start, s.stopWorkers))
	}),
	fx.ErrorHook(terminationOnFailure{}),
	// A periodic run is work in hand, like a message: it may need the workers until it is done.
	fx.Module("fxfatal.periodic", fxdrain.In(fxdrain.Consumers), fx.Invoke(registerPeriodic)),
)

type periodicParams struct {
	fx.In

	Lifecycle  fx.Lifecycle
	Supervisor *Supervisor
	Probes     *fxhealth.Probes `optional:"true"`
	Meters     meters.Providers
}

func registerPeriodic(p periodicParams) error {
	s := p.Supervisor
	p.Lifecycle.Append(fx.StartStopHook(s.periodic.start, s.stopPeriodic))
	s.records.showIn(p.Probes)
	return p.Meters.Each(s.records.observe)
}
