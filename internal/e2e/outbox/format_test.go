//go:build unix

package outbox_test

import (
	"reflect"

	"github.com/nats-io/nats.go"
)

// The SQL here is frozen: it is what databases with format 1 hold.
var format1 = map[string]string{
	"pgx": `CREATE TABLE fxgrace_outbox (position bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, format smallint NOT NULL DEFAULT 1,
		added_at timestamptz NOT NULL DEFAULT clock_timestamp(), subject text NOT NULL, message_id text NOT NULL,
		header text NOT NULL DEFAULT '{}', data bytea, refusal text);
		CREATE INDEX fxgrace_outbox_fresh ON fxgrace_outbox (position) WHERE refusal IS NULL;
		CREATE INDEX fxgrace_outbox_aside ON fxgrace_outbox (subject, position) WHERE refusal IS NOT NULL;
		INSERT INTO fxgrace_outbox VALUES
		(DEFAULT, 1, '2026-01-02 03:04:05.678+00', 'orders.1', 'aside', '{"A":["1","2"],"b":["é"]}', '\x00ff', 'no stream takes this subject'),
		(DEFAULT, 1, '2026-01-02 03:04:05.679+00', 'orders.1', 'fresh', '{}', NULL, NULL)`,
	"sqlite": `CREATE TABLE fxgrace_outbox (position INTEGER PRIMARY KEY AUTOINCREMENT, format INTEGER NOT NULL DEFAULT 1,
		added_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f')), subject TEXT NOT NULL, message_id TEXT NOT NULL,
		header TEXT NOT NULL DEFAULT '{}', data BLOB, refusal TEXT);
		CREATE INDEX fxgrace_outbox_fresh ON fxgrace_outbox (position) WHERE refusal IS NULL;
		CREATE INDEX fxgrace_outbox_aside ON fxgrace_outbox (subject, position) WHERE refusal IS NOT NULL;
		INSERT INTO fxgrace_outbox VALUES
		(1, 1, '2026-01-02 03:04:05.678', 'orders.1', 'aside', '{"A":["1","2"],"b":["é"]}', x'00ff', 'no stream takes this subject'),
		(2, 1, '2026-01-02 03:04:05.679', 'orders.1', 'fresh', '{}', NULL, NULL)`,
}

func format1Opens(w *world) {
	w.exec(format1[w.driver])
	a := w.start()
	a.commit(event("orders.1", "new"))
	w.awaitRows("true", 0)
	w.wantIDs("aside", "fresh", "new")
	first := messagesOf(w.T, w.stream)[0]
	if want := (nats.Header{"A": {"1", "2"}, "b": {"é"}, "Nats-Msg-Id": {"aside"}}); string(first.Data) != "\x00\xff" || !reflect.DeepEqual(first.Header, want) {
		w.Errorf("got %+v", first)
	}

	// During a rollout, a later release's rows are left to it.
	w.exec(`INSERT INTO fxgrace_outbox (format, subject, message_id) VALUES (2, 'orders.2', 'future')`)
	w.awaitRows("refusal LIKE '%format 2%'", 1)
	w.exec("DELETE FROM fxgrace_outbox")
}
