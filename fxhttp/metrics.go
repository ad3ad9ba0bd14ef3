package fxhttp

import (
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
	return errors.Join(instruments.Observe(meter, d.router.endpoints, d.front.Endpoint), instruments.ObserveAdaptive(meter, d.admission.limiter))
}
