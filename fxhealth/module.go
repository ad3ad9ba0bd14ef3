package fxhealth

import (
	"go.opentelemetry.io/otel/metric"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/meters"
	"github.com/fxgrace/fxgrace/internal/wiring"
)

// Module provides [Options] and [*Probes], and runs the checks. It needs fxdrain.Module.
var Module = fx.Module("fxhealth",
	fxdrain.In(fxdrain.Readiness),
	// Probes does not depend on the checks, so that what they check may depend on it.
	fx.Provide(newOptions, provideProbes),
	wiring.Options[Options](),
	wiring.Receives[Check]("fxhealth.AsCheck"),
	fx.Invoke(register),
)

// AsCheck marks a constructor that returns a [Check], for fx.Provide. A check that
// is provided without it, or hidden by fx.Private, fails the start.
func AsCheck(constructor any) any {
	return wiring.As[Check]("fxhealth.AsCheck", "fxhealth.checks", constructor)
}

func provideProbes(seq *fxdrain.Sequence, o Options) (*Probes, error) {
	o = o.withDefaults()
	p := newProbes(o, seq.Started(), seq.Draining())
	seq.ReadyWhen(p.wasReady)
	seq.ExplainNotReady(p.obstacles)
	return p, o.validate()
}

type params struct {
	fx.In

	Probes    *Probes
	Lifecycle fx.Lifecycle
	Checks    []Check `group:"fxhealth.checks"`
	Logging   fxdrain.Logging
	Meters    meters.Providers
}

func register(p params) error {
	c, err := newChecker(p.Probes, p.Checks, p.Logging.Logger("fxhealth"))
	if err != nil {
		return err
	}
	p.Lifecycle.Append(fx.Hook{OnStart: c.start, OnStop: c.stop})
	return p.Meters.Each(func(m metric.MeterProvider) error { return observe(m, p.Probes) })
}
