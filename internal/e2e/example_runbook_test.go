//go:build unix

package e2e

import (
	"fmt"
	"maps"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// onCall types the runbook's commands into a shell.
type onCall struct {
	t       *testing.T
	setUp   string
	typed   map[string]bool // each of the page's commands, and whether it has been used
	env     []string
	replica *replica
}

func newOnCall(t *testing.T, r *replica) *onCall {
	o := &onCall{t: t, replica: r, typed: map[string]bool{}, env: []string{"ADMIN=" + r.admin, "ADMIN_TOKEN=" + adminToken, "no_proxy=*"}}
	for line := range strings.Lines(codeBlocks(t, "runbook.md", "sh")) {
		if strings.HasPrefix(line, "op ") {
			o.typed[strings.TrimSpace(line)] = false
		} else {
			o.setUp += line
		}
	}
	return o
}

func (o *onCall) set(variable string) { o.env = append(o.env, variable) }

func (o *onCall) run(command string) string {
	if _, inPage := o.typed[command]; inPage {
		o.typed[command] = true
	}
	cmd := exec.CommandContext(o.t.Context(), "sh", "-c", o.setUp+command)
	cmd.Dir, cmd.Env = o.t.TempDir(), testkit.Env(o.env...)
	out, _ := cmd.CombinedOutput() // the output says what failed
	return string(out)
}

// sees runs a command once, and wants its output to match a pattern, in which "." spans lines.
func (o *onCall) sees(command, pattern string) []string {
	o.t.Helper()
	out := o.run(command)
	match := regexp.MustCompile("(?s)" + pattern).FindStringSubmatch(out)
	if match == nil {
		o.t.Fatalf("%s\ngot %s\nwant %s", command, out, pattern)
	}
	return match
}

func testRunbook(t *testing.T, bin string) {
	testkit.Program(t, "curl", "")
	r := startReplica(t, bin, "DATA_DIR="+t.TempDir(), "NATS_URL="+natstest.Start(t).URL(), "QUEUE_MAX_ATTEMPTS=1", "REPORT_TIME=1h")
	o := newOnCall(t, r)
	o.deadLetters()
	o.notReady()
	o.lagIsGrowing()
	o.sees("op $ADMIN/health/live", `"uptimeMs":\d+.*200`)
	o.sees("op $ADMIN/health/startup", `"started".*200`)
	o.sees("op $ADMIN/metrics | grep '^fxgrace_http'", `adaptive_cpu_limited.*adaptive_limit.*in_flight.*shed_total.*timed_out_total`)
	o.set("FOR=1")
	o.sees(`op -o cpu.pprof "$ADMIN/debug/pprof/profile?seconds=${FOR:-30}"`, "^200")
	o.sees("op -o heap.pprof $ADMIN/debug/pprof/heap", "^200")
	o.stopHangs()

	for _, command := range slices.Sorted(maps.Keys(o.typed)) {
		if !o.typed[command] {
			t.Errorf("this command of the runbook was not tried: %s", command)
		}
	}
}

func (o *onCall) notReady() {
	const ready = "op $ADMIN/health/ready"
	o.sees("op -X POST $ADMIN/rotation/out", "^204")
	o.sees(ready, `"holds".*503`)
	o.sees("op -X POST $ADMIN/rotation/in", "^204")
	o.sees(ready, `"ready".*200`)
}

func (o *onCall) lagIsGrowing() {
	const consumers = "op $ADMIN/queue/consumers"
	o.sees("op -X POST $ADMIN/queue/consumers/ORDERS/store/pause", `"paused".*200`)
	var order string
	testkit.Until(o.t, "the lag shows", func() bool {
		order = place(o.t, o.replica) // the first may still meet an open pull
		return regexp.MustCompile(`"lag":[1-9].*"paused by request`).MatchString(o.run(consumers))
	})
	o.sees("op -X POST $ADMIN/queue/consumers/ORDERS/store/resume", `"consuming".*200`)
	testkit.Until(o.t, "the order is stored", func() bool { return strings.HasPrefix(get(o.replica.api+order), "200") })
}

func (o *onCall) deadLetters() {
	const list, replay = `op "$ADMIN/queue/dead-letters?limit=20"`, `op -X POST "$ADMIN/queue/dead-letters/$ID/replay"`
	r := o.replica
	for i := range 3 {
		r.alter(`CREATE TRIGGER broken BEFORE INSERT ON orders BEGIN SELECT RAISE(ABORT, 'no such tea'); END`)
		place(o.t, r)
		r.awaitAdmin("/metrics", fmt.Sprint(`fxgrace_queue_dead_letters_stored{consumer="store",stream="ORDERS"} `, i+1))
		if i < 2 { // a success between the failures shows that they are no outage
			r.alter(`DROP TRIGGER broken`)
			placeAndFind(o.t, r)
		}
	}
	ids := o.sees(list, `no such tea.*?"id":"(.+?)".*?"id":"(.+?)".*?"id":"(.+?)".*200`)[1:]
	o.set("ID=" + ids[0])
	o.sees(`op "$ADMIN/queue/dead-letters/$ID"`, `"data":".*tea.*200`)
	o.sees(replay, `no such tea.*422`)
	o.mistakesChangeNothing(list)

	r.alter(`DROP TRIGGER broken`)
	o.sees(replay, `"replayed":1.*200`)
	o.sees(replay, `404`)
	o.set("ID=" + ids[1])
	o.sees(`op -X DELETE "$ADMIN/queue/dead-letters/$ID"`, `"discarded":1.*200`)
	o.sees(`op -X POST "$ADMIN/queue/dead-letters/replay?stream=ORDERS&consumer=store"`, `"failed":0.*"replayed":1.*200`)
	o.sees(list, `"letters":\[\].*200`)
}

func (o *onCall) mistakesChangeNothing(list string) {
	before := o.run(list)
	for command, status := range map[string]string{
		`ADMIN_TOKEN=wrong; op -X DELETE "$ADMIN/queue/dead-letters/$ID"`:            "401",
		`ADMIN_TOKEN=; op -X POST $ADMIN/queue/consumers/ORDERS/store/pause`:         "401",
		`ID=; op -X DELETE "$ADMIN/queue/dead-letters/$ID"`:                          "404",
		`op -X DELETE "$ADMIN/queue/dead-letters/${ID%?}"`:                           "400",
		`op -X DELETE "$ADMIN/queue/dead-letters/9$ID"`:                              "404",
		`op -X DELETE "$ADMIN/queue/dead-letters/*"`:                                 "400",
		`op -X DELETE "$ADMIN/queue/dead-letters"`:                                   "400",
		`op -X DELETE "$ADMIN/queue/dead-letters?stream=ORDERS&consumer=*"`:          "400",
		`op -X POST "$ADMIN/queue/dead-letters/replay?stream=ORDERS"`:                "400",
		`op -X POST "$ADMIN/queue/dead-letters/replay?stream=orders&consumer=store"`: "404",
		`op "$ADMIN/queue/dead-letters?limit=99999999"`:                              "400",
		`op -X POST "$ADMIN/queue/consumers/ORDERS/*/pause"`:                         "400",
		`op $ADMIN/queue/consumers/ORDERS/store/pause`:                               "405",
	} {
		o.sees(command, status+`\n$`)
	}
	if after := o.run(list); after != before {
		o.t.Errorf("the letters were %s and are %s", before, after)
	}
	o.sees("op $ADMIN/queue/consumers", `"consuming"`)
}

func (o *onCall) stopHangs() {
	r := o.replica
	answer := make(chan string, 1)
	go func() { answer <- get(r.api + "/reports") }()
	const running = `fxgrace_http_in_flight{http_request_method="GET",http_route="/reports"} 1`
	r.awaitAdmin("/metrics", running)
	r.Signal(syscall.SIGTERM)
	r.awaitReadiness("draining")
	o.sees("op $ADMIN/metrics | grep '^fxgrace_.*in_flight'", regexp.QuoteMeta(running))
	o.sees(`op "$ADMIN/debug/pprof/goroutine?debug=1"`, `main.newReportRoute`)

	r.Signal(syscall.SIGINT) // brings the work deadline forward
	testkit.Receive(o.t, answer)
	if code := r.Wait(); code != 1 {
		o.t.Errorf("exit code %d", code)
	}
	for record, want := range map[string]string{`"stacks"`: "main.newReportRoute", "stopped with failures": "GET /reports"} {
		if line := r.Await(record); !strings.Contains(line, want) {
			o.t.Errorf("no %s in %s", want, line)
		}
	}
	if strings.Contains(r.Output(), adminToken) {
		o.t.Error("the token is in the log")
	}
}
