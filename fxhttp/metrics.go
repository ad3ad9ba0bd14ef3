package fxhttp

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/fxgrace/fxgrace/internal/serve"
)

var instruments = serve.Instruments{
	Prefix: "fxgrace.http.", Unit: "{request}",
	Attribute: func(pattern string) attribute.KeyValue { return attribute.String("http.route", pattern) },
	InFlight:  "Requests and streams that hold a concurrency slot.",
	Shed:      "Requests refused by a concurrency limit.",
	TimedOut:  "Requests ended by their timeout.",
	Panicked:  "Requests whose handler or middleware panicked.",
}

// observe registers the server's instruments. provider may be nil.
func (d *dispatcher) observe(provider metric.MeterProvider) error {
	if provider == nil {
		return nil
	}
	meter := provider.Meter("github.com/fxgrace/fxgrace/fxhttp")
	return errors.Join(instruments.Observe(meter, d.router.endpoints, d.front.Endpoint), d.observeAdaptive(meter))
}

func (d *dispatcher) observeAdaptive(meter metric.Meter) error {
	if d.admission.limiter == nil {
		return nil
	}
	_, limit := meter.Int64ObservableGauge("fxgrace.http.adaptive.limit", metric.WithUnit("{request}"),
		metric.WithDescription("The route's adaptive concurrency limit, or 0 while it has none."),
		metric.WithInt64Callback(func(_ context.Context, o metric.Int64Observer) error {
			for _, rt := range d.router.routes {
				if rt.gate.adaptive != nil {
					o.Observe(int64(rt.gate.adaptive.Limit()), metric.WithAttributes(instruments.Attribute(rt.pattern())))
				}
			}
			return nil
		}))
	_, cpu := meter.Int64ObservableGauge("fxgrace.http.adaptive.cpu_limited",
		metric.WithDescription("1 while requests are refused for want of CPU, and otherwise 0."),
		metric.WithInt64Callback(func(_ context.Context, o metric.Int64Observer) error {
			var limited int64
			if d.admission.limiter.ShortOfCPU() {
				limited = 1
			}
			o.Observe(limited)
			return nil
		}))
	return errors.Join(limit, cpu)
}
