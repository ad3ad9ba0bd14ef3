//go:build unix

package outbox_test

import (
	"context"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/outbox"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestTheOutboxOnPostgreSQL(t *testing.T) {
	t.Parallel()
	server := testkit.StartPostgres(t)
	tests := map[string]func(*world){
		"a late commit is not skipped":           lateCommitIsNotSkipped,
		"pgx's transactions":                     pgxTransactions,
		"replicas make the table at once":        replicasStartTogether,
		"a user who may not make tables":         leastRights,
		"replicas take turns":                    replicasTakeTurns,
		"a batch reads little of a long backlog": batchesWalkTheIndex,
	}
	maps.Copy(tests, onEitherDatabase)
	for name, test := range tests {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(onPostgres(t, server)) })
	}
	t.Run("behind PgBouncer in transaction mode", func(t *testing.T) { t.Parallel(); behindAPooler(t, server) })
}

func lateCommitIsNotSkipped(w *world) {
	a := w.start()
	late := a.begin(event("orders.1", "late"))
	a.commit(event("orders.1", "early"))
	w.awaitRows("true", 0)
	if err := late.Commit(); err != nil {
		w.Fatal(err)
	}
	w.awaitRows("true", 0)
	w.wantIDs("early", "late")
}

func pgxTransactions(w *world) {
	a, ctx := w.start(), w.Context()
	conn := must(pgx.Connect(ctx, w.source))
	defer conn.Close(ctx)
	for id, end := range map[string]func(pgx.Tx, context.Context) error{"committed": pgx.Tx.Commit, "rolled back": pgx.Tx.Rollback} {
		tx := must(conn.Begin(ctx))
		for _, err := range []error{outbox.AddPgx(ctx, a.box, tx, event("orders.1", id)), end(tx, ctx)} {
			if err != nil {
				w.Fatal(err)
			}
		}
	}
	w.awaitRows("true", 0)
	w.wantIDs("committed")
}

func replicasStartTogether(w *world) {
	// The first replica's CREATE TABLE is uncommitted for as long as the second takes to reach its own.
	first := must(w.db.Begin())
	defer func() { _ = first.Rollback() }()
	must(first.Exec("SELECT pg_advisory_xact_lock(x'66786772616365'::bigint);" + string(must(os.ReadFile("../../../fxqueue/outbox/postgres.sql")))))
	w.source += "&application_name=second"
	second := w.newApp()
	var starting sync.WaitGroup
	starting.Go(func() {
		if err := second.Start(context.Background()); err != nil {
			w.Error(err)
		}
	})
	testkit.Until(w, "the second replica waits", func() (waits bool) {
		_ = w.db.QueryRow(`SELECT true FROM pg_stat_activity WHERE application_name = 'second' AND wait_event_type = 'Lock'`).Scan(&waits)
		return waits
	})
	if err := first.Commit(); err != nil {
		w.Error(err)
	}
	starting.Wait()
	second.stop()
}

func leastRights(w *world) {
	_, schema, _ := strings.Cut(w.source, "search_path=")
	w.exec(fmt.Sprintf("CREATE ROLE %s LOGIN; GRANT USAGE ON SCHEMA %[1]s TO %[1]s; ALTER ROLE %[1]s SET default_transaction_isolation = serializable", schema))
	w.source = strings.Replace(w.source, "app@", schema+"@", 1)
	failsWith := func(want string) {
		w.Helper()
		if err := w.newApp().Start(context.Background()); !strings.Contains(fmt.Sprint(err), want) || !strings.Contains(fmt.Sprint(err), "permission denied") {
			w.Errorf("got %v, want %s", err, want)
		}
	}
	failsWith("as a migration")
	w.exec(string(must(os.ReadFile("../../../fxqueue/outbox/postgres.sql"))))
	for _, right := range []string{"SELECT", "INSERT", "UPDATE", "DELETE"} {
		w.exec(fmt.Sprintf("GRANT SELECT, INSERT, UPDATE, DELETE ON fxgrace_outbox TO %s; REVOKE %s ON fxgrace_outbox FROM %[1]s", schema, right))
		failsWith("the rights")
	}
	w.exec("GRANT DELETE ON fxgrace_outbox TO " + schema)
	w.start().commit(event("orders.1", "allowed"))
	w.awaitRows("true", 0)
	w.wantIDs("allowed")
}

