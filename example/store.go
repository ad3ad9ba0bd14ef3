package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"go.uber.org/fx"
	_ "modernc.org/sqlite" // the "sqlite" driver

	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhealth/sqlcheck"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/outbox"
)

// schema is version 3, together with the table that the outbox makes. Version 2 had no
// outbox. Version 1 had only orders, and its replicas insert rows by position. The times
// have a table of their own, so that those replicas keep working during a rollout and
// after a rollback.
const schema = `CREATE TABLE IF NOT EXISTS orders (
	id TEXT PRIMARY KEY, item TEXT NOT NULL, quantity INTEGER NOT NULL, deliveries INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS order_times (
	id TEXT PRIMARY KEY REFERENCES orders ON DELETE CASCADE, stored_unix BIGINT NOT NULL
);
CREATE INDEX IF NOT EXISTS order_times_by_age ON order_times (stored_unix)`

// databaseCheck is the name of the store's health check.
const databaseCheck = "database"

// store keeps orders in PostgreSQL or SQLite. Both take the same SQL.
type store struct {
	db     *sql.DB
	events *outbox.Outbox
}

// openDatabase's hook names no phase, so it is a resource: the pool closes after the last
// request and message, and after the outbox, which depends on it, has been flushed.
func openDatabase(lc fx.Lifecycle, cfg config) (*sql.DB, error) {
	db, err := cfg.openPool()
	if err == nil {
		lc.Append(fx.StopHook(db.Close))
	}
	return db, err
}

func (cfg config) openPool() (*sql.DB, error) {
	if cfg.DatabaseURL != "" {
		return openPostgres(cfg.DatabaseURL)
	}
	return openSQLite(cfg.DataDir)
}

// newStore migrates before the first request or message.
func newStore(lc fx.Lifecycle, cfg config, db *sql.DB, events *outbox.Outbox) *store {
	migration := schema
	if cfg.DatabaseURL != "" { // the lock keeps two replicas from making the tables at the same time
		migration = "SELECT pg_advisory_xact_lock(1);" + schema
	}
	lc.Append(fx.StartHook(func(ctx context.Context) error {
		_, err := db.ExecContext(ctx, migration)
		return err
	}))
	return &store{db: db, events: events}
}

func openPostgres(address string) (*sql.DB, error) {
	cfg, err := pgx.ParseConfig(address)
	if err != nil { // it may quote the password
		return nil, errors.New("DATABASE_URL is not valid: use postgres://user:password@host:5432/database")
	}
	db := stdlib.OpenDB(*cfg)
	db.SetMaxOpenConns(32)
	db.SetMaxIdleConns(32)
	return db, nil
}

func openSQLite(dir string) (*sql.DB, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("DATA_DIR: %w", err)
	}
	db, err := sql.Open("sqlite", "file:"+url.PathEscape(filepath.Join(dir, "orders.db"))+"?_pragma=busy_timeout(5000)&_pragma=journal_mode(WAL)&_pragma=foreign_keys(1)")
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(1) // SQLite has one writer
	return db, nil
}

// newStoreCheck stays up while slow queries fill the pool: a busy database is not a dead one.
func newStoreCheck(s *store, cfg config) fxhealth.Check {
	return fxhealth.Check{Name: databaseCheck, Run: sqlcheck.Ping(s.db, cfg.openPool)}
}

// save stores an order and its event in one transaction, so that a crash leaves both or neither.
// It is idempotent, as a consumer must be: under faults a message can come twice.
func (s *store) save(ctx context.Context, o order) error {
	event, err := json.Marshal(o)
	if err != nil {
		return err
	}
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // after Commit it does nothing
	var deliveries int
	if err := tx.QueryRowContext(ctx, `INSERT INTO orders VALUES ($1, $2, $3, 1)
		ON CONFLICT (id) DO UPDATE SET deliveries = orders.deliveries + 1 RETURNING deliveries`, o.ID, o.Item, o.Quantity).Scan(&deliveries); err != nil {
		return err
	}
	if deliveries > 1 {
		return tx.Commit()
	}
	if _, err := tx.ExecContext(ctx, `INSERT INTO order_times VALUES ($1, $2) ON CONFLICT DO NOTHING`, o.ID, time.Now().Unix()); err != nil {
		return err
	}
	if err := s.events.Add(ctx, tx, fxqueue.Outgoing{Subject: storedSubject, ID: o.ID, Data: event}); err != nil {
		return err
	}
	return tx.Commit()
}

// deleteSomeBefore deletes few enough orders at a time to hold up no new ones.
// An order of schema 1 has no known age, and is never deleted.
func (s *store) deleteSomeBefore(ctx context.Context, cutoff time.Time) (deleted int64, err error) {
	result, err := s.db.ExecContext(ctx, `DELETE FROM orders WHERE id IN
		(SELECT id FROM order_times WHERE stored_unix < $1 ORDER BY stored_unix LIMIT 500)`, cutoff.Unix())
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

// find returns sql.ErrNoRows if there is no such order.
func (s *store) find(ctx context.Context, id string) (o storedOrder, err error) {
	err = s.db.QueryRowContext(ctx, `SELECT id, item, quantity, deliveries FROM orders WHERE id = $1`, id).
		Scan(&o.ID, &o.Item, &o.Quantity, &o.Deliveries)
	return o, err
}

type totals struct {
	Orders     int `json:"orders"`
	Quantity   int `json:"quantity"`
	Deliveries int `json:"deliveries"`
}

func (s *store) totals(ctx context.Context) (t totals, err error) {
	err = s.db.QueryRowContext(ctx, `SELECT count(*), coalesce(sum(quantity), 0), coalesce(sum(deliveries), 0) FROM orders`).
		Scan(&t.Orders, &t.Quantity, &t.Deliveries)
	return t, err
}
