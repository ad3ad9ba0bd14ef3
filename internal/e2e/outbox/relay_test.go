//go:build unix

package outbox_test

import (
	"bytes"
	"context"
	"database/sql"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/outbox"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

var onEitherDatabase = map[string]func(*world){
	"only what is committed is published, whole": onlyCommitsArePublished,
	"a backlog keeps each subject's order":       backlogKeepsOrder,
	"a refused event holds up no other subject":  refusalsHoldOnlyTheirSubject,
	"a silent stream holds up no other subject":  silenceHoldsOnlyItsSubject,
	"subjects catch up side by side":             subjectsCatchUpSideBySide,
	"a stop publishes the last commits":          stopFlushes,
	"events wait for the broker":                 eventsWaitForTheBroker,
	"what cannot be deleted is published once":   undeletableIsPublishedOnce,
	"large events come in small batches":         largeEventsComeInSmallBatches,
	"format 1 still opens":                       format1Opens,
	"each service has its own table":             tablesAreApart,
	"the manual's sample works":                  sampleWorks,
}

func TestTheOutboxOnSQLite(t *testing.T) {
	t.Parallel()
	for name, test := range onEitherDatabase {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(onSQLite(t)) })
	}
}

func onlyCommitsArePublished(w *world) {
	tracers := sdktrace.NewTracerProvider()
	a := w.start(fx.Provide(func() trace.TracerProvider { return tracers }))
	if err := a.begin(event("orders.1", "rolled back")).Rollback(); err != nil {
		w.Fatal(err)
	}

	ctx, span := tracers.Tracer("test").Start(w.Context(), "request")
	header := nats.Header{"Note": {"'); DROP TABLE x; --", "é\x00$1"}, "Traceparent": {"copied from another message"}, "tracestate": {"old=1"}}
	m := fxqueue.Outgoing{Subject: "orders.o'é", ID: "it's $1", Header: header, Data: []byte{0, 0xff, '\\', '\''}}
	tx := must(a.db.Begin())
	for _, err := range []error{a.box.Add(ctx, tx, m), a.box.Add(w.Context(), tx, event(m.Subject, "")), tx.Commit()} {
		if err != nil {
			w.Fatal(err)
		}
	}
	w.awaitRows("true", 0)

	got := messagesOf(w.T, w.stream)
	if len(got) != 2 || got[0].Subject != m.Subject || !bytes.Equal(got[0].Data, m.Data) || len(got[1].Data) > 0 || got[1].Header.Get(jetstream.MsgIDHeader) == "" {
		w.Fatalf("the stream holds %+v", got)
	}
	parent := got[0].Header.Get("traceparent")
	want := nats.Header{"Note": header["Note"], jetstream.MsgIDHeader: {m.ID}, "traceparent": {parent}}
	if !reflect.DeepEqual(got[0].Header, want) || !strings.Contains(parent, span.SpanContext().TraceID().String()) || len(header) != 3 {
		w.Errorf("the header is %q, in the trace %v; the caller's is %q", got[0].Header, span.SpanContext().TraceID(), header)
	}
}

func backlogKeepsOrder(w *world) {
	for range 3 {
		w.start()
	}
	const events, subjects = 1200, 30
	w.fill(events, "", fmt.Sprintf("'orders.' || (i %% %d)", subjects))
	w.awaitRows("true", 0)

	all, next := messagesOf(w.T, w.stream), map[string]int{}
	for i := 1; i <= subjects; i++ {
		next[fmt.Sprint("orders.", i%subjects)] = i
	}
	for _, m := range all {
		if id := m.Header.Get(jetstream.MsgIDHeader); id != fmt.Sprint(next[m.Subject]) {
			w.Fatalf("%s has %s where %d belongs", m.Subject, id, next[m.Subject])
		}
		next[m.Subject] += subjects
	}
	if len(all) != events {
		w.Errorf("%d events were published", len(all))
	}
}

