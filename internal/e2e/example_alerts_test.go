//go:build unix

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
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

const (
	upSeries     = `up{job="orders",instance="a"}`
	pausedSeries = `fxgrace_queue_consumer_status{job="orders",instance="a",consumer="store",state="paused",stream="ORDERS"}`
)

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
	values := map[string]string{}
	for series, value := range after {
		var step float64
		if metric, _, _ := strings.Cut(series, "{"); strings.HasSuffix(metric, "_total") || metric == "process_start_time_seconds" {
			step = max(0, value-before[series])
		} else if metric == "fxgrace_queue_consumer_oldest_age_seconds" {
			step = 60 * min(value, after[pausedSeries]) // a running consumer will soon have handled the message
		} else if value > 0 { // these gauges grow for as long as the fault lasts
			step = map[string]float64{"fxgrace_outbox_oldest_age_seconds": 60, "fxgrace_periodic_failures_in_a_row": 1}[metric]
		}
		values[series] = fmt.Sprintf("%f+%fx30", value, step)
	}
	return timeline(name, values, 30, firing...)
}

// timeline is a case for promtool. Each series has a value for each minute, in promtool's notation,
// and just the given alerts must be firing at the given minute.
func timeline(name string, values map[string]string, minute int, firing ...string) string {
	text := fmt.Sprintf("- name: %s\n  interval: 1m\n  input_series:\n", name)
	for series, values := range values {
		text += fmt.Sprintf("  - {series: %q, values: %q}\n", series, values)
	}
	var samples []string
	for _, alert := range firing {
		samples = append(samples, fmt.Sprintf(`{labels: '{alertname="%s"}', value: 1}`, alert))
	}
	return text + fmt.Sprintf(`  promql_expr_test:
  - expr: group by (alertname) (ALERTS{alertstate="firing"})
    eval_time: %dm
    exp_samples: [%s]
`, minute, strings.Join(samples, ", "))
}

// slowCases are those whose timing matters: how soon an alert fires, and at how little traffic.
func slowCases() string {
	with := func(pairs ...string) map[string]string {
		values := map[string]string{`fxgrace_health_ready{job="orders"}`: "1x120"}
		for pair := range slices.Chunk(pairs, 2) {
			values["fxgrace_"+pair[0]+`{job="orders"}`] = pair[1]
		}
		return values
	}
	// Messages succeed until minute 10, and then none does.
	const handled, untilTen, failed = "queue_handled_total", "0+1x10 10x110", "queue_failed_total"
	return timeline("every message fails for nine minutes", with(handled, untilTen, failed, "0x10 60+60x9"), 19, "ConsumerFailing") +
		timeline("so does one in three minutes, with its retries", with(handled, untilTen, failed, "0x10 6 7 8 14 16 17 23 25 27"), 19, "ConsumerFailing") +
		timeline("one in a quarter of an hour fails for good", with(handled, untilTen, failed, "0x14 1x14 2x14 3x14 4x14 5x14"), 75, "ConsumerFailing") +
		timeline("a single message fails for good", with(handled, untilTen, failed, "0x14 1x30"), 19) +
		timeline("a retry succeeds", with(handled, "0x11 1x30", failed, "0x10 6x30"), 15) +
		timeline("a bad message uses up its retries among good ones",
			with(handled, "0+1x30", failed, "0 6 7 8 8 9 9 9 9 10", "queue_consumer_oldest_age_seconds", "0+60x9"), 9) +
		timeline("a new consumer catches up with old messages", with("queue_consumer_oldest_age_seconds", "86400 40000 2000 0"), 2) +
		timeline("a subscription drops messages", with("queue_dropped_total", "0x10 5x10"), 12, "MessagesLost") +
		timeline("the outbox's table cannot be read", with("outbox_oldest_age_seconds", "0x10 stale"), 17, "OutboxStuck") +
		timeline("it misses two scrapes", with("outbox_oldest_age_seconds", "0x10 stale _ 0"), 12) +
		timeline("a daily job fails", with("periodic_failures_in_a_row", "0x10 1x30"), 27, "PeriodicWorkFailing") +
		timeline("a job hangs", with("periodic_hung", "0x10 1x30"), 27, "PeriodicWorkFailing") +
		timeline("a frequent job fails now and then", with("periodic_failures_in_a_row", "0 1 2 3 0 1x12"), 17)
}

// testAlerts causes each fault in the example, and gives promtool the manual's rules and what /metrics showed.
func testAlerts(t *testing.T, bin string) {
	promtool, rules := testkit.Program(t, "promtool", ""), codeBlocks(t, "runbook.md", "yaml")
	broker := natstest.Start(t)
	js := natstest.Connect(t, broker.URL())
	r := startReplica(t, bin, "DATA_DIR="+t.TempDir(), "NATS_URL="+broker.URL(), "HEALTH_INTERVAL=200ms", "REPORT_TIME=1h")

	tests, fired := "rule_files: [rules.yaml]\ntests:\n"+slowCases(), map[string]bool{}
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
		awaitMetric("fxgrace_queue_handled_total" + store + "1")
	})
	for _, metric := range regexp.MustCompile(`\b(fxgrace|process)_\w+`).FindAllString(rules, -1) {
		if metric != "fxgrace_queue_dropped_total" { // the example has no subscription
			awaitMetric("\n# TYPE " + metric + " ")
		}
	}

	scenario("out of rotation", func() { post(r.admin+"/rotation/out", "") }, "NoReplicaReady", "ReplicaNotReady")
	post(r.admin+"/rotation/in", "")

	publishInvalid := func(letters string) {
		if _, err := js.Publish(t.Context(), "orders.placed", []byte("not JSON")); err != nil {
			t.Fatal(err)
		}
		awaitMetric("fxgrace_queue_dead_letters_stored" + store + letters)
	}
	scenario("some messages are invalid", func() {
		publishInvalid("1")
		placeAndFind(t, r)
		awaitMetric("fxgrace_queue_handled_total" + store + "2")
	}, "DeadLetters")
	scenario("every message is invalid", func() { publishInvalid("2") }, "DeadLetters", "ConsumerFailing")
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
			const labels = `{job="orders",instance="a",consumer="store",stream="ORDERS"}`
			s := scrapeOf(t, r)
			return s["fxgrace_queue_consumer_lag"+labels] > 1000 && s["fxgrace_queue_consumer_oldest_age_seconds"+labels] > 0
		})
	}, "ConsumerStopped", "ConsumerLagging", "OldMessage")

	scenario("the stream is full", func() {
		limit("ORDERS", 1100, jetstream.DiscardNew)
		post(r.api+"/orders", `{"item":"tea","quantity":1}`)
		awaitMetric("fxgrace_queue_publish_failed_total 1")
	}, "ConsumerStopped", "ConsumerLagging", "OldMessage", "PublishesFailing")

	scenario("the stream drops its oldest messages", func() {
		limit("ORDERS", 1050, jetstream.DiscardOld)
		testkit.Until(t, "the loss shows", func() bool {
			return scrapeOf(t, r)[`fxgrace_queue_lost_total{job="orders",instance="a",consumer="store",stream="ORDERS"}`] > 0
		})
	}, "ConsumerStopped", "ConsumerLagging", "OldMessage", "MessagesLost")

	runbook, err := os.ReadFile("../../docs/runbook.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, m := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(rules, -1) {
		if !fired[m[1]] {
			t.Errorf("no scenario raises %s", m[1])
		}
		if !strings.Contains(string(runbook), "`"+m[1]+"`") {
			t.Errorf("the runbook has no entry for %s", m[1])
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
