package outbox

import (
	"context"
	"database/sql"
	_ "embed" // the schemas
	"errors"
	"fmt"
	"strings"
)

// dialect is the SQL that differs between the databases.
type dialect struct {
	schema string
	exists string // whether the table does
	listed string // a condition: the row's position is in the parameter %s, a list with commas
	age    string // of a row, in seconds by the database's clock
	// lock's first column says whether this transaction got the lane $1. It is empty if there are no locks.
	lock string
}

var (
	//go:embed postgres.sql
	postgresSchema string
	//go:embed sqlite.sql
	sqliteSchema string
)

var postgres = &dialect{
	// IF NOT EXISTS alone fails when two replicas make the table at once. The key spells "fxgrace".
	schema: "SELECT pg_advisory_xact_lock(28842833320436581);\n" + postgresSchema,
	exists: `SELECT to_regclass('fxgrace_outbox') IS NOT NULL`,
	listed: `position = ANY (string_to_array(%s, ',')::bigint[])`,
	age:    `extract(epoch FROM clock_timestamp() - added_at)::float8`,
	// The settings last for the transaction. The timeouts take the lock from a replica that
	// has frozen or vanished. The rest make the planner walk the indexes: a backlog comes
	// faster than statistics do, and by those of an empty table each batch would sort all of it.
	lock: `SELECT pg_try_advisory_xact_lock('fxgrace_outbox'::regclass::oid::int, $1), concat(
		set_config('idle_in_transaction_session_timeout', '10s', true), set_config('tcp_user_timeout', '10s', true),
		set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
		set_config('enable_sort', 'off', true), set_config('jit', 'off', true))`,
}

var sqlite = &dialect{
	schema: sqliteSchema,
	exists: `SELECT count(*) > 0 FROM sqlite_master WHERE name = 'fxgrace_outbox'`,
	listed: `position IN (SELECT value FROM json_each('[' || %s || ']'))`,
	age:    `(julianday('now') - julianday(added_at)) * 86400`,
}

// dialectOf asks the database, since a driver may be wrapped, as for tracing.
func dialectOf(ctx context.Context, db *sql.DB) (*dialect, error) {
	if err := db.PingContext(ctx); err != nil {
		return nil, fmt.Errorf("the database cannot be reached: %w", err)
	}
	var version string
	err := db.QueryRowContext(ctx, "SELECT version()").Scan(&version)
	switch {
	case strings.HasPrefix(version, "PostgreSQL"):
		return postgres, nil
	case err == nil:
		return nil, fmt.Errorf("the database calls itself %q: use PostgreSQL or SQLite", version)
	}
	if sqliteErr := db.QueryRowContext(ctx, "SELECT sqlite_version()").Scan(&version); sqliteErr != nil {
		return nil, fmt.Errorf("the database answers neither as PostgreSQL nor as SQLite: %w", errors.Join(err, sqliteErr))
	}
	return sqlite, nil
}
