package main

import (
	"bufio"
	"bytes"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/queuetest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type testApp struct {
	*fxtest.App
	t          *testing.T
	api, admin string
	seq        *fxdrain.Sequence
	queue      *fxqueue.Client
	store      *store
	logs       *observer.ObservedLogs
}

// start runs the real service with a broker, a database and ports of the test's own.
func start(t *testing.T, cfg config, extra ...fx.Option) *testApp {
	t.Helper()
	broker := queuetest.Start(t)
	cfg.NATSURL = broker.URL()
	if cfg.DataDir == "" {
		cfg.DataDir = filepath.Join(t.TempDir(), "my data?#%") // a path, not a URI
	}
	var (
		a      = &testApp{t: t}
		server *fxhttp.Server
		admin  *fxhttp.AdminServer
	)
	recorded, logs := observer.New(zap.DebugLevel)
	a.logs = logs
	a.App = fxtest.New(t, service(cfg), draintest.Option, broker.Option(), fx.Options(extra...), fx.NopLogger,
		fx.Supply(zap.New(zapcore.NewTee(zaptest.NewLogger(t).Core(), recorded))), fx.Populate(&server, &admin, &a.seq, &a.queue, &a.store))
	a.RequireStart()
	t.Cleanup(a.RequireStop)
	a.api, a.admin = "http://"+server.Addr().String(), "http://"+admin.Addr().String()
	return a
}

// call posts the body, or gets the URL if there is none, and returns "status body".
func call(url, body string) string {
	method := http.MethodGet
	if body != "" {
		method = http.MethodPost
	}
	return send(method, url, body)
}

// send is call with a method, and with headers as pairs of name and value.
func send(method, url, body string, headers ...string) string {
	req, _ := http.NewRequest(method, url, strings.NewReader(body))
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	answer, _ := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, " ", strings.TrimSpace(string(answer)))
}

func (a *testApp) place(body string) (id string) {
	a.t.Helper()
	var o order
	if answer, ok := strings.CutPrefix(call(a.api+"/orders", body), "202 "); !ok || json.Unmarshal([]byte(answer), &o) != nil {
		a.t.Fatalf("placing %q: %s", body, answer)
	}
	return o.ID
}

// await polls, as a client of a 202 does.
func (a *testApp) await(url, want string) {
	a.t.Helper()
	a.until(want, func() string { return call(url, "") })
}

func (a *testApp) until(want string, get func() string) {
	a.t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		if got := get(); strings.Contains(got, want) {
			return
		} else if time.Now().After(deadline) {
			a.t.Fatalf("got %s, want %s", got, want)
		}
	}
}

// log returns all that the service has logged, a record on each line.
func (a *testApp) log() string {
	var text strings.Builder
	for _, record := range a.logs.All() {
		fmt.Fprintln(&text, record.Message, record.ContextMap())
	}
	return text.String()
}

func (a *testApp) exec(query string, args ...any) {
	a.t.Helper()
	if _, err := a.store.db.Exec(query, args...); err != nil {
		a.t.Fatal(err)
	}
}

func TestAnOrderIsStoredHoweverItsFileWasSaved(t *testing.T) {
	t.Parallel()
	a := start(t, config{})
	const clean = `{"item":"tea'; DROP TABLE orders; --","quantity":2}`
	utf16 := "\xff\xfe" + strings.Join(strings.Split(clean, ""), "\x00") + "\x00"
	for _, body := range []string{clean, "\ufeff" + clean + "\r\n", utf16, strings.Replace(clean, "tea", " tea", 1)} {
		a.await(a.api+"/orders/"+a.place(body), `"item":"tea'; DROP TABLE orders; --","quantity":2,"deliveries":1}`)
	}
	a.await(a.api+"/reports", `200 {"orders":4,"quantity":8,"deliveries":4}`)
	a.await(a.admin+"/metrics", `fxgrace_queue_handled_total{consumer="store",stream="ORDERS"} 4`)
}

