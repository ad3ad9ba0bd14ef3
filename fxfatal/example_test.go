package fxfatal_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxfatal"
)

func ExampleSupervisor_Go() {
	var sup *fxfatal.Supervisor
	app := fx.New(
		fx.NopLogger, fx.Provide(zap.NewNop),
		fxdrain.Module, fxfatal.Module,
		fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StopHook(func() { fmt.Println("pool closes") })) }),
		fx.Populate(&sup),
	)
	if err := app.Start(context.Background()); err != nil {
		log.Fatal(err)
	}

	sup.Go("indexer", func(context.Context) error { return errors.New("the table is gone") })

	// app.Run does this, and then exits 1.
	<-app.Wait()
	fmt.Println(app.Stop(context.Background()))
	// Output:
	// pool closes
	// indexer: the table is gone
}
