package fxhealth_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
)

func Example() {
	newPoolCheck := func() fxhealth.Check {
		return fxhealth.Check{Name: "postgres", Run: func(context.Context) error { return nil }}
	}
	var probes *fxhealth.Probes
	app := fx.New(
		fx.NopLogger, fx.Provide(zap.NewNop),
		fxdrain.Module, fxhealth.Module,
		fx.Provide(fxhealth.AsCheck(newPoolCheck)),
		fx.Populate(&probes),
	)
	ask := func() {
		w := httptest.NewRecorder()
		probes.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/health/ready", nil))
		fmt.Print(w.Code, " ", w.Body)
	}

	release := probes.Hold("warming the cache")
	if err := app.Start(context.Background()); err != nil {
		log.Fatal(err)
	}
	ask()
	release()
	ask()
	if err := app.Stop(context.Background()); err != nil {
		log.Fatal(err)
	}
	ask()
	// Output:
	// 503 {"status":"not_ready","checks":{"postgres":{"status":"up"}},"holds":["warming the cache"]}
	// 200 {"status":"ready","checks":{"postgres":{"status":"up"}}}
	// 503 {"status":"draining","checks":{"postgres":{"status":"up"}}}
}
