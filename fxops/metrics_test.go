package fxops_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxops"
	"github.com/fxgrace/fxgrace/internal/meters"
)

var hello = fx.Options(fxhttp.Module, fx.Provide(fxhttp.AsRoute(func() fxhttp.Route {
	return fxhttp.Route{Pattern: "GET /hello", Handler: http.NotFoundHandler()}
})))

var modulesLines = []string{"\nfxgrace_health_ready 1\n", "\n" + `fxgrace_http_shed_total{http_request_method="GET",http_route="/hello"} 0` + "\n"}

func TestMetricsHaveTheModulesAndTheProcess(t *testing.T) {
	t.Parallel()
	a := start(t, fx.Module("nested", hello))
	a.wants("GET /metrics", "", "200", modulesLines...)
	a.wants("GET /metrics", "", "200", "\ngo_goroutines ", "\nprocess_start_time_seconds 1.")
	if runtime.GOOS == "linux" {
		a.wants("GET /metrics", "", "200", "\nprocess_resident_memory_bytes ", "\nprocess_open_fds ", "\nprocess_max_fds ")
	}
}

func TestTheAppsOwnProviderGetsTheMetricsToo(t *testing.T) {
	t.Parallel()
	reader := sdk.NewManualReader()
	a := start(t, hello, fx.Provide(func() metric.MeterProvider { return sdk.NewMeterProvider(sdk.WithReader(reader)) }))
	a.wants("GET /metrics", "", "200", modulesLines...)
	var data metricdata.ResourceMetrics
	if err := reader.Collect(t.Context(), &data); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"fxgrace.health.ready", "fxgrace.http.shed"} {
		if !strings.Contains(fmt.Sprint(data.ScopeMetrics), name) {
			t.Errorf("the app's provider has no %s", name)
		}
	}
}

func TestAnAppThatAdoptsOurProviderCountsOnce(t *testing.T) {
	t.Parallel()
	a := start(t,
		fx.Provide(func(m fxops.MeterProvider) metric.MeterProvider { return m }),
		fx.Invoke(func(p meters.Providers) error { // as a module does
			return p.Each(func(m metric.MeterProvider) error {
				must(m.Meter("module").Int64Counter("runs")).Add(t.Context(), 1)
				return nil
			})
		}))
	a.wants("GET /metrics", "", "200", "\nruns_total 1\n")
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestEachKindOfInstrumentIsWritten(t *testing.T) {
	t.Parallel()
	var provider fxops.MeterProvider
	a, ctx := start(t, fx.Populate(&provider)), t.Context()
	meter := provider.Meter("shop")
	must(meter.Float64Counter("shop.sent", metric.WithUnit("By"), metric.WithDescription("Two\nlines \\"))).
		Add(ctx, 1.5, metric.WithAttributes(attribute.String("to.whom", "a\"b\\\n} 1\xff"), attribute.Int("1st", 7)))
	must(meter.Int64UpDownCounter("shop.carts")).Add(ctx, -2)
	must(meter.Float64Gauge("shop.heat")).Record(ctx, 0.25)
	waits := must(meter.Int64Histogram("shop.wait", metric.WithUnit("s"), metric.WithExplicitBucketBoundaries(1, 2.5)))
	for _, wait := range []int64{1, 2, 9} {
		waits.Record(ctx, wait)
	}
	a.wants("GET /metrics", "", "200", "# TYPE shop_carts gauge\nshop_carts -2\n", "# TYPE shop_heat gauge\nshop_heat 0.25\n", `
# HELP shop_sent_bytes_total Two\nlines \\
# TYPE shop_sent_bytes_total counter
shop_sent_bytes_total{key_1st="7",to_whom="a\"b\\\n} 1`+"\ufffd"+`"} 1.5
`, `
# TYPE shop_wait_seconds histogram
shop_wait_seconds_bucket{le="1"} 1
shop_wait_seconds_bucket{le="2.5"} 2
shop_wait_seconds_bucket{le="+Inf"} 3
shop_wait_seconds_sum 12
shop_wait_seconds_count 3
`)
}

func TestABadInstrumentCostsOnlyItself(t *testing.T) {
	t.Parallel()
	var provider fxops.MeterProvider
	a, ctx := start(t, hello, fx.Populate(&provider)), t.Context()
	meter := provider.Meter("shop")
	must(meter.Int64ObservableGauge("broken", metric.WithInt64Callback(func(context.Context, metric.Int64Observer) error {
		return errors.New("no answer from postgres://u:hunter2@db")
	})))
	must(meter.Int64Counter("twice")).Add(ctx, 1)
	must(provider.Meter("other").Int64Counter("twice")).Add(ctx, 1)
	must(meter.Int64Counter("clash")).Add(ctx, 1, metric.WithAttributes(attribute.Int("a.b", 1), attribute.Int("a_b", 2)))

	page := a.wants("GET /metrics", "", "200", modulesLines...)
	if strings.Count(page, "\ntwice_total ") != 1 || strings.Contains(page, "clash") {
		t.Errorf("Prometheus would refuse:\n%s", page)
	}
	for _, want := range []string{"no answer from", "twice_total: two instruments", `clash_total: the attribute "a_b"`} {
		if log := a.log(); !strings.Contains(log, want) || strings.Contains(log, "hunter2") {
			t.Errorf("want %q, and no password, in:\n%s", want, log)
		}
	}
}
