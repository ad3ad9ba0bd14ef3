// Package sqlcheck checks a database for fxhealth. It is a package of its own so that an
// app without a database does not link database/sql.
package sqlcheck

import (
	"context"
	"database/sql"
	"errors"
)

// Ping returns the Run of an fxhealth.Check that tells a busy pool from a dead database.
//
// It pings through db while that has a connection to spare. When all are in use, a ping
// would wait behind the queries and time out, and every replica would turn unready just as
// all are needed. It then asks the database itself, over one more connection, which it
// closes again. open must return a new handle to the same database, as [sql.Open] does.
func Ping(db *sql.DB, open func() (*sql.DB, error)) func(context.Context) error {
	return func(ctx context.Context) error {
		if s := db.Stats(); s.MaxOpenConnections == 0 || s.InUse < s.MaxOpenConnections {
			return db.PingContext(ctx)
		}
		direct, err := open()
		if err != nil {
			return err
		}
		if direct == nil || direct == db { // closing it would close the app's pool
			return errors.New("sqlcheck: Ping's open must return a new *sql.DB, as sql.Open does")
		}
		defer direct.Close()
		if err := direct.PingContext(ctx); !isFull(err) {
			return err
		}
		return nil
	}
}

// isFull says whether PostgreSQL answered that it has too many connections, and so is alive.
func isFull(err error) bool {
	const tooManyConnections = "53300"
	refusal, ok := errors.AsType[interface {
		error
		SQLState() string
	}](err)
	return ok && refusal.SQLState() == tooManyConnections
}
