//go:build unix

package outbox_test

import (
	"context"
	"database/sql"
	"os"
	"regexp"
	"strings"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/outbox"
)

// List these in fx.New, beside a constructor of *sql.DB.
var modules = fx.Options(fxdrain.Module, fxqueue.Module, outbox.Module)

func placeOrder(ctx context.Context, db *sql.DB, events *outbox.Outbox, id string, order []byte) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if _, err := tx.ExecContext(ctx, "INSERT INTO orders VALUES ($1, $2)", id, string(order)); err != nil {
		return err
	}
	if err := events.Add(ctx, tx, fxqueue.Outgoing{Subject: "orders.placed", ID: id, Data: order}); err != nil {
		return err
	}
	return tx.Commit()
}

func sampleWorks(w *world) {
	sample := regexp.MustCompile("(?s)```go\nimport .*?\n(.*?)```").FindSubmatch(must(os.ReadFile("../../../docs/publishing.md")))[1]
	if !strings.Contains(string(must(os.ReadFile("sample_test.go"))), string(sample)) {
		w.Fatal("the code in this file is not the manual's")
	}
	w.exec("CREATE TABLE orders (id TEXT PRIMARY KEY, body TEXT)")
	var events *outbox.Outbox
	app := fxtest.New(w, modules, draintest.Option, fx.NopLogger, fx.Supply(w.db, zap.NewNop()), fx.Populate(&events),
		fx.Decorate(func(o fxqueue.Options) fxqueue.Options { o.URL = w.broker.URL(); return o }))
	defer app.RequireStart().RequireStop()
	if err := placeOrder(w.Context(), w.db, events, "A-1", []byte("tea")); err != nil {
		w.Fatal(err)
	}
	w.awaitRows("true", 0)
	w.wantIDs("A-1")
}
