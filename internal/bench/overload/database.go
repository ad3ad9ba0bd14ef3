//go:build unix

package main

import (
	"context"
	"database/sql"
	"fmt"
	"net/http"
	"os"

	"github.com/go-chi/chi/v5"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib" // the "pgx" driver
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhealth/sqlcheck"
	"github.com/fxgrace/fxgrace/fxhttp"
)

// database/sql serves its waiters in random order, and pgxpool in the order of arrival.
const sqlPool, pgxPool = "database/sql", "pgxpool"

const report = "SELECT pg_sleep(0.02)"

// database is either kind of pool.
type database struct{ query, check func(context.Context) error }

var queryService = fx.Provide(openDatabase, fxhttp.AsRoute(newRouter),
	fxhealth.AsCheck(func(db database) fxhealth.Check { return fxhealth.Check{Name: "postgres", Run: db.check} }))

func openDatabase(lc fx.Lifecycle) (database, error) {
	url := os.Getenv("DATABASE_URL")
	if os.Getenv("POOL") == pgxPool {
		return openPgxPool(lc, url)
	}
	open := func() (*sql.DB, error) { return sql.Open("pgx", url) }
	db, err := open()
	if err != nil {
		return database{}, err
	}
	lc.Append(fx.StopHook(db.Close))
	db.SetMaxOpenConns(poolSize)
	db.SetMaxIdleConns(poolSize)
	return database{func(ctx context.Context) error { _, err := db.ExecContext(ctx, report); return err }, sqlcheck.Ping(db, open)}, nil
}

func openPgxPool(lc fx.Lifecycle, url string) (database, error) {
	pool, err := pgxpool.New(context.Background(), fmt.Sprint(url, " pool_max_conns=", poolSize))
	if err != nil {
		return database{}, err
	}
	lc.Append(fx.StopHook(pool.Close))
	check := func(ctx context.Context) error {
		if s := pool.Stat(); s.IdleConns() > 0 || s.TotalConns() < s.MaxConns() {
			return pool.Ping(ctx)
		}
		conn, err := pgx.ConnectConfig(ctx, pool.Config().ConnConfig)
		if err != nil {
			return err
		}
		defer conn.Close(ctx)
		return conn.Ping(ctx)
	}
	return database{func(ctx context.Context) error { _, err := pool.Exec(ctx, report); return err }, check}, nil
}

func newRouter(db database) fxhttp.Route {
	r := chi.NewRouter()
	r.Get("/orders/{id}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "tea") })
	r.Get("/reports/{id}", func(w http.ResponseWriter, r *http.Request) {
		if db.query(r.Context()) != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	return fxhttp.Route{Pattern: "/", Handler: r}
}
