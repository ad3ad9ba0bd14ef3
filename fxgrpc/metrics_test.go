package fxgrpc_test

import (
	"context"
	"maps"
	"testing"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
	"go.uber.org/fx"
	"google.golang.org/grpc/codes"

	"github.com/fxgrace/fxgrace/fxgrpc"
)

type provider struct {
	noop.MeterProvider

	meter meter
}

func (p provider) Meter(string, ...metric.MeterOption) metric.Meter { return p.meter }

// meter keeps the instruments' callbacks, so that this module need not require an SDK.
type meter struct {
	noop.Meter

	callbacks map[string]metric.Int64Callback
}

func (m meter) Int64ObservableCounter(name string, options ...metric.Int64ObservableCounterOption) (metric.Int64ObservableCounter, error) {
	m.callbacks[name] = metric.NewInt64ObservableCounterConfig(options...).Callbacks()[0]
	return noop.Int64ObservableCounter{}, nil
}

func (m meter) Int64ObservableUpDownCounter(name string, options ...metric.Int64ObservableUpDownCounterOption) (metric.Int64ObservableUpDownCounter, error) {
	m.callbacks[name] = metric.NewInt64ObservableUpDownCounterConfig(options...).Callbacks()[0]
	return noop.Int64ObservableUpDownCounter{}, nil
}

// reading keeps one instrument's values that are not zero.
type reading struct {
	noop.Int64Observer

	name   string
	values map[string]int64
}

func (r reading) Observe(n int64, options ...metric.ObserveOption) {
	attributes := metric.NewObserveConfig(options).Attributes()
	if method, _ := attributes.Value("rpc.method"); n != 0 {
		r.values[r.name+" /"+method.AsString()] = n
	}
}

func TestMetricsCountByMethod(t *testing.T) {
	t.Parallel()
	g, m := newGate(t), meter{callbacks: map[string]metric.Int64Callback{}}
	a := start(t, handlers{stream: func(duplex) error { panic("lost") }}, g.stuckService(),
		fx.Provide(func() metric.MeterProvider { return provider{meter: m} }),
		configured(func(o *fxgrpc.Options) { o.MaxInFlight, o.CallTimeout = 1, 10*time.Millisecond }))
	c := a.dial()
	wantCode(t, c.callStuck(t.Context()), codes.DeadlineExceeded)
	_, _, _ = c.call(t.Context()), c.call(t.Context()), c.stream(t.Context())

	got := map[string]int64{}
	for name, collect := range m.callbacks {
		_ = collect(context.Background(), reading{name: name, values: got})
	}
	want := map[string]int64{
		"fxgrace.grpc.in_flight " + stuckMethod: 1, "fxgrace.grpc.shed " + unaryMethod: 2,
		"fxgrace.grpc.timed_out " + stuckMethod: 1, "fxgrace.grpc.panicked " + streamMethod: 1,
	}
	if !maps.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}
