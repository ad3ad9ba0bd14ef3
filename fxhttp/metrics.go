package fxhttp

import (
	"errors"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/fxgrace/fxgrace/internal/serve"
)

var instruments = serve.Instruments{
	Prefix: "fxgrace.http.", Unit: "{request}",
	Attributes: routeAttributes,
	InFlight:   "Requests and streams that hold a concurrency slot.",
	Shed:       "Requests refused by a concurrency limit.",
	TimedOut:   "Requests ended by their timeout.",
	Panicked:   "Requests whose handler or middleware panicked.",
}

// routeAttributes splits a pattern, "[METHOD ][HOST]/PATH", as OpenTelemetry's conventions do,
// so that our series join with otelhttp's. A name with no path, "(middleware)", stays whole.
func routeAttributes(pattern string) []attribute.KeyValue {
	path := max(0, strings.IndexByte(pattern, '/'))
	host := strings.LastIndexAny(pattern[:path], " \t") + 1
	attributes := []attribute.KeyValue{attribute.String("http.route", pattern[path:])}
	if method := strings.TrimSpace(pattern[:host]); method != "" {
		attributes = append(attributes, attribute.String("http.request.method", method))
	}
	if host < path {
		attributes = append(attributes, attribute.String("server.address", pattern[host:path]))
	}
	return attributes
}

// observe registers the server's instruments.
func (d *dispatcher) observe(provider metric.MeterProvider) error {
	meter := provider.Meter("github.com/fxgrace/fxgrace/fxhttp")
	return errors.Join(instruments.Observe(meter, d.router.endpoints, d.front.Endpoint), instruments.ObserveAdaptive(meter, d.admission.limiter))
}
