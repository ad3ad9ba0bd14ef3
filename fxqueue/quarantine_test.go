package fxqueue_test

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

const setAside = "a message keeps crashing the process"

// restartUntil keeps a replica running, as a supervisor would, until done holds
// or the limit of crashes is passed. It returns the crashes and all the output.
func (d *deployment) restartUntil(limit int, done func() bool) (crashes int, output string) {
	d.t.Helper()
	for ; crashes <= limit; crashes++ {
		replica := d.start()
		testkit.Until(d.t, "the replica crashes, or has done its work", func() bool { return done() || replica.Exited() })
		if !replica.Exited() {
			d.stop(replica)
			return crashes, output + replica.Output()
		}
		output += replica.Output()
	}
	d.t.Fatalf("the process crashed %d times, want at most %d", crashes, limit)
	return crashes, output
}

func TestCrashes(t *testing.T) {
	t.Parallel()
	bin := testkit.Build(t, "./testdata/replica")

	// TestSoak has a message crash several replicas, which takes a longer AckWait.
	for _, action := range []string{"exit", "panic", "oom"} {
		t.Run("a message that ends in "+action+" is set aside and bystanders keep their attempts", func(t *testing.T) {
			s, b := setup(t)
			d := newDeployment(t, bin, s.URL(), "CONSUMERS=billing,mail", "WORKERS=8", "QUEUE_MAX_ATTEMPTS=3")
			if action == "oom" {
				if runtime.GOOS != "linux" {
					t.Skip("needs a limit on address space")
				}
				// The race detector cannot start under such a limit.
				d.command = []string{"sh", "-c", `ulimit -v 4000000 && exec "$0"`, testkit.BuildWithoutRace(t, "./testdata/replica")}
			}
			b.instruct("orders.billing.new", "poison", action, 10)
			b.instruct("orders.billing.new", "bystander0", "ok", 20)
			for i := 1; i < 50; i++ {
				b.instruct("orders.mail.new", fmt.Sprint("bystander", i), []string{"ok", "ok", "fail"}[i%3], 20)
			}
			// Those that fail become letters only in a process where others succeed.
			witnesses, pace := 0, time.Tick(50*time.Millisecond)
			crashes, output := d.restartUntil(4, func() bool {
				if <-pace; b.ackFloor("mail") < 51 {
					witnesses++
					b.instruct("orders.mail.new", fmt.Sprint("witness", witnesses), "ok", 0)
				}
				return b.finished("billing", "mail")
			})

			letters, handled, failed := b.deadLetterErrors(), d.tally("handled"), d.tally("failed")
			if began := d.tally("began")["poison"]; began != crashes || !strings.Contains(letters["poison"], "the process crashed") {
				t.Errorf("after %d runs and %d crashes, its letter says %q", began, crashes, letters["poison"])
			}
			if !slices.ContainsFunc(strings.Split(output, "\n"), func(line string) bool {
				return strings.Contains(line, setAside) && strings.Contains(line, `"subject":"orders.billing.new","sequence":1,`)
			}) {
				t.Error("no log line names the message")
			}
			if action == "oom" && !strings.Contains(output, "out of memory") {
				t.Error("the process did not run out of memory")
			}
			for i := range 50 {
				id := fmt.Sprint("bystander", i)
				// A failure that a crash kept from the history is one more.
				if fails := i%3 == 2; fails && (failed[id] < 3 || letters[id] != "declined") || !fails && (handled[id] == 0 || letters[id] != "") {
					t.Errorf("%s was handled %d times and failed %d times, and its letter says %q", id, handled[id], failed[id], letters[id])
				}
			}
			d.wantAlone("poison", 1)
		})
	}

	t.Run("unrelated kills cost no attempt", func(t *testing.T) {
		s, b := setup(t)
		d := newDeployment(t, bin, s.URL())
		b.instruct("orders.billing.new", "slow", "ok", 3_600_000)
		for run := 1; run <= 3; run++ {
			replica := d.start()
			testkit.Until(t, "the handler runs", func() bool { return d.tally("began")["slow"] >= run })
			replica.Signal(os.Kill)
			replica.Wait()
		}
		b.dropFilter()
		wantFailures(t, s.URL(), b, 3)
	})

	t.Run("without a history nothing is set aside", func(t *testing.T) {
		s, b := setup(t)
		d := newDeployment(t, bin, s.URL(), "QUEUE_DISABLE_HISTORY=true", "ACK_WAIT=200ms")
		b.instruct("orders.billing.new", "poison", "exit", 0)
		for range 5 {
			if code := d.start().Wait(); code != 3 {
				t.Fatalf("exit code %d", code)
			}
		}
		if _, err := b.Stream(t.Context(), historyStream); err == nil {
			t.Error("the history's stream was made")
		}
	})
}