func refusalsHoldOnlyTheirSubject(w *world) {
	config := w.stream.CachedInfo().Config
	config.MaxMsgSize = 1000
	must(w.js.UpdateStream(w.Context(), config))
	a := w.start()
	w.fill(1100, "lost", "'nowhere'") // more than a batch, and first in any order
	a.commit(event("orders.a", "a1"), fxqueue.Outgoing{Subject: "orders.a", ID: "a2", Data: make([]byte, 2000)}, event("orders.a", "a3"))
	w.awaitRows("refusal LIKE '%size exceeds%'", 2)
	a.commit(event("orders.a", "a4"), event("orders.b", "b1"))
	w.awaitRows("subject = 'orders.b' OR refusal IS NULL", 0)
	w.wantIDs("a1", "b1")

	a.awaitState("events set aside")
	if g := a.gauges(); g["set_aside"] != 1103 || g["backlog"] != 1103 || g["oldest_age"] <= 0 || g["oldest_age"] > 600 {
		w.Errorf("gauges: %v", g)
	}
	if logged := fmt.Sprint(a.logs.FilterMessageSnippet("set aside").All()); !strings.Contains(logged, "fxqueue: publishing to") {
		w.Errorf("the log has no reason: %s", logged)
	}

	config.MaxMsgSize = -1
	must(w.js.UpdateStream(w.Context(), config))
	w.awaitRows("subject = 'orders.a'", 0)
	w.wantIDs("a1", "b1", "a2", "a3", "a4")
	if tally := a.stop(); tally.Waiting != 1100 {
		w.Errorf("the report has %+v", tally)
	}
}

func silenceHoldsOnlyItsSubject(w *world) {
	tries := must(w.js.Conn().SubscribeSync("silent")) // with a listener, the server does not say that no stream is there
	if err := w.js.Conn().Flush(); err != nil {
		w.Fatal(err)
	}
	a := w.start()
	a.commit(event("silent", "s1"), event("silent", "s2"), event("orders.1", "beside"))
	w.awaitRows("subject = 'orders.1' OR refusal IS NULL", 0)
	a.commit(event("orders.1", "later"))
	w.awaitRows("subject = 'orders.1'", 0)
	w.wantIDs("beside", "later")
	for pending, _, _ := tries.Pending(); pending > 0; pending-- {
		if id := must(tries.NextMsg(testkit.Patience)).Header.Get(jetstream.MsgIDHeader); id != "s1" {
			w.Errorf("%s was sent before s1 was confirmed", id)
		}
	}
	must(w.js.CreateStream(w.Context(), jetstream.StreamConfig{Name: "LATE", Subjects: []string{"silent"}}))
	w.awaitRows("true", 0)
	a.awaitState("relaying")
}

// subjectsCatchUpSideBySide has more than a batch set aside in its first subject, and a silent one among the others.
func subjectsCatchUpSideBySide(w *world) {
	tries := must(w.js.Conn().SubscribeSync("silent"))
	if err := w.js.Conn().Flush(); err != nil {
		w.Fatal(err)
	}
	w.start().stop()
	w.fill(1100, "a", "'orders.a'")
	w.fill(1, "b", "'orders.b'")
	w.fill(1, "silent", "'silent'")
	w.exec(`UPDATE fxgrace_outbox SET refusal = 'an election'`)
	a := w.start()
	w.awaitRows("subject = 'orders.b'", 0)
	w.awaitRows("message_id = 'a300'", 0)
	if at := must(w.stream.GetLastMsgForSubject(w.Context(), "orders.b")).Sequence; at > 500 {
		w.Errorf("orders.b waited for %d events of orders.a", at-1)
	}
	if err := tries.Unsubscribe(); err != nil {
		w.Error(err)
	}
	w.exec("DELETE FROM fxgrace_outbox")
	a.stop()
}

