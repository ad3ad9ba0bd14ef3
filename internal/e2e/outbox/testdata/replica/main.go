// Replica posts entries to a few accounts until it is stopped, each with its event. It rolls one in five back.
package main

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxfatal"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/outbox"
)

func main() {
	fx.New(fx.NopLogger, fxdrain.Module, fxfatal.Module, fxqueue.Module, outbox.Module,
		fx.Provide(func() (*sql.DB, error) { return sql.Open("pgx", os.Getenv("DATABASE_URL")) }),
		fx.Invoke(func(sup *fxfatal.Supervisor, seq *fxdrain.Sequence, db *sql.DB, events *outbox.Outbox) {
			go func() { <-seq.Started(); fmt.Println("started") }()
			if os.Getenv("ONLY_RELAY") != "" {
				return
			}
			db.SetMaxIdleConns(3) // the writer's and the relay's two: each new one costs PostgreSQL a process
			sup.Every("post", 100*time.Millisecond, func(ctx context.Context) error {
				_ = post(ctx, db, events) // the test reads what was committed from the table
				return nil
			})
		}),
	).Run()
}

func post(ctx context.Context, db *sql.DB, events *outbox.Outbox) error {
	var backlog int // is kept short, so that the test takes no longer on a machine whose broker is slow
	if err := db.QueryRowContext(ctx, `SELECT count(*) FROM fxgrace_outbox`).Scan(&backlog); err != nil || backlog > 40 {
		return err
	}
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	id, account := rand.Text(), mathrand.N(5)
	if _, err := tx.ExecContext(ctx, `WITH a AS (UPDATE accounts SET entries = entries + 1 WHERE id = $1 RETURNING id, entries)
		INSERT INTO entries SELECT id, entries, $2 FROM a`, account, id); err != nil {
		return err
	}
	if err := events.Add(ctx, tx, fxqueue.Outgoing{Subject: fmt.Sprint("accounts.", account), ID: id}); err != nil {
		return err
	}
	time.Sleep(mathrand.N(80 * time.Millisecond)) // so that commits overtake each other
	if mathrand.N(5) == 0 {
		return nil
	}
	return tx.Commit()
}