// wantAlone checks that the last runs of a message, which never returned, had their process to themselves.
func (d *deployment) wantAlone(id string, runs int) {
	d.t.Helper()
	running, company := map[string]int{}, map[string]int{} // by process
	var processes []string
	for _, n := range d.notes() {
		switch {
		case n.event != "began":
			running[n.pid]--
		case n.id == id:
			processes = append(processes, n.pid)
			company[n.pid] = running[n.pid]
		default:
			running[n.pid]++
			company[n.pid]++
		}
	}
	for _, pid := range processes[max(0, len(processes)-runs):] {
		if company[pid] > 0 {
			d.t.Errorf("%s ran beside %d other messages", id, company[pid])
		}
	}
}

// suspects leaves the first n messages as if they had been running at two crashes.
func (b *broker) suspects(n int) {
	b.makeHistory(func(*jetstream.StreamConfig) {})
	for sequence := range uint64(n) {
		b.send(1)
		b.leaveRecord(sequence+1, `{"format":1,"delivery":2,"state":"running","failures":0,"crashes":0}`)
	}
	c := must(b.CreateConsumer(b.t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing", AckWait: time.Second}))
	for range 2 {
		var held []jetstream.Msg
		for range n {
			held = append(held, must(c.Next(jetstream.FetchMaxWait(testkit.Patience))))
		}
		for _, m := range held {
			ok(m.Nak())
		}
	}
	ok(b.Conn().FlushTimeout(testkit.Patience))
}

func TestAStopHandsBackASuspectThatWaitsToRunAlone(t *testing.T) {
	s, b := setup(t)
	b.suspects(1)
	b.leaveRecord(1, `{"format":1,"delivery":2,"state":"alone","failures":0,"crashes":0}`)
	g := newGate(t)
	other := billing(g.then(succeed))
	other.Name = "mail"
	a := newApp(t, s.URL(), consume(billing(g.then(succeed))), consume(other), timers(func(t *fxqueue.Timers) { t.Consume.IsolationWait = time.Hour }))
	ok(a.client.Pause("ORDERS", "billing"))
	ok(a.Start(t.Context()))
	testkit.Receive(t, g.entered)
	ok(a.client.Resume("ORDERS", "billing"))
	a.awaitLog("runs as a suspect")
	stopped := a.stopping()
	g.open()
	if err := testkit.Receive(t, stopped); err != nil || len(g.entered) > 0 {
		t.Fatalf("%d suspects ran, and the stop says %v", len(g.entered), err)
	}
	wantFailures(t, s.URL(), b, 3)
}

func TestASuspectThatHangsAloneDoesNotTakeTheOtherWorkers(t *testing.T) {
	s, b := setup(t)
	b.suspects(2)
	for sequence := range uint64(2) {
		b.leaveRecord(sequence+1, `{"format":1,"delivery":2,"state":"alone","failures":0,"crashes":0}`)
	}
	var l ledger
	g := newGate(t)
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence <= 2 {
			return g.then(succeed)(ctx, m)
		}
		return l.handle(ctx, m)
	})
	c.Workers = 2
	start(t, s.URL(), consume(c), timers(func(t *fxqueue.Timers) { t.Consume.IsolationLimit = 300 * time.Millisecond }))
	testkit.Receive(t, g.entered)
	b.send(10)
	if l.await(t, 10); len(g.entered) > 0 {
		t.Error("two suspects run alone at once")
	}
}

func TestAMessageThatKeepsHangingTheAppIsSetAside(t *testing.T) {
	s, b := setup(t)
	b.suspects(1)
	for range 2 {
		c := billing(newGate(t).then(succeed))
		c.Timeout = time.Millisecond
		a := start(t, s.URL(), consume(c), deadline(time.Millisecond))
		testkit.Receive(t, a.seq.Draining())
		wantError(t, a.Stop(context.Background()), "still running")
	}
	wantFailures(t, s.URL(), b, 0).awaitLog(setAside)
}