func stopFlushes(w *world) {
	var a *app
	commitsAtStop := func(phase fxdrain.Phase) fx.Option {
		return fx.Module(phase.String(), fxdrain.In(phase), fx.Invoke(func(lc fx.Lifecycle, _ *outbox.Outbox) {
			lc.Append(fx.StopHook(func() { a.commit(event("orders.1", phase.String())) }))
		}))
	}
	a = w.start(commitsAtStop(fxdrain.Servers), commitsAtStop(fxdrain.Workers), commitsAtStop(fxdrain.Resources))
	if tally := a.stop(); tally != (fxdrain.Tally{Finished: 3}) {
		w.Errorf("the report has %+v", tally)
	}
	w.wantIDs("Servers", "Workers", "Resources")

	// This transaction is open through the Workers phase.
	var open *sql.Tx
	if w.driver == "pgx" {
		a = w.start(fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StopHook(func() error { return open.Commit() })) }))
		open = a.begin(event("orders.1", "open"))
		if tally := a.stop(); tally != (fxdrain.Tally{Finished: 1}) {
			w.Errorf("with a late commit the report has %+v", tally)
		}
	}

	// This hook runs before any module's resources stop.
	a = w.start(commitsAtStop(fxdrain.Servers), fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StopHook(func() error { return a.db.Close() })) }))
	if tally := a.stop(); tally.Finished != 1 || w.count("true") != 0 {
		w.Errorf("with a pool that closes early the report has %+v", tally)
	}
}

func eventsWaitForTheBroker(w *world) {
	a := w.start()
	w.broker.Stop()
	a.awaitState("waiting for the broker")
	a.commit(event("orders.1", "first"), event("orders.1", "second"))
	if g := a.gauges(); g["backlog"] != 2 || g["set_aside"] != 0 {
		w.Errorf("gauges: %v", g)
	}
	if tally := a.stop(); tally != (fxdrain.Tally{Waiting: 2}) || !strings.Contains(fmt.Sprint(a.logs.FilterMessage("stopped").All()[0].ContextMap()), "waiting:2") {
		w.Errorf("the report has %+v", tally)
	}

	a = w.start() // with the broker optional
	a.commit(event("orders.1", "third"))
	w.broker.Restart()
	w.awaitRows("true", 0)
	w.wantIDs("first", "second", "third")
	if g := a.gauges(); g["backlog"] != 0 || g["oldest_age"] != 0 {
		w.Errorf("gauges: %v", g)
	}
}

func undeletableIsPublishedOnce(w *world) {
	config := w.stream.CachedInfo().Config
	config.Duplicates = 100 * time.Millisecond // shorter than the wait between tries
	must(w.js.UpdateStream(w.Context(), config))
	a := w.start()
	refuse, allow := `CREATE TRIGGER keep BEFORE DELETE ON fxgrace_outbox BEGIN SELECT RAISE(ABORT, 'disk full'); END`, `DROP TRIGGER keep`
	if w.driver == "pgx" {
		refuse = `CREATE FUNCTION fail() RETURNS trigger AS $$ BEGIN RAISE 'disk full'; END $$ LANGUAGE plpgsql;
			CREATE TRIGGER keep BEFORE DELETE ON fxgrace_outbox FOR EACH ROW EXECUTE FUNCTION fail()`
		allow += ` ON fxgrace_outbox`
	}
	w.exec(refuse)
	a.commit(event("orders.1", "once"))
	a.awaitState("failing")
	w.exec(allow)
	w.awaitRows("true", 0)
	w.wantIDs("once")
}

