package fxops_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"strings"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxops"
)

// An app's own counter is served beside the modules' metrics.
func Example() {
	ctx := context.Background()
	var admin *fxhttp.AdminServer
	app := fx.New(fxdrain.Module, fxhealth.Module, fxops.Module,
		fx.Invoke(func(meters fxops.MeterProvider) error {
			placed, err := meters.Meter("shop").Int64Counter("orders.placed")
			placed.Add(ctx, 3)
			return err
		}),
		draintest.Option, fx.NopLogger, fx.Provide(zap.NewNop), fx.Populate(&admin), // only for this example
	)
	if err := app.Start(ctx); err != nil {
		log.Fatal(err)
	}
	defer func() { fmt.Println("stopped:", app.Stop(ctx)) }()

	resp, err := http.Get("http://" + admin.Addr().String() + "/metrics")
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	page, _ := io.ReadAll(resp.Body)
	for line := range strings.Lines(string(page)) {
		if strings.HasPrefix(line, "fxgrace_") || strings.HasPrefix(line, "orders_") {
			fmt.Print(line)
		}
	}
	// Output:
	// fxgrace_health_ready 1
	// orders_placed_total 3
	// stopped: <nil>
}
