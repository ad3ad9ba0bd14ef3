package handle

import (
	"cmp"
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// Histograms is Config.Durations, which all handlers share. It has one instrument for each provider.
type Histograms []metric.Float64Histogram

// Add makes the instrument in provider.
func (h *Histograms) Add(provider metric.MeterProvider) error {
	histogram, err := provider.Meter(Scope).Float64Histogram("messaging.process.duration",
		metric.WithDescription("Duration of processing operation."), metric.WithUnit("s"),
		metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10))
	*h = append(*h, histogram)
	return err
}

// durations records how long one handler takes. Its attributes are made once, so that a message allocates none.
type durations struct {
	histograms Histograms
	labels     map[string][]metric.RecordOption // by error type, and empty for success
}

// newDurations returns nil if there are no histograms.
func newDurations(histograms Histograms, origin Origin) *durations {
	if len(histograms) == 0 {
		return nil
	}
	// The destination is not the message's subject, which may hold an ID.
	common := []attribute.KeyValue{
		attrSystem.String("nats"), attrOperationName.String("process"), attrDestination.String(cmp.Or(origin.Stream, origin.Subscription)),
	}
	if group := cmp.Or(origin.Consumer, origin.Queue); group != "" {
		common = append(common, attrGroup.String(group))
	}
	t := &durations{histograms: histograms, labels: map[string][]metric.RecordOption{"": {metric.WithAttributes(common...)}}}
	for _, kind := range errorTypes {
		t.labels[kind] = []metric.RecordOption{metric.WithAttributes(append(common, attrErrorType.String(kind))...)}
	}
	return t
}

func (t *durations) record(ctx context.Context, took time.Duration, err error) {
	var kind string
	if err != nil {
		kind = errorType(err)
	}
	for _, h := range t.histograms {
		h.Record(ctx, took.Seconds(), t.labels[kind]...)
	}
}
