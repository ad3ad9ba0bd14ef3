package serve

import (
	"context"
	"errors"
	"slices"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// Instruments is one protocol's wording of the four instruments that every server has.
type Instruments struct {
	Prefix, Unit string // as in "fxgrace.http." and "{request}"
	// Attributes tell one endpoint's series from another's.
	Attributes func(name string) []attribute.KeyValue
	// These are the descriptions.
	InFlight, Shed, TimedOut, Panicked string
}

// Observe reports the counts that the endpoints keep anyway, so requests pay nothing for it.
// Of the endpoints in panicsOnly, which have no limit or timeout, it reports only the panics.
func (i Instruments) Observe(meter metric.Meter, endpoints func() []*Endpoint, panicsOnly ...*Endpoint) error {
	each := func(count func(*Endpoint) int64, more ...*Endpoint) metric.Int64ObservableOption {
		return metric.WithInt64Callback(func(_ context.Context, o metric.Int64Observer) error {
			for _, e := range slices.Concat(endpoints(), more) {
				o.Observe(count(e), metric.WithAttributes(i.Attributes(e.Name)...))
			}
			return nil
		})
	}
	unit := metric.WithUnit(i.Unit)
	_, inFlight := meter.Int64ObservableUpDownCounter(i.Prefix+"in_flight", unit, metric.WithDescription(i.InFlight),
		each(func(e *Endpoint) int64 { return e.Own.Used() }))
	_, shed := meter.Int64ObservableCounter(i.Prefix+"shed", unit, metric.WithDescription(i.Shed),
		each(func(e *Endpoint) int64 { return e.Shed.Load() }))
	_, timedOut := meter.Int64ObservableCounter(i.Prefix+"timed_out", unit, metric.WithDescription(i.TimedOut),
		each(func(e *Endpoint) int64 { return e.TimedOut.Load() }))
	_, panicked := meter.Int64ObservableCounter(i.Prefix+"panicked", unit, metric.WithDescription(i.Panicked),
		each(func(e *Endpoint) int64 { return e.Panicked.Load() }, panicsOnly...))
	return errors.Join(inFlight, shed, timedOut, panicked)
}