func largeEventsComeInSmallBatches(w *world) {
	a := w.start()
	// The trigger refuses to delete the last row, so only earlier batches can commit.
	if w.driver == "pgx" {
		w.exec(`CREATE FUNCTION fail() RETURNS trigger AS $$ BEGIN RAISE 'kept'; END $$ LANGUAGE plpgsql;
			CREATE TRIGGER keep BEFORE DELETE ON fxgrace_outbox FOR EACH ROW WHEN (OLD.message_id = '7') EXECUTE FUNCTION fail()`)
	} else {
		w.exec(`CREATE TRIGGER keep BEFORE DELETE ON fxgrace_outbox WHEN OLD.message_id = '7' BEGIN SELECT RAISE(ABORT, 'kept'); END`)
	}
	var events []fxqueue.Outgoing
	for i := range 7 {
		events = append(events, fxqueue.Outgoing{Subject: "orders.1", ID: fmt.Sprint(i + 1), Data: make([]byte, 1_000_000)})
	}
	a.commit(events...)
	testkit.Until(w, "the last batch is all that is left", func() bool { return w.count("true") <= 5 })
	w.exec(map[string]string{"pgx": `DROP FUNCTION fail CASCADE`, "sqlite": `DROP TRIGGER keep`}[w.driver])
}

func tablesAreApart(w *world) {
	ours := w.start()
	w.fill(1, "stays", "'nowhere'")
	other := w.start(fx.Decorate(func(o outbox.Options) outbox.Options { o.Table = "billing_outbox"; return o }))
	other.commit(event("orders.1", "billed"))
	if tally := other.stop(); tally.Waiting != 0 || ours.gauges()["backlog"] != 1 {
		w.Errorf("the report has %+v", tally)
	}
	w.wantIDs("billed")
	w.exec("DELETE FROM fxgrace_outbox")
}

func TestTheOutboxRefusesWhatCouldNeverBePublished(t *testing.T) {
	t.Parallel()
	w := onSQLite(t)
	a := w.start()
	tx := must(a.db.Begin())
	with := func(name, value string) fxqueue.Outgoing {
		return fxqueue.Outgoing{Subject: "orders.1", Header: nats.Header{name: {value}}}
	}
	for _, tc := range []struct {
		m    fxqueue.Outgoing
		want string
	}{
		{event("", ""), "subject is not valid"},
		{event("orders..1", ""), "subject is not valid"},
		{event("orders.*", ""), "subject is not valid"},
		{event("orders.>", ""), "subject is not valid"},
		{event("orders.a\u00a0b", ""), "subject is not valid"},
		{event("orders.1\r\nPUB x 0", ""), "subject is not valid"},
		{event("orders.\xff", ""), "subject is not valid"},
		{event(strings.Repeat("a", 2049), ""), "the limit is 2048"},
		{event("orders.1", "\xff"), "ID is not text"},
		{with("a:b", ""), "header name"},
		{with("Note", "\xff"), "not UTF-8"},
		{with(jetstream.MsgIDHeader, "theirs"), "set Outgoing.ID"},
		{with(jetstream.ExpectedLastSeqHeader, "7"), "drop it"},
		{fxqueue.Outgoing{Subject: "orders.1", Data: make([]byte, 1<<20)}, "max_payload"},
	} {
		if err := a.box.Add(t.Context(), tx, tc.m); !strings.Contains(fmt.Sprint(err), tc.want) {
			t.Errorf("%.40q: got %v, want %s", tc.m.Subject, err, tc.want)
		}
	}
	if err := tx.Commit(); err != nil || w.count("true") != 0 {
		t.Errorf("a refused event was written: %v", err)
	}
	a.commit(fxqueue.Outgoing{Subject: "orders.1", ID: "largest", Data: make([]byte, 1<<20-256-len("largest"))})
	w.awaitRows("true", 0)
	w.wantIDs("largest")
}

func TestBadOutboxSettingsFailTheStart(t *testing.T) {
	t.Parallel()
	w := onSQLite(t)
	w.exec("CREATE TABLE taken (id INTEGER)")
	for want, o := range map[string]outbox.Options{
		"OUTBOX_TABLE":         {Table: "x; DROP TABLE y"},
		"OUTBOX_POLL_INTERVAL": {PollInterval: 100},
		"positive duration":    {PollInterval: -time.Second},
		"needs the columns":    {Table: "taken"},
	} {
		a := w.newApp(fx.Decorate(func(outbox.Options) outbox.Options { return o }))
		if err := a.Start(context.Background()); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%+v: %v", o, err)
		}
	}
}
