// Package meters finds the MeterProviders that a module reports to. There can be two: the
// app's own, and the one behind fxops's /metrics. fx allows one value of a type, so fxops
// gives its own a name.
package meters

import (
	"go.opentelemetry.io/otel/metric"
	"go.uber.org/fx"
)

// Providers is a field for a module's fx.In struct. fx fills it, and either provider may be nil.
type Providers struct {
	fx.In

	App metric.MeterProvider `optional:"true"`
	Ops metric.MeterProvider `optional:"true" name:"fxops"`
}

// Each calls register once for each provider that there is, and stops at the first error.
// An app may pass fxops's provider on as its own, which must not double the counts.
func (p Providers) Each(register func(metric.MeterProvider) error) error {
	if p.App != nil {
		if err := register(p.App); err != nil {
			return err
		}
	}
	if p.Ops == nil || p.Ops == p.App {
		return nil
	}
	return register(p.Ops)
}
