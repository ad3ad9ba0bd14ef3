package fxqueue_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// needsVersion skips a test of a feature that the server lacks.
func (b *broker) needsVersion(major, minor int) { //nolint:unparam // calls should read as a version
	b.t.Helper()
	has := make([]int, 2)
	must(fmt.Sscanf(b.Conn().ConnectedServerVersion(), "%d.%d", &has[0], &has[1]))
	if slices.Compare(has, []int{major, minor}) < 0 {
		b.t.Skipf("needs nats-server %d.%d", major, minor)
	}
}

func TestTwoHundredNewConsumersStartOnACluster(t *testing.T) {
	if !testkit.Soak() {
		t.Skip("starts 600 Raft nodes; set SOAK=1")
	}
	cluster := natstest.StartCluster(t)
	replicated := orders
	replicated.Replicas = 3
	b := newBroker(t, cluster.URL(), replicated)
	b.send(1)
	handled := make([]ledger, 200)
	var all []fx.Option
	for i := range handled {
		c := billing(handled[i].handle)
		c.Name = fmt.Sprint("c", i)
		all = append(all, consume(c))
	}
	start(t, cluster.URL(), all...)
	for i := range handled {
		handled[i].await(t, 1)
	}
}

func TestAPinnedConsumersSuccessorTakesOverAtOnce(t *testing.T) {
	s, b := setup(t)
	b.needsVersion(2, 11)
	var l ledger
	c := billing(l.handle)
	c.Config.PriorityPolicy, c.Config.PriorityGroups, c.Config.PinnedTTL = jetstream.PriorityPolicyPinned, []string{"jobs"}, time.Hour
	first := start(t, s.URL(), consume(c))
	b.send(1)
	l.wantOnce(t, b)
	second, standby := start(t, s.URL(), consume(c)), start(t, s.URL(), consume(c))
	standby.stop()
	if b.info().PriorityGroups[0].PinnedClientID == "" {
		t.Error("a standby's stop took the pin from the first replica")
	}
	first.stop()
	b.send(1)
	l.wantOnce(t, b)

	start(t, s.URL(), consume(c))
	ok(second.client.Pause("ORDERS", "billing"))
	b.send(1)
	l.wantOnce(t, b)
}

func TestEachDifferenceFromTheCodeIsNamedOnce(t *testing.T) {
	s, b := setup(t)
	onServer := jetstream.ConsumerConfig{Durable: "billing", AckWait: time.Minute, FilterSubject: "orders.new", Description: "ours"}
	must(b.CreateConsumer(t.Context(), "ORDERS", onServer))
	c := billing(succeed)
	c.Config = jetstream.ConsumerConfig{MaxAckPending: 1, AckWait: time.Minute, FilterSubjects: []string{"orders.new"}, Description: "theirs"}
	a := start(t, s.URL(), consume(c))
	warned := func() (settings []string) {
		for _, entry := range a.logs.FilterFieldKey("setting").All() {
			fields := entry.ContextMap()
			settings = append(settings, fmt.Sprint(fields["setting"], " ", fields["has"], " ", fields["declared"]))
		}
		return settings
	}
	want := []string{"MaxAckPending 1000 1"}
	if got := warned(); !slices.Equal(got, want) {
		t.Fatalf("the start warned of %q", got)
	}

	onServer.AckWait, onServer.FilterSubject = time.Hour, ""
	must(b.UpdateConsumer(t.Context(), "ORDERS", onServer))
	want = append(want, "AckWait 1h0m0s 1m0s", "FilterSubject [] [orders.new]")
	testkit.Until(t, "the changes are noticed", func() bool { return len(warned()) >= len(want) })
	if got := warned(); !slices.Equal(got, want) {
		t.Errorf("warned of %q, want %q", got, want)
	}
}

func TestAnAppAcksNothingOutsideItsOwnFilter(t *testing.T) {
	t.Parallel()
	for name, theirs := range map[string]string{"another filter": "orders.new", "a wider filter": "orders.*"} {
		t.Run(name, func(t *testing.T) {
			s, b := setup(t)
			refunds := billing(func(_ context.Context, m *fxqueue.Message) error {
				t.Errorf("the app for refunds got %s", m.Subject)
				return nil
			})
			refunds.Update, refunds.Config.FilterSubject = true, "orders.refunded"
			a := start(t, s.URL(), consume(refunds))

			var l ledger
			c := billing(l.handle)
			c.Update, c.Config.FilterSubject = true, theirs
			start(t, s.URL(), consume(c)).stop()
			b.send(5)
			if got := a.awaitLog("has been changed on the server")["setting"]; got != "FilterSubject" {
				t.Errorf("the warning names %v", got)
			}
			if theirs == "orders.new" {
				wantError(t, fmt.Errorf("%v", a.awaitLog("stalled")["reason"]), "its own Consumer.Name")
			} else {
				a.awaitLog("outside this app's filter")
			}
			start(t, s.URL(), consume(c))
			l.wantOnce(t, b)
			a.awaitReady(true)
		})
	}
}

func TestShorteningAckWaitRepeatsNoneOfAnOlderReplicasMessages(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	var l ledger
	g := newGate(t)
	c := billing(g.then(l.handle))
	c.Update, c.Config.AckWait = true, time.Hour
	start(t, s.URL(), consume(c))
	testkit.Receive(t, g.entered)

	// A second message that nobody acks shows when the new AckWait has run out twice.
	b.send(1)
	outsider := must(b.Consumer(t.Context(), "ORDERS", "billing"))
	must(outsider.Next(jetstream.FetchMaxWait(testkit.Patience)))
	c.Config.AckWait = 2 * time.Second
	start(t, s.URL(), consume(c), paused("ORDERS", "billing"))
	for range 2 {
		if m := must(outsider.Next(jetstream.FetchMaxWait(testkit.Patience))); string(m.Data()) != "1" {
			t.Fatalf("message %s was delivered again while its handler ran", m.Data())
		}
	}
}

// paused pauses a consumer before it starts.
func paused(stream, name string) fx.Option { //nolint:unparam // calls should read as Client.Pause does
	return fx.Invoke(func(lc fx.Lifecycle, c *fxqueue.Client) {
		lc.Append(fx.StartHook(func() error { return c.Pause(stream, name) }))
	})
}

func TestWhatAFirstDeployPublishesAsItStartsIsHandled(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"interest stream", "DeliverNew"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			var l ledger
			stream, c := fxqueue.Stream{Config: orders}, billing(l.handle)
			if kind == "DeliverNew" {
				c.Config.DeliverPolicy = jetstream.DeliverNewPolicy
			} else {
				stream.Config.Retention = jetstream.InterestPolicy
			}
			start(t, natstest.Start(t).URL(), declare(stream), consume(c), fx.Invoke(func(lc fx.Lifecycle, client *fxqueue.Client) {
				lc.Append(fx.StartHook(func(ctx context.Context) {
					for i := range 100 {
						must(client.Publish(ctx, fxqueue.Outgoing{Subject: "orders.new", Data: fmt.Append(nil, i)}))
					}
					if distinct, _ := l.count(); distinct > 0 {
						t.Error("a handler ran before the hooks had finished")
					}
				}))
			}))
			l.await(t, 100)
		})
	}
}
