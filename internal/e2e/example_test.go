//go:build unix

package e2e

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	_ "modernc.org/sqlite"

	"github.com/fxgrace/fxgrace/internal/load"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestExample(t *testing.T) {
	t.Parallel()
	bin := testkit.Build(t, "../../example")
	for name, test := range map[string]func(*testing.T, string){
		"loses nothing to SIGTERM under load": testStopUnderLoad,
		"resumes an import after a deploy":    testImport,
		"passes the drill":                    testDrill,
		"on the real stack":                   testRealStack,
		"checks its own health":               testHealthcheck,
		"restarts under its systemd units":    testSystemdUnits,
		"raises the manual's alerts":          testAlerts,
		"follows the runbook":                 testRunbook,
	} {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t, bin) })
	}
}

// isolated keeps the example away from any server that the developer's shell names.
var isolated = []string{"NATS_URL=", "DATABASE_URL=", "REDIS_URL=", "HTTP_ADDR=", "ADMIN_ADDR=127.0.0.1:0", "REPORT_TIME=0s"}

const adminToken = "correct-horse"

// readFile takes a path from the repository's root.
func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("../..", path))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func writeFile(t *testing.T, dir, name, text string) (path string) {
	t.Helper()
	path = filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// codeBlocks joins the blocks of one language in a page of the manual.
func codeBlocks(t *testing.T, page, language string) string {
	t.Helper()
	var code strings.Builder
	for _, m := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```").FindAllStringSubmatch(readFile(t, "docs/"+page), -1) {
		code.WriteString(m[1])
	}
	return code.String()
}

// replica is the example, on addresses that it keeps across restarts.
type replica struct {
	*testkit.Process
	t          *testing.T
	bin        string
	api, admin string
	env        []string
}

func startReplica(t *testing.T, bin string, env ...string) *replica {
	r := &replica{t: t, bin: bin, api: testkit.FreeAddr(t), admin: testkit.FreeAddr(t)}
	r.env = append(append(r.env, isolated...), append(env, "ADMIN_TOKEN="+adminToken, "HTTP_ADDR="+r.api, "ADMIN_ADDR="+r.admin)...)
	r.start()
	return r
}

func (r *replica) start() {
	r.t.Helper()
	r.Process = testkit.Start(r.t, r.bin, r.env...)
	r.Await("try: curl")
	r.awaitReadiness(`200 {"status":"ready"`)
}

func (r *replica) awaitReadiness(want string) {
	r.t.Helper()
	r.awaitAdmin("/health/ready", want)
}

func (r *replica) awaitAdmin(path, want string) {
	r.t.Helper()
	testkit.Until(r.t, path+" has "+want, func() bool { return strings.Contains(get(r.admin+path), want) })
}

// alter runs SQL on the replica's SQLite database, to cause a fault or to mend it.
func (r *replica) alter(statement string) {
	r.t.Helper()
	dir := r.env[slices.IndexFunc(r.env, func(v string) bool { return strings.HasPrefix(v, "DATA_DIR=") })]
	db, err := sql.Open("sqlite", filepath.Join(strings.TrimPrefix(dir, "DATA_DIR="), "orders.db")+"?_pragma=busy_timeout(60000)")
	if err == nil {
		defer db.Close()
		_, err = db.Exec(statement)
	}
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *replica) exitsCleanly() {
	r.t.Helper()
	if code := r.Wait(); code != 0 {
		r.t.Fatalf("exit code %d", code)
	}
}

// get returns "status body", over a connection that it does not keep.
func get(url string) string { return request(http.MethodGet, url, "") }

func post(url, body string) string { return request(http.MethodPost, url, body) }

func request(method, url, content string) string {
	req, _ := http.NewRequest(method, "http://"+url, strings.NewReader(content))
	req.Header.Set("Authorization", "Bearer "+adminToken)
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: testkit.Patience}
	resp, err := client.Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, " ", strings.TrimSpace(string(body)))
}

// orders is load that remembers which orders were accepted.
type orders struct {
	*load.Run
	t        *testing.T
	earlier  int // the orders that the service had before
	mu       sync.Mutex
	accepted []string
}

// pace is how much traffic there is. The fields are those of load.Config.
type pace struct {
	clients        int
	think, trickle time.Duration
}

var (
	busy   = pace{clients: 10, think: 20 * time.Millisecond, trickle: 50 * time.Millisecond}
	steady = pace{clients: 10, think: 200 * time.Millisecond, trickle: 50 * time.Millisecond}
	sparse = pace{clients: 1, think: 200 * time.Millisecond}
)

func placeOrders(t *testing.T, addr string, p pace) *orders {
	var before struct{ Orders int }
	if report := get(addr + "/reports"); json.Unmarshal([]byte(strings.TrimPrefix(report, "200 ")), &before) != nil {
		t.Fatal(report)
	}
	o := &orders{t: t, earlier: before.Orders}
	var err error
	o.Run, err = load.Start(t.Context(), load.Config{
		Addr: addr, Method: http.MethodPost, Path: "/orders",
		Clients: p.clients, Think: p.think, RoundTrip: 2 * time.Millisecond, Trickle: p.trickle,
		Body: func(n int) []byte { return fmt.Appendf(nil, `{"item":"item %d","quantity":1}`, n) },
		OnResponse: func(r load.Response) {
			var order struct{ ID string }
			if r.Status == http.StatusAccepted && json.Unmarshal(r.Body, &order) == nil {
				o.mu.Lock()
				defer o.mu.Unlock()
				o.accepted = append(o.accepted, order.ID)
			}
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { o.Stop() })
	return o
}

// flow waits until n more orders have been accepted.
func (o *orders) flow(n int) {
	o.t.Helper()
	from := o.Result().OK
	testkit.Until(o.t, fmt.Sprint(n, " more orders are accepted"), func() bool { return o.Result().OK >= from+n })
}

// allStoredOnce ends the load, and checks it against what the service at addr holds.
func (o *orders) allStoredOnce(addr string) {
	o.t.Helper()
	result := o.Stop()
	o.t.Log(result)
	if result.Failed != 0 || result.Capped || result.OK != len(o.accepted) {
		o.t.Fatalf("%v; %d were accepted", result, len(o.accepted))
	}
	want := fmt.Sprintf(`200 {"orders":%d,"quantity":%[1]d,"deliveries":%[1]d}`, o.earlier+result.OK)
	testkit.Until(o.t, "the report is "+want, func() bool { return get(addr+"/reports") == want })
	for _, id := range o.accepted[max(0, len(o.accepted)-50):] { // the totals speak for the rest
		if got := get(addr + "/orders/" + id); !strings.HasSuffix(got, `"deliveries":1}`) {
			o.t.Errorf("order %s: %s", id, got)
		}
	}
}

func testStopUnderLoad(t *testing.T, bin string) {
	r := startReplica(t, bin, "DATA_DIR="+t.TempDir(), "DRAIN_DELAY=2s")
	traffic := placeOrders(t, r.api, busy)
	traffic.flow(50)

	r.Signal(syscall.SIGTERM)
	r.awaitReadiness(`503 {"status":"draining"`)
	traffic.flow(50) // routing lags behind
	traffic.Unroute()
	traffic.Wait()
	r.exitsCleanly()

	r.start()
	traffic.allStoredOnce(r.api)
	r.Signal(syscall.SIGINT)
	r.exitsCleanly()
}

func testImport(t *testing.T, bin string) {
	r := startReplica(t, bin, "DATA_DIR="+t.TempDir(), "DRAIN_DELAY=0s") // so its broker restarts with it
	const lines = 500
	var file strings.Builder
	for i := range lines {
		fmt.Fprintf(&file, `{"id":"line-%d","item":"tea","quantity":1}`+"\n", i+1)
	}
	if answer := post(r.api+"/imports", file.String()); answer != "202 " {
		t.Fatal(answer)
	}
	stored := func(line int) {
		testkit.Until(t, fmt.Sprint("line ", line, " is stored"), func() bool { return strings.HasPrefix(get(fmt.Sprint(r.api, "/orders/line-", line)), "200") })
	}
	stored(3)
	r.Signal(syscall.SIGTERM)
	r.exitsCleanly()
	r.start()
	for line := 50; line <= lines; line += 50 { // in stages, so that a slow disk is no failure
		stored(line)
	}
	if got, want := get(r.api+"/reports"), fmt.Sprintf(`200 {"orders":%d,"quantity":%[1]d,"deliveries":%[1]d}`, lines); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func testHealthcheck(t *testing.T, bin string) {
	r := startReplica(t, bin, "DATA_DIR="+t.TempDir())
	check := func(args string, wantCode int, want string) {
		t.Helper()
		cmd := exec.Command(bin, strings.Fields(args)...)
		cmd.Env = testkit.Env(r.env...)
		p := testkit.StartCmd(t, cmd)
		if code := p.Wait(); code != wantCode || !strings.Contains(p.Output(), want) {
			t.Errorf("%s: exit %d with %q, want %d with %q", args, code, p.Output(), wantCode, want)
		}
	}
	check("healthcheck", 0, "")
	post(r.admin+"/rotation/out", "")
	check("healthcheck", 1, "taken out of rotation")
	check("healthcheck /health/live", 0, "")
	r.Signal(syscall.SIGINT)
	r.exitsCleanly()
	check("healthcheck /health/live", 1, "connection refused")
}

func testDrill(t *testing.T, bin string) {
	drill := testkit.Build(t, "../../fxdrain/cmd/drill")
	for _, protocol := range []string{"http1", "http2"} {
		cmd := exec.Command(drill, "-protocol", protocol,
			"-rounds", "1", "-clients", "5", "-lag", "500ms", "-request", "POST /orders", "-body", `{"item":"tea","quantity":2}`, "--", bin)
		cmd.Env = testkit.Env(append([]string{"DATA_DIR=" + t.TempDir(), "DRAIN_DELAY=2s", "HTTP_IDLE_GRACE=2s", "HTTP_UNENCRYPTED_HTTP2=true"}, isolated...)...)
		if code := testkit.StartCmd(t, cmd).Wait(); code != 0 {
			t.Errorf("on %s the drill exited %d", protocol, code)
		}
	}
}