func replicasTakeTurns(w *world) {
	a := w.start()
	other := must(w.db.Begin())
	must(other.Exec(`SELECT pg_advisory_xact_lock('fxgrace_outbox'::regclass::oid::int, 1)`))
	a.commit(event("orders.1", "the other's"))
	// The lane for what is set aside has a lock of its own, and a longer wait than the first.
	w.exec(`INSERT INTO fxgrace_outbox (subject, message_id, refusal) VALUES ('orders.2', 'ours', 'once')`)
	w.awaitRows("subject = 'orders.2'", 0)
	w.wantIDs("ours")
	if err := other.Rollback(); err != nil {
		w.Fatal(err)
	}
	w.awaitRows("true", 0)
}

// batchesWalkTheIndex has the statistics of an empty table, as a backlog's first minute does.
func batchesWalkTheIndex(w *world) {
	const events = 20_000
	a := w.start()
	a.db.SetMaxOpenConns(1)
	w.exec(`ALTER TABLE fxgrace_outbox SET (autovacuum_enabled = false)`)
	// One more row can never be set aside. It keeps the relay from going idle, when the rows
	// that its polls read would depend on how soon the test ends.
	w.exec(fmt.Sprintf(`ALTER TABLE fxgrace_outbox ADD CHECK (message_id <> '%d' OR refusal IS NULL)`, events+1))
	w.exec(`VACUUM ANALYZE fxgrace_outbox`)
	for i := range 10 { // the driver's prepared statements get their plans while the table is tiny
		a.commit(event("orders.0", fmt.Sprint("early", i)))
		w.awaitRows("true", 0)
	}
	// The backlog goes behind an event that another replica is retrying, so its batches need no broker.
	other := must(w.db.Begin())
	defer func() { _ = other.Rollback() }()
	must(other.Exec(`SELECT pg_advisory_xact_lock('fxgrace_outbox'::regclass::oid::int, 2)`))
	w.exec(`INSERT INTO fxgrace_outbox (subject, message_id, refusal) VALUES ('orders.0', 'first', 'once')`)
	a.awaitState("events set aside")
	w.fill(events+1, "", "'orders.0'")
	w.awaitRows(fmt.Sprint("refusal = 'once' AND position = ", 10+1+events), 1)
	w.exec(`TRUNCATE fxgrace_outbox`) // or the stop would count it
	a.stop()
	a.db.Close() // a connection reports its statistics as it ends
	var read int
	testkit.Until(w, "the statistics are in", func() bool {
		return w.db.QueryRow(`SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relid = 'fxgrace_outbox'::regclass AND n_tup_upd = $1`, events).Scan(&read) == nil
	})
	w.Logf("%d rows were read", read)
	if read > 8*events {
		w.Errorf("%d rows were read to move %d", read, events)
	}
}

func behindAPooler(t *testing.T, server *testkit.Daemon) {
	pgbouncer := testkit.Program(t, "pgbouncer", "/usr/sbin/pgbouncer")
	dir, command := testkit.Unprivileged(t)
	addr := testkit.FreeAddr(t)
	_, port, _ := net.SplitHostPort(addr)
	_, serverPort, _ := net.SplitHostPort(server.Addr)
	if err := os.WriteFile(filepath.Join(dir, "pgbouncer.ini"), fmt.Appendf(nil, `[databases]
postgres = host=127.0.0.1 port=%s user=app
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
`, serverPort, port), 0o644); err != nil {
		t.Fatal(err)
	}
	testkit.StartDaemon(t, addr, "process up", func() *exec.Cmd { return command(pgbouncer, "pgbouncer.ini") })

	// These are pgx's two ways to do without prepared statements.
	for _, mode := range []string{"exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			w := newWorld(t, "pgx", postgresURL(addr, "postgres")+"&default_query_exec_mode="+mode)
			onlyCommitsArePublished(w)
			w.start().commit(event("mended", "set aside"))
			w.awaitRows("refusal IS NOT NULL", 1)
			must(w.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "MENDED", Subjects: []string{"mended"}}))
			w.awaitRows("true", 0)
			for range 4 {
				var seqScans string
				if err := w.db.QueryRow("SHOW enable_seqscan").Scan(&seqScans); err != nil || seqScans != "on" {
					t.Errorf("a setting outlived its transaction: %q, %v", seqScans, err)
				}
			}
		})
	}
}