func TestBadRequestsAreExplained(t *testing.T) {
	t.Parallel()
	a := start(t, config{})
	for body, want := range map[string]string{
		`item=tea`:                             `400 {"error":"invalid_order","message":"expected JSON such as`,
		`{"item":"tea","qty":2}`:               `unknown field \"qty\"`,
		`{"item":"tea"}`:                       "quantity must be",
		`{"item":"a\u0000","quantity":1}`:      "item must be",
		"{\"item\":\"th\xe9\",\"quantity\":1}": "invalid UTF-8",
		`{"item":"tea","quantity":1}{}`:        "nothing after it",
		`{"id":"1","item":"tea","quantity":1}`: "leave out the id",
		strings.Repeat(" ", 20_000):            `413 {"error":"payload_too_large"`,
	} {
		if got := call(a.api+"/orders", body); !strings.Contains(got, want) {
			t.Errorf("%.40s: got %s, want %s", body, got, want)
		}
	}
	for file, want := range map[string]string{
		"\n": "an order on each line",
		`{"id":"1","item":"tea","quantity":1}` + "\r\n\r\n" + `{"item":"tea","quantity":1}`: `400 {"error":"invalid_import","message":"line 3: id must be`,
		strings.Repeat(" ", 600_000): `413 {"error":"payload_too_large"`,
	} {
		if got := call(a.api+"/imports", file); !strings.Contains(got, want) {
			t.Errorf("%.40s: got %s, want %s", file, got, want)
		}
	}
	a.await(a.api+"/orders/unknown", `404 {"error":"order_not_found"}`)
}

func TestOrdersAlsoComeOverNATS(t *testing.T) {
	t.Parallel()
	a := start(t, config{})
	for _, data := range []string{`{"item":"no id","quantity":1}`, `{"id":"A-1","item":"tea","quantity":3}`} {
		if _, err := a.queue.Publish(t.Context(), fxqueue.Outgoing{Subject: "orders.placed", Data: []byte(data)}); err != nil {
			t.Fatal(err)
		}
	}
	a.await(a.api+"/orders/A-1", `200 {"id":"A-1","item":"tea","quantity":3,"deliveries":1}`)
	a.await(a.admin+"/metrics", `fxgrace_queue_dead_lettered_total{consumer="store",stream="ORDERS"} 1`)
}

// holdReports keeps n reports running until the test ends.
func (a *testApp) holdReports(n int) {
	var waiting sync.WaitGroup
	a.t.Cleanup(waiting.Wait)
	for range n {
		waiting.Go(func() {
			req, _ := http.NewRequestWithContext(a.t.Context(), http.MethodGet, a.api+"/reports", nil)
			if resp, err := http.DefaultClient.Do(req); err == nil {
				resp.Body.Close()
			}
		})
	}
	a.await(a.admin+"/metrics", fmt.Sprint(`fxgrace_http_in_flight{http_request_method="GET",http_route="/reports"} `, n))
}

func TestReportsAreLimitedAndCrowdOutNothing(t *testing.T) {
	t.Parallel()
	a := start(t, config{ReportTime: time.Hour})
	a.holdReports(20)
	if got := call(a.api+"/reports", ""); !strings.HasPrefix(got, `503 {"error":"overloaded"`) {
		t.Errorf("the 21st report: %s", got)
	}
	a.place(`{"item":"tea","quantity":1}`)
}

