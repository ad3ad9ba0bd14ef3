package fxhealth

import (
	"slices"

	"go.opentelemetry.io/otel/metric"
	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/fxgroup"
	"github.com/fxgrace/fxgrace/internal/meters"
)

// Module provides [Options] and [*Probes], and runs the checks. It needs fxdrain.Module.
var Module = fx.Module("fxhealth",
	fxdrain.In(fxdrain.Readiness),
	// Probes does not depend on the checks, so that what they check may depend on it.
	fx.Provide(newOptions, provideProbes),
	fx.Invoke(register),
)

const checksGroup = "fxhealth.checks"

// AsCheck marks a constructor that returns a [Check], for fx.Provide. A check that
// is provided without it, or hidden by fx.Private, never runs, and a warning says so.
func AsCheck(constructor any) any {
	return fxgroup.As[Check]("fxhealth.AsCheck", checksGroup, constructor)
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
	Bare      Check   `optional:"true"` // provided without AsCheck
	Graph     fx.DotGraph
	Logging   fxdrain.Logging
	Meters    meters.Providers
}

func register(p params) error {
	c, err := newChecker(p.Probes, p.Checks, p.Logging.Logger("fxhealth"))
	if err != nil {
		return err
	}
	p.warnOfUnusedChecks(c.log)
	p.Lifecycle.Append(fx.Hook{OnStart: c.start, OnStop: c.stop})
	return p.Meters.Each(func(m metric.MeterProvider) error { return observe(m, p.Probes) })
}

// warnOfUnusedChecks points out the checks that the app provides and the module has
// not received. The ready probe would pass without asking them.
func (p params) warnOfUnusedChecks(log *zap.Logger) {
	var running []string
	for _, check := range p.Checks {
		running = append(running, check.Name)
	}
	slices.Sort(running)

	const unwrapped = "a check never runs: wrap its constructor in fxhealth.AsCheck"
	providers := fxgroup.ProvidersOf[Check](p.Graph, checksGroup)
	if p.Bare.Run != nil && !slices.Contains(running, p.Bare.Name) {
		log.Warn(unwrapped, zap.String("check", p.Bare.Name))
	} else if p.Bare.Run == nil && len(providers.Unused) > 0 {
		log.Warn(unwrapped, zap.Strings("provided", providers.Unused))
	}
	if hidden := providers.InGroup - len(running); hidden > 0 {
		log.Warn("a check never runs: remove fx.Private beside fxhealth.AsCheck", zap.Int("hidden", hidden), zap.Strings("running", running))
	}
}
