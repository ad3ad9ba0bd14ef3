package fxgrpc

import (
	"errors"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/fxgrace/fxgrace/internal/serve"
)

var instruments = serve.Instruments{
	Prefix: "fxgrace.grpc.", Unit: "{call}",
	Attributes: func(name string) []attribute.KeyValue {
		return []attribute.KeyValue{attribute.String("rpc.method", strings.TrimPrefix(name, "/"))}
	},
	InFlight: "Calls and streams that hold a concurrency slot.",
	Shed:     "Calls refused by a concurrency limit.",
	TimedOut: "Calls ended by the default deadline.",
	Panicked: "Calls whose handler or interceptor panicked.",
}

// observe registers the server's instruments.
func (c *calls) observe(provider metric.MeterProvider) error {
	meter := provider.Meter("github.com/fxgrace/fxgrace/fxgrpc")
	return errors.Join(instruments.Observe(meter, c.endpoints), instruments.ObserveAdaptive(meter, c.limiter))
}
