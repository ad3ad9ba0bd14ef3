//go:build unix

package e2e

import (
	"fmt"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// scrape maps each series of /metrics to its value, labelled as Prometheus would store it.
type scrape map[string]float64

const upSeries = `up{job="orders",instance="a"}`

func scrapeOf(t *testing.T, r *replica) scrape {
	if r.Exited() {
		return scrape{upSeries: 0}
	}
	var text string
	testkit.Until(t, "a scrape is whole", func() bool {
		text = get(r.admin + "/metrics")
		// These are left out if the broker or the database is slow.
		return strings.Contains(text, "fxgrace_queue_dead_letters_stored") && strings.Contains(text, "fxgrace_outbox_backlog")
	})
	s := scrape{upSeries: 1}
	for _, m := range regexp.MustCompile(`(?m)^([a-z]\w*)(?:\{(.*)\})? (\S+)$`).FindAllStringSubmatch(text, -1) {
		value, err := strconv.ParseFloat(m[3], 64)
		if err != nil {
			t.Fatal(err)
		}
		s[fmt.Sprintf(`%s{job="orders",instance="a",%s}`, m[1], m[2])] = value
	}
	return s
}

// promtoolCase supposes that what happened between two scrapes happens again each
// minute for half an hour. It expects just the given alerts to be firing by then.
func promtoolCase(name string, before, after scrape, firing []string) string {
	text := fmt.Sprintf("- name: %s\n  interval: 1m\n  input_series:\n", name)
	for series, value := range after {
		var step float64
		if metric, _, _ := strings.Cut(series, "{"); strings.HasSuffix(metric, "_total") || metric == "process_start_time_seconds" {
			step = max(0, value-before[series])
		} else if value > 0 { // these gauges grow for as long as the fault lasts
			step = map[string]float64{"fxgrace_outbox_oldest_age_seconds": 60, "fxgrace_periodic_failures_in_a_row": 1}[metric]
		}
		text += fmt.Sprintf("  - {series: %q, values: '%f+%fx30'}\n", series, value, step)
	}
	var samples []string
	for _, alert := range firing {
		samples = append(samples, fmt.Sprintf(`{labels: '{alertname="%s"}', value: 1}`, alert))
	}
	return text + fmt.Sprintf(`  promql_expr_test:
  - expr: group by (alertname) (ALERTS{alertstate="firing"})
    eval_time: 30m
    exp_samples: [%s]
`, strings.Join(samples, ", "))
}

// testAlerts causes each fault in the example, and gives promtool the manual's rules and what /metrics showed.
func testAlerts(t *testing.T, bin string) {
	promtool, rules := testkit.Program(t, "promtool", ""), codeBlocks(t, "runbook.md", "yaml")
	broker := natstest.Start(t)
	js := natstest.Connect(t, broker.URL())
	r := startReplica(t, bin, "DATA_DIR="+t.TempDir(), "NATS_URL="+broker.URL(), "HEALTH_INTERVAL=200ms", "REPORT_TIME=1h")

	tests, fired := "rule_files: [rules.yaml]\ntests:\n", map[string]bool{}
	scenario := func(name string, cause func(), firing ...string) {
		before := scrapeOf(t, r)
		cause()
		tests += promtoolCase(name, before, scrapeOf(t, r), firing)
		for _, alert := range firing {
			fired[alert] = true
		}
	}
	awaitMetric := func(line string) { t.Helper(); r.awaitAdmin("/metrics", line) }
	const store = `{consumer="store",stream="ORDERS"} `

	scenario("all is well", func() {
		placeAndFind(t, r)
		awaitMetric("fxgrace_queue_dead_letters_stored" + store + "0")
		awaitMetric("fxgrace_outbox_backlog 0")
	})
	for _, metric := range regexp.MustCompile(`\b(fxgrace|process)_\w+`).FindAllString(rules, -1) {
		awaitMetric("\n# TYPE " + metric + " ")
	}

	scenario("out of rotation", func() { post(r.admin+"/rotation/out", "") }, "NoReplicaReady", "ReplicaNotReady")
	post(r.admin+"/rotation/in", "")

	scenario("a message is invalid", func() {
		if _, err := js.Publish(t.Context(), "orders.placed", []byte("not JSON")); err != nil {
			t.Fatal(err)
		}
		awaitMetric("fxgrace_queue_dead_letters_stored" + store + "1")
	}, "DeadLetters")
	request("DELETE", r.admin+"/queue/dead-letters?stream=ORDERS&consumer=store", "")

	limit := func(name string, messages int64, discard jetstream.DiscardPolicy) {
		stream, err := js.Stream(t.Context(), name)
		if err != nil {
			t.Fatal(err)
		}
		config := stream.CachedInfo().Config
		config.MaxMsgs, config.Discard = messages, discard
		if _, err := js.UpdateStream(t.Context(), config); err != nil {
			t.Fatal(err)
		}
	}
	scenario("the stream of events is full", func() {
		limit("ORDER_EVENTS", 1, jetstream.DiscardNew)
		placeAndFind(t, r)
		awaitMetric("fxgrace_outbox_set_aside 1")
		r.awaitReadiness(`"outbox":"events set aside"`)
		r.alter(codeBlocks(t, "runbook.md", "sql"))
	}, "OutboxStuck", "PublishesFailing")
	limit("ORDER_EVENTS", -1, jetstream.DiscardNew)
	awaitMetric("fxgrace_outbox_backlog 0")

	scenario("the process is down", func() { r.Signal(syscall.SIGKILL); r.Wait() }, "NoReplicaReady", "ReplicaNotReady")
	r.start()
	restart := func(env ...string) {
		r.Signal(syscall.SIGKILL)
		r.Wait()
		r.env = append(r.env, env...)
		r.start()
	}
	r.alter("ALTER TABLE orders RENAME quantity TO amount")
	restart()
	scenario("a periodic query fails", func() { r.awaitReadiness(`"periodic totals":"failing"`) }, "PeriodicWorkFailing")
	r.alter("ALTER TABLE orders RENAME amount TO quantity")
	scenario("the process restarts", func() { restart("HTTP_REQUEST_TIMEOUT=500ms") }, "CrashLoop")

	scenario("reports time out", func() {
		get(r.api + "/reports")
		awaitMetric(`fxgrace_http_timed_out_total{http_request_method="GET",http_route="/reports"} 1`)
	}, "RequestsFailing")
	scenario("too many reports", func() {
		testkit.Until(t, "a report is refused", func() bool {
			var clients sync.WaitGroup
			for range 40 {
				clients.Go(func() { get(r.api + "/reports") })
			}
			clients.Wait()
			return !strings.Contains(get(r.admin+"/metrics"), `fxgrace_http_shed_total{http_request_method="GET",http_route="/reports"} 0`)
		})
	}, "RequestsFailing", "RequestsShed")
	limit("ORDERS", 2000, jetstream.DiscardOld) // before the start, so that the replica watches for removals from then on
	restart("HTTP_REQUEST_TIMEOUT=", "QUEUE_PUBLISH_TIMEOUT=2s")

	scenario("the consumer is paused", func() { post(r.admin+"/queue/consumers/ORDERS/store/pause", "") }, "ConsumerStopped")
	scenario("messages pile up", func() {
		for range 1100 {
			if _, err := js.Publish(t.Context(), "orders.placed", []byte("{}")); err != nil {
				t.Fatal(err)
			}
		}
		testkit.Until(t, "the lag shows", func() bool {
			return scrapeOf(t, r)[`fxgrace_queue_consumer_lag{job="orders",instance="a",consumer="store",stream="ORDERS"}`] > 1000
		})
	}, "ConsumerStopped", "ConsumerLagging")

	scenario("the stream is full", func() {
		limit("ORDERS", 1100, jetstream.DiscardNew)
		post(r.api+"/orders", `{"item":"tea","quantity":1}`)
		awaitMetric("fxgrace_queue_publish_failed_total 1")
	}, "ConsumerStopped", "ConsumerLagging", "PublishesFailing")

	scenario("the stream drops its oldest messages", func() {
		limit("ORDERS", 1050, jetstream.DiscardOld)
		testkit.Until(t, "the loss shows", func() bool {
			return scrapeOf(t, r)[`fxgrace_queue_lost_total{job="orders",instance="a",consumer="store",stream="ORDERS"}`] > 0
		})
	}, "ConsumerStopped", "ConsumerLagging", "MessagesLost")

	for _, m := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(rules, -1) {
		if !fired[m[1]] {
			t.Errorf("no scenario raises %s", m[1])
		}
	}
	dir := t.TempDir()
	for _, args := range [][]string{
		{"check", "rules", writeFile(t, dir, "rules.yaml", rules)},
		{"test", "rules", writeFile(t, dir, "tests.yaml", tests)},
	} {
		if out, err := exec.CommandContext(t.Context(), promtool, args...).CombinedOutput(); err != nil {
			t.Errorf("promtool %s: %v\n%s", args[0], err, out)
		}
	}
}
