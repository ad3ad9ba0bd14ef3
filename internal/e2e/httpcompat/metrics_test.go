package httpcompat

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestMetrics(t *testing.T) {
	t.Parallel()
	reader, g := sdk.NewManualReader(), hang(t)
	s := start(t, http1, nil, handle("/crash/{id}", explode), route(fxhttp.Route{Pattern: "/slow/", Handler: g, Timeout: soon, MaxInFlight: 1}),
		fx.Provide(func() metric.MeterProvider { return sdk.NewMeterProvider(sdk.WithReader(reader)) }))
	for i := range 3 {
		s.get(fmt.Sprint("/crash/", i))
		s.get(fmt.Sprint("/slow/", i))
	}
	want := map[string]int64{
		"fxgrace.http.in_flight /slow/": 1, "fxgrace.http.timed_out /slow/": 1, "fxgrace.http.shed /slow/": 2, "fxgrace.http.panicked /crash/{id}": 3,
	}
	testkit.Until(t, fmt.Sprint("the metrics are ", want), func() bool {
		var data metricdata.ResourceMetrics
		if err := reader.Collect(t.Context(), &data); err != nil {
			t.Fatal(err)
		}
		got := map[string]int64{}
		ours := slices.IndexFunc(data.ScopeMetrics, func(s metricdata.ScopeMetrics) bool { return strings.HasSuffix(s.Scope.Name, "/fxhttp") })
		for _, m := range data.ScopeMetrics[ours].Metrics {
			if strings.HasPrefix(m.Name, "fxgrace.http.adaptive.") { // the next test has these
				continue
			}
			for _, point := range m.Data.(metricdata.Sum[int64]).DataPoints {
				if pattern, _ := point.Attributes.Value("http.route"); point.Value != 0 {
					got[m.Name+" "+pattern.AsString()] = point.Value
				}
			}
		}
		return maps.Equal(got, want)
	})
}

func TestOurSeriesJoinWithOtelhttps(t *testing.T) {
	t.Parallel()
	reader := sdk.NewManualReader()
	provider := sdk.NewMeterProvider(sdk.WithReader(reader))
	measured := otelhttp.NewHandler(http.HandlerFunc(hello), "test", otelhttp.WithMeterProvider(provider)).ServeHTTP
	var server *fxhttp.Server
	app := fx.New(fx.NopLogger, fx.Supply(zap.NewNop()), fxdrain.Module, draintest.Option, fxhttp.Module, fx.Populate(&server),
		fx.Provide(func() metric.MeterProvider { return provider }),
		handle("GET /orders/{id}", measured), handle("DELETE \t /orders/{id}", measured), handle("GET shop.test/orders/{id}", measured))
	if app.Err() != nil {
		t.Fatal(app.Err())
	}
	server.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/orders/1", nil))
	server.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodDelete, "/orders/1", nil))
	server.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "http://shop.test/orders/1", nil))

	var data metricdata.ResourceMetrics
	if err := reader.Collect(t.Context(), &data); err != nil {
		t.Fatal(err)
	}
	var ours, theirs []attribute.Set
	for _, scope := range data.ScopeMetrics {
		for _, m := range scope.Metrics {
			switch m.Name {
			case "fxgrace.http.shed":
				for _, point := range m.Data.(metricdata.Sum[int64]).DataPoints {
					ours = append(ours, point.Attributes)
				}
			case "http.server.request.duration":
				for _, point := range m.Data.(metricdata.Histogram[float64]).DataPoints {
					theirs = append(theirs, point.Attributes)
				}
			}
		}
	}
	if len(ours) != 3 {
		t.Errorf("three routes have %d series", len(ours))
	}
	key := func(s attribute.Set) string { // otelhttp's metrics do not tell hosts apart
		method, _ := s.Value("http.request.method")
		route, _ := s.Value("http.route")
		return method.AsString() + "|" + route.AsString()
	}
	for _, our := range ours {
		if !slices.ContainsFunc(theirs, func(their attribute.Set) bool { return key(their) == key(our) }) {
			t.Errorf("otelhttp has no series for %s", key(our))
		}
	}
}

func TestTheAdaptiveLimitIsAMetric(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, pool := sdk.NewManualReader(), make(chan struct{}, 10)
		var server *fxhttp.Server
		app := fx.New(fx.NopLogger, fx.Supply(zap.NewNop()), fxdrain.Module, draintest.Option, fxhttp.Module, fx.Populate(&server),
			fx.Provide(func() metric.MeterProvider { return sdk.NewMeterProvider(sdk.WithReader(reader)) }),
			handle("/quiet", hello), stream("/feed", hello),
			handle("/orders", func(http.ResponseWriter, *http.Request) { // 500 a second at most
				pool <- struct{}{}
				time.Sleep(20 * time.Millisecond)
				<-pool
			}))
		if app.Err() != nil {
			t.Fatal(app.Err())
		}
		var requests sync.WaitGroup
		defer requests.Wait()
		for _, perSecond := range []int{250, 250, 250, 1500, 1500, 1500} {
			for range perSecond {
				requests.Go(func() { server.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/orders", nil)) })
				time.Sleep(time.Second / time.Duration(perSecond))
			}
		}

		var data metricdata.ResourceMetrics
		if err := reader.Collect(t.Context(), &data); err != nil {
			t.Fatal(err)
		}
		got := map[string]int64{}
		for _, m := range data.ScopeMetrics[0].Metrics {
			if gauge, ok := m.Data.(metricdata.Gauge[int64]); ok {
				for _, point := range gauge.DataPoints {
					pattern, _ := point.Attributes.Value("http.route")
					got[m.Name+pattern.AsString()] = point.Value
				}
			}
		}
		const name = "fxgrace.http.adaptive."
		limit := got[name+"limit/orders"]
		if limit < 1 || limit > 100 || !maps.Equal(got, map[string]int64{name + "limit/orders": limit, name + "limit/quiet": 0, name + "cpu_limited": 0}) {
			t.Errorf("with a pool of 10 overloaded, the gauges are %v", got)
		}
	})
}