func TestOrdersAreRefusedLast(t *testing.T) {
	t.Setenv("HTTP_MAX_IN_FLIGHT", "10")
	cfg, err := newConfig([]string{"REPORT_TIME=1h", "DATA_DIR=" + t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	var options fxhttp.Options
	a := start(t, cfg, fx.Populate(&options))
	if !options.Adaptive {
		t.Error("the adaptive limit is off by default")
	}
	a.holdReports(9)
	if got := call(a.api+"/orders/unknown", ""); !strings.HasPrefix(got, `503 {"error":"overloaded"`) {
		t.Errorf("a read in the last slot: %s", got)
	}
	a.place(`{"item":"tea","quantity":1}`)
}

func TestTheFeedSaysGoodbyeAndTheStopIsClean(t *testing.T) {
	t.Parallel()
	a := start(t, config{})
	resp, err := http.Get(a.api + "/orders/feed")
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	feed := bufio.NewReader(resp.Body)
	for id, line := a.place(`{"item":"tea","quantity":1}`), ""; !strings.Contains(line, id); {
		if line, err = feed.ReadString('\n'); err != nil {
			t.Fatal(err)
		}
	}

	a.RequireStop()
	if rest, err := io.ReadAll(feed); err != nil || !bytes.Contains(rest, []byte("event: goodbye")) {
		t.Errorf("the feed ended with %q, %v", rest, err)
	}
	if report, _ := a.seq.Report(); report.Err != nil || report.Tallies["requests"].Finished == 0 || report.Tallies["requests"].Abandoned+report.Tallies["messages"].Abandoned != 0 {
		t.Errorf("report: %+v", report)
	}
}

// The SQL here is frozen: it is what data folders made with schema 1 hold.
func TestSchema1StillOpens(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	db, err := sql.Open("sqlite", filepath.Join(dir, "orders.db"))
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	if _, err := db.Exec(`CREATE TABLE orders (id TEXT PRIMARY KEY, item TEXT NOT NULL, quantity INTEGER NOT NULL, deliveries INTEGER NOT NULL);
		INSERT INTO orders VALUES ('old', 'tea', 2, 1)`); err != nil {
		t.Fatal(err)
	}
	a := start(t, config{DataDir: dir})
	a.await(a.api+"/orders/old", `200 {"id":"old","item":"tea","quantity":2,"deliveries":1}`)
	a.await(a.api+"/orders/"+a.place(`{"item":"tea","quantity":1}`), "200 ")
	if events := a.events(); len(events) != 1 {
		t.Errorf("the events are %v, want the new order's", events)
	}

	// This is how a replica of schema 1 writes, during a rollout or after a rollback.
	a.exec(`INSERT INTO orders VALUES ($1, $2, $3, 1) ON CONFLICT (id) DO UPDATE SET deliveries = orders.deliveries + 1`, "beside", "tea", 3)
	a.await(a.api+"/orders/beside", `200 {"id":"beside","item":"tea","quantity":3,"deliveries":1}`)
}

func TestBadURLsAreNamedAndNotQuoted(t *testing.T) {
	t.Parallel()
	const bad = "x://app:hunter2@host:port"
	for want, cfg := range map[string]config{"DATABASE_URL": {DatabaseURL: bad}, "REDIS_URL": {RedisURL: bad}} {
		cfg.DataDir = t.TempDir()
		err := fmt.Sprint(fx.New(service(cfg), draintest.Option, fx.NopLogger, fx.Provide(zap.NewNop)).Err())
		if !strings.Contains(err, want+" is not valid") || strings.Contains(err, "hunter2") {
			t.Error(err)
		}
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	t.Parallel()
	for _, setting := range []string{
		"RETENTION_DAYS=90d", "RETENTION_DAYS=-1", "RETENTION_DAYS=99999999", "REPORT_TIME=2",
	} {
		name, _, _ := strings.Cut(setting, "=")
		if _, err := newConfig([]string{setting}); !strings.HasPrefix(fmt.Sprint(err), name) {
			t.Errorf("%s: %v", setting, err)
		}
	}
	if cfg, err := newConfig([]string{"REDIS_URL=redis://cache\n", "RETENTION_DAYS= 90"}); err != nil || cfg.RedisURL != "redis://cache" || cfg.RetentionDays != 90 {
		t.Errorf("got %+v, %v", cfg, err)
	}
}

func TestTheTerminalLogKeepsTextAsText(t *testing.T) {
	t.Parallel()
	var out bytes.Buffer
	zap.New(terminal{LevelEnabler: zap.InfoLevel, out: &out}).With(zap.Int("n", 1)).Info("stored", zap.String("item", "a\x1b[2J\nb"))
	if want := ` n=1 item="a\x1b[2J\nb"`; !strings.Contains(out.String(), want) {
		t.Errorf("got %q, want %q in it", &out, want)
	}
}
