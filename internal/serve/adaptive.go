package serve

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/limiter"
)

// NewLimiter returns a server's adaptive limiter, which logs when a limit engages or lifts.
// kind is the protocol's word for what has a limit of its own: "route" or "method".
// underTest says that the app lists draintest.Option.
func NewLimiter(log *zap.Logger, kind string, underTest bool) *limiter.Limiter {
	l := limiter.New(func(e limiter.Event) {
		fields := []zap.Field{zap.String("reason", e.Reason), zap.String("limit", "cpu")}
		if e.Route != "" {
			fields = []zap.Field{zap.String("reason", e.Reason), zap.String("limit", kind), zap.String(kind, e.Route)}
		}
		if e.Engaged {
			log.Warn("adaptive limit engaged", fields...)
		} else {
			log.Info("adaptive limit lifted", fields...)
		}
	})
	if underTest {
		l.IgnoreCPU()
	}
	return l
}

// ObserveAdaptive reports the state of l, unless that is nil. The endpoints of a mounted
// router are summed under their route, so that clients cannot add series.
func (i Instruments) ObserveAdaptive(meter metric.Meter, l *limiter.Limiter) error {
	if l == nil {
		return nil
	}
	_, limit := meter.Int64ObservableGauge(i.Prefix+"adaptive.limit", metric.WithUnit(i.Unit),
		metric.WithDescription("The adaptive concurrency limit, or 0 while there is none."),
		metric.WithInt64Callback(func(_ context.Context, o metric.Int64Observer) error {
			for name, limit := range l.Limits() {
				o.Observe(int64(limit), metric.WithAttributes(i.Attributes(name)...))
			}
			return nil
		}))
	_, cpu := meter.Int64ObservableGauge(i.Prefix+"adaptive.cpu_limited",
		metric.WithDescription("1 while requests are refused for want of CPU, and otherwise 0."),
		metric.WithInt64Callback(func(_ context.Context, o metric.Int64Observer) error {
			var limited int64
			if l.ShortOfCPU() {
				limited = 1
			}
			o.Observe(limited)
			return nil
		}))
	return errors.Join(limit, cpu)
}
