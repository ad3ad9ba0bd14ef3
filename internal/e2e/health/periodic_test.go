package health_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/metric"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxfatal"
)

func TestPeriodicMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader := sdk.NewManualReader()
		var sup *fxfatal.Supervisor
		app := fxtest.New(t, fx.NopLogger, fxdrain.Module, fxfatal.Module, draintest.Option, fx.Supply(zap.NewNop()), fx.Populate(&sup),
			fx.Provide(func() metric.MeterProvider { return sdk.NewMeterProvider(sdk.WithReader(reader)) }))
		defer app.RequireStart().RequireStop()
		runs := 0
		sup.Every("flaky", time.Second, func(context.Context) error {
			if runs++; runs == 3 {
				return nil
			}
			return errors.New("refused")
		})
		sup.Every("slow", time.Second, func(context.Context) error { time.Sleep(10 * time.Second); return nil })
		time.Sleep(4500 * time.Millisecond)

		var all metricdata.ResourceMetrics
		if err := reader.Collect(t.Context(), &all); err != nil {
			t.Fatal(err)
		}
		got := map[string]int64{}
		for _, m := range all.ScopeMetrics[0].Metrics {
			gauge, _ := m.Data.(metricdata.Gauge[int64])
			sum, _ := m.Data.(metricdata.Sum[int64])
			for _, point := range append(gauge.DataPoints, sum.DataPoints...) {
				name, _ := point.Attributes.Value("name")
				got[fmt.Sprint(m.Name, " ", name.AsString())] = point.Value
			}
		}
		if want := map[string]int64{
			"fxgrace.periodic.failed flaky": 4, "fxgrace.periodic.failures_in_a_row flaky": 2, "fxgrace.periodic.hung flaky": 0,
			"fxgrace.periodic.failed slow": 0, "fxgrace.periodic.failures_in_a_row slow": 0, "fxgrace.periodic.hung slow": 1,
		}; !maps.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}
