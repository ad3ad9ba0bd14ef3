//go:build unix

package outbox_test

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/metric"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.uber.org/fx"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest"
	"go.uber.org/zap/zaptest/observer"
	_ "modernc.org/sqlite"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/outbox"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// must is for calls that only a broken test can fail.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// world is an empty database, and a broker whose stream ORDERS takes "orders.>".
type world struct {
	*testing.T
	driver, source string
	db             *sql.DB // the test's own
	broker         *natstest.Server
	js             jetstream.JetStream
	stream         jetstream.Stream
}

func newWorld(t *testing.T, driver, source string) *world {
	w := &world{T: t, driver: driver, source: source, broker: natstest.Start(t)}
	w.db, w.js = w.open(), natstest.Connect(t, w.broker.URL())
	w.stream = must(w.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}}))
	return w
}

func onSQLite(t *testing.T) *world {
	return newWorld(t, "sqlite", "file:"+filepath.Join(t.TempDir(), "db")+"?_pragma=busy_timeout(60000)&_pragma=journal_mode(WAL)&_pragma=synchronous(off)")
}

func postgresURL(addr, database string) string {
	return fmt.Sprintf("postgres://app@%s/%s?sslmode=disable", addr, database)
}

// onPostgres gives the test a schema of its own.
func onPostgres(t *testing.T, server *testkit.Daemon) *world {
	schema := "s" + strings.ToLower(rand.Text())
	w := newWorld(t, "pgx", postgresURL(server.Addr, "postgres")+"&search_path="+schema)
	w.exec("CREATE SCHEMA " + schema)
	return w
}

// open makes a pool. SQLite's has one connection, the least that the relay and the app can share.
func (w *world) open() *sql.DB {
	db := must(sql.Open(w.driver, w.source))
	w.Cleanup(func() { db.Close() })
	if w.driver == "sqlite" {
		db.SetMaxOpenConns(1)
	}
	return db
}

func (w *world) exec(query string) {
	w.Helper()
	if _, err := w.db.Exec(query); err != nil {
		w.Fatal(err)
	}
}

func (w *world) count(where string) (n int) {
	w.Helper()
	if err := w.db.QueryRow("SELECT count(*) FROM fxgrace_outbox WHERE " + where).Scan(&n); err != nil {
		w.Fatal(err)
	}
	return n
}

// awaitRows is patient for as long as the count moves, and leaves the database some time for the relay.
func (w *world) awaitRows(where string, want int) {
	w.Helper()
	for n := w.count(where); n != want; {
		was := n
		testkit.Until(w, fmt.Sprintf("%d rows have %s, and not %d", want, where, n), func() bool {
			time.Sleep(10 * time.Millisecond)
			n = w.count(where)
			return n != was
		})
	}
}

// fill writes n events whose IDs are prefix1, prefix2 and so on. subject is SQL, in which i is that number.
func (w *world) fill(n int, prefix, subject string) {
	w.Helper()
	w.exec(fmt.Sprintf(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < %d)
		INSERT INTO fxgrace_outbox (subject, message_id) SELECT %s, '%s' || i FROM n ORDER BY i`, n, subject, prefix))
}

// messagesOf reads a whole stream.
func messagesOf(t *testing.T, stream jetstream.Stream) (all []*jetstream.RawStreamMsg) {
	t.Helper()
	for sequence := range must(stream.Info(t.Context())).State.LastSeq {
		all = append(all, must(stream.GetMsg(t.Context(), sequence+1)))
	}
	return all
}

// wantIDs checks the IDs that ORDERS holds, in its order.
func (w *world) wantIDs(want ...string) {
	w.Helper()
	var got []string
	for _, m := range messagesOf(w.T, w.stream) {
		got = append(got, m.Header.Get(jetstream.MsgIDHeader))
	}
	if !slices.Equal(got, want) {
		w.Errorf("the stream holds %v, want %v", got, want)
	}
}

type app struct {
	*fx.App
	w      *world
	db     *sql.DB
	box    *outbox.Outbox
	seq    *fxdrain.Sequence
	probes *fxhealth.Probes
	reader *sdk.ManualReader
	logs   *observer.ObservedLogs
}

func (w *world) newApp(options ...fx.Option) *app {
	core, logs := observer.New(zap.InfoLevel)
	a := &app{w: w, db: w.open(), reader: sdk.NewManualReader(), logs: logs}
	a.App = fx.New(fx.NopLogger, fx.Options(options...), outbox.Module, fxqueue.Module, fxhealth.Module, fxdrain.Module, draintest.Option,
		fx.Supply(a.db, zap.New(zapcore.NewTee(core, zaptest.NewLogger(w, zaptest.Level(zap.ErrorLevel)).Core()))),
		fx.Provide(func() metric.MeterProvider { return sdk.NewMeterProvider(sdk.WithReader(a.reader)) }),
		fx.Decorate(func(o fxqueue.Options) fxqueue.Options {
			o.URL, o.OptionalCheck = w.broker.URL(), !w.broker.Running()
			return o
		}),
		fx.Populate(&a.box, &a.seq, &a.probes))
	return a
}

func (w *world) start(options ...fx.Option) *app {
	w.Helper()
	a := w.newApp(options...)
	if err := a.Start(context.Background()); err != nil {
		w.Fatal(err)
	}
	w.Cleanup(func() { a.stop() })
	return a
}

// stop wants a clean stop, and returns the outbox's part of the report.
func (a *app) stop() fxdrain.Tally {
	a.w.Helper()
	if err := a.Stop(context.Background()); err != nil {
		a.w.Error(err)
	}
	report, _ := a.seq.Report()
	return report.Tallies["events"]
}

// begin adds the events in a transaction that it leaves open.
func (a *app) begin(events ...fxqueue.Outgoing) *sql.Tx {
	tx := must(a.db.Begin())
	for _, m := range events {
		if err := a.box.Add(context.Background(), tx, m); err != nil {
			a.w.Error(err)
		}
	}
	return tx
}

func (a *app) commit(events ...fxqueue.Outgoing) {
	if err := a.begin(events...).Commit(); err != nil {
		a.w.Error(err)
	}
}

func event(subject, id string) fxqueue.Outgoing { return fxqueue.Outgoing{Subject: subject, ID: id} }

func (a *app) awaitState(want string) {
	a.w.Helper()
	testkit.Until(a.w, "the probe says "+want, func() bool {
		answer := httptest.NewRecorder()
		a.probes.ServeHTTP(answer, httptest.NewRequest("GET", "/health/ready", nil))
		return strings.Contains(answer.Body.String(), `"outbox":"`+want+`"`)
	})
}

// gauges returns the outbox's, by the last part of their names.
func (a *app) gauges() map[string]float64 {
	gauges := map[string]float64{}
	testkit.Until(a.w, "the table answers in time", func() bool {
		var all metricdata.ResourceMetrics
		if err := a.reader.Collect(context.Background(), &all); err != nil {
			a.w.Fatal(err)
		}
		for _, scope := range all.ScopeMetrics {
			for _, m := range scope.Metrics {
				name, ours := strings.CutPrefix(m.Name, "fxgrace.outbox.")
				if whole, ok := m.Data.(metricdata.Gauge[int64]); ok && ours {
					gauges[name] = float64(whole.DataPoints[0].Value)
				} else if ours {
					gauges[name] = m.Data.(metricdata.Gauge[float64]).DataPoints[0].Value
				}
			}
		}
		return len(gauges) > 0
	})
	return gauges
}
