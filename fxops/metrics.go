package fxops

import (
	"errors"
	"net/http"

	"go.opentelemetry.io/otel/metric"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxops/internal/exposition"
	"github.com/fxgrace/fxgrace/internal/redact"
)

// MeterProvider is the provider behind /metrics. Take it from the graph to put instruments
// of your own there, or to give it to otelhttp. It has a type of its own so that the app
// remains free to provide a metric.MeterProvider.
type MeterProvider interface{ metric.MeterProvider }

// maxSeries bounds each instrument. The SDK's own limit would merge the states
// of an app's consumers once it has a few hundred partitions.
const maxSeries = 20_000

// metrics is a provider that is read only when /metrics is asked for, so it has nothing to start, flush or stop.
type metrics struct {
	provider *sdk.MeterProvider
	reader   *sdk.ManualReader
}

func newMetrics() *metrics {
	reader := sdk.NewManualReader()
	return &metrics{reader: reader, provider: sdk.NewMeterProvider(sdk.WithReader(reader), sdk.WithCardinalityLimit(maxSeries))}
}

// handler serves all that it could collect. One failing instrument must not blind every alert.
func (m *metrics) handler(log *zap.Logger) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var collected metricdata.ResourceMetrics
		err := m.reader.Collect(r.Context(), &collected)
		page := exposition.NewPage()
		page.AddProcess()
		page.AddCollected(collected)
		if err := errors.Join(err, page.Err()); err != nil && r.Context().Err() == nil {
			log.Warn("some metrics were left out of /metrics", zap.Error(redact.Error(err)))
		}
		w.Header().Set("Content-Type", exposition.ContentType)
		_, _ = w.Write(page.Bytes()) // fails only if the client has gone
	}
}
