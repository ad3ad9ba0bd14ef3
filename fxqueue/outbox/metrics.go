package outbox

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"
)

// observe registers gauges that ask the table at each collection. They are absent if it does
// not answer in time, so that a database's outage costs none of the app's other metrics.
func observe(meters metric.MeterProvider, t *table) error {
	meter := meters.Meter("github.com/fxgrace/fxgrace/fxqueue/outbox")
	events, eventsErr := meter.Int64ObservableGauge("fxgrace.outbox.backlog",
		metric.WithDescription("Committed events that no stream has confirmed yet."))
	setAside, setAsideErr := meter.Int64ObservableGauge("fxgrace.outbox.set_aside",
		metric.WithDescription("Events of the backlog that were refused, or wait behind one that was."))
	age, ageErr := meter.Float64ObservableGauge("fxgrace.outbox.oldest_age", metric.WithUnit("s"),
		metric.WithDescription("The age of the backlog's oldest event, or 0."))
	if err := errors.Join(eventsErr, setAsideErr, ageErr); err != nil {
		return err
	}
	_, err := meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		if t.dialect.Load() == nil {
			return nil
		}
		ctx, cancel := context.WithTimeout(ctx, countTime)
		defer cancel()
		if b, err := t.backlog(ctx); err == nil {
			o.ObserveInt64(events, b.events)
			o.ObserveInt64(setAside, b.setAside)
			o.ObserveFloat64(age, b.oldestSeconds)
		}
		return nil
	}, events, setAside, age)
	return err
}
