package fxqueue_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// sendTo is send, on another subject.
func (b *broker) sendTo(subject string, n int, options ...jetstream.PublishOpt) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.t.Context(), testkit.Patience)
	defer cancel()
	for range n {
		must(b.Publish(ctx, subject, []byte(strconv.Itoa(b.sent)), options...))
		b.sent++
	}
}

// dropFilter lets an app with no filter take over the durable of a replica process.
func (b *broker) dropFilter() {
	config := b.info().Config
	config.FilterSubject = ""
	must(b.UpdateConsumer(b.t.Context(), "ORDERS", config))
}

func filtered(handle handler, subjects ...string) fxqueue.Consumer {
	c := billing(handle)
	c.Config.FilterSubjects = subjects
	return c
}

func TestADurableWithAnotherFilterFailsTheStart(t *testing.T) {
	s, b := setup(t)
	for i, tt := range []struct {
		onServer, inCode string
		mustExist, fails bool
	}{
		{"orders.new", "orders.new orders.paid", false, true},
		{"orders.new orders.paid", "orders.new", false, true},
		{"orders.new", "orders.paid", true, true},
		{"orders.new", "", false, true},
		{"", "orders.new", false, true},
		{"orders.*", "orders.>", false, true},
		{"orders.paid orders.new", "orders.new orders.paid", false, false},
		{"orders.>", "", false, false}, // which is all that the stream takes
		{"", "orders.>", false, false},
		{"orders.new", "", true, false}, // its operator decides
	} {
		c := filtered(succeed, strings.Fields(tt.inCode)...)
		c.Name, c.MustExist = fmt.Sprint("c", i), tt.mustExist
		must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: c.Name, FilterSubjects: strings.Fields(tt.onServer)}))
		a := newApp(t, s.URL(), consume(c))
		err := a.Start(t.Context())
		if !tt.fails {
			ok(err)
			a.wantNoLog("setting")
			continue
		}
		wantError(t, err, slices.Concat([]string{c.Name, "set Consumer.Update"}, strings.Fields(tt.onServer), strings.Fields(tt.inCode))...)
		c.Update = true
		start(t, s.URL(), consume(c)).stop()
	}
}

func TestAnOldReplicaWithoutUpdateLeavesANewSubjectToTheNewOne(t *testing.T) {
	s, b := setup(t)
	old := start(t, s.URL(), consume(filtered(func(_ context.Context, m *fxqueue.Message) error {
		t.Errorf("the old version got %s", m.Subject)
		return nil
	}, "orders.new")))
	var l ledger
	c := filtered(l.handle, "orders.new", "orders.paid")
	c.Update = true
	a := start(t, s.URL(), consume(c), paused("ORDERS", "billing"))
	b.sendTo("orders.paid", 3)
	old.awaitLog("outside this app's filter")
	old.awaitReady(true)
	ok(a.client.Resume("ORDERS", "billing"))
	l.wantOnce(t, b)
	a.wantNoLog("was widened") // nothing was stored yet
}

func TestAFilterThatIsNarrowedLaterShowsAsAStall(t *testing.T) {
	s, b := setup(t)
	var l ledger
	a := start(t, s.URL(), consume(filtered(l.handle, "orders.new", "orders.paid")))
	config := b.info().Config
	config.FilterSubjects = []string{"orders.new"}
	must(b.UpdateConsumer(t.Context(), "ORDERS", config))
	if status := a.awaitState(fxqueue.StateStalled); !strings.Contains(status.Reason, "leaves out subjects") {
		t.Errorf("%+v", status)
	}
	b.send(2)
	l.wantOnce(t, b)
	a.awaitReady(true)
}

func TestWhatAWidenedFilterSkipsIsCountedAndCanBeHad(t *testing.T) {
	t.Parallel()
	for name, wider := range map[string][]string{"one more": {"orders.new", "orders.paid"}, "a wildcard": {"orders.*"}, "none": nil} {
		t.Run(name, func(t *testing.T) {
			s, b := setup(t)
			var l ledger
			b.sendTo("orders.paid", 4)
			b.sendTo("orders.new", 2)
			b.sendTo("orders.paid", 3) // behind the position, though after the last delivery
			old := start(t, s.URL(), consume(filtered(l.handle, "orders.new")))
			l.await(t, 2)
			testkit.Until(t, "it has searched to the end", func() bool { info := b.info(); return info.NumAckPending == 0 && info.NumWaiting > 0 })
			old.stop()
			b.sendTo("orders.paid", 5) // ahead of it

			c := filtered(l.handle, wider...)
			c.Update = true
			a := start(t, s.URL(), consume(c))
			fields := a.awaitLog("filter was widened")
			b.awaitSettled()
			a.stop()
			if handled, _ := l.count(); fields["messages"] != int64(b.sent-handled) || handled > 10 {
				t.Fatalf("%d of %d were handled, and the log says %v", handled, b.sent, fields)
			}

			// The way that docs/brokers.md gives.
			through := fields["throughSequence"].(uint64)
			catchUp := filtered(func(ctx context.Context, m *fxqueue.Message) error {
				if m.Sequence > through {
					return nil
				}
				return l.handle(ctx, m)
			}, "orders.paid")
			catchUp.Name = "billing-catch-up"
			a = start(t, s.URL(), consume(c), consume(catchUp))
			l.await(t, b.sent)
			a.wantNoLog("was widened")
		})
	}
}

// losing has each setting that loses work. update says whether the server lets it be
// changed, and mayAsk whether the code may accept it.
var losing = map[string]struct {
	set    func(*jetstream.ConsumerConfig)
	fix    string
	update bool
	mayAsk bool
}{
	"AckNone":           {func(c *jetstream.ConsumerConfig) { c.AckPolicy = jetstream.AckNonePolicy }, "make it again with explicit acks", false, false},
	"AckAll":            {func(c *jetstream.ConsumerConfig) { c.AckPolicy = jetstream.AckAllPolicy }, "make it again with explicit acks", false, false},
	"MaxDeliver":        {func(c *jetstream.ConsumerConfig) { c.MaxDeliver = 5 }, "set it to -1 on the server or with Consumer.Update", true, false},
	"HeadersOnly":       {func(c *jetstream.ConsumerConfig) { c.HeadersOnly = true }, "unset it on the server or with Consumer.Update", true, true},
	"InactiveThreshold": {func(c *jetstream.ConsumerConfig) { c.InactiveThreshold = time.Hour }, "unset it on the server or with Consumer.Update", true, true},
	"MemoryStorage":     {func(c *jetstream.ConsumerConfig) { c.MemoryStorage = true }, "make it again without", false, true},
}

func TestADurableThatWouldLoseWorkFailsTheStartWithItsFix(t *testing.T) {
	t.Parallel()
	for name, tt := range losing {
		t.Run(name, func(t *testing.T) {
			s, b := setup(t)
			config := jetstream.ConsumerConfig{Durable: "billing"}
			tt.set(&config)
			must(b.CreateConsumer(t.Context(), "ORDERS", config))
			b.send(3)
			var l ledger
			c := billing(l.handle)
			wantError(t, newApp(t, s.URL(), consume(c)).Start(t.Context()), `consumer "billing"`, name, tt.fix)
			if n := b.info().Delivered.Consumer; n != 0 {
				t.Errorf("%d messages were delivered", n)
			}

			if asking := c; tt.mayAsk {
				tt.set(&asking.Config)
				start(t, s.URL(), consume(asking), paused("ORDERS", "billing")).stop()
			}
			c.Update = true
			if err := newApp(t, s.URL(), consume(c)).Start(t.Context()); tt.update {
				ok(err)
				l.wantOnce(t, b)
			} else {
				wantError(t, err, name, tt.fix)
			}
		})
	}
}

func TestADurableThatComesToLoseWorkIsLeftAloneUntilItIsMended(t *testing.T) {
	t.Parallel()
	for name, tt := range losing {
		if !tt.update {
			continue
		}
		t.Run(name, func(t *testing.T) {
			s, b := setup(t)
			var l ledger
			a := start(t, s.URL(), consume(billing(l.handle)))
			a.awaitReady(true)
			safe := b.info().Config
			unsafe := safe
			tt.set(&unsafe)
			must(b.UpdateConsumer(t.Context(), "ORDERS", unsafe))
			if status := a.awaitState(fxqueue.StateFailing); !strings.Contains(status.Reason, name) {
				t.Errorf("%+v", status)
			}
			a.awaitReady(false)
			testkit.Until(t, "no pull is open", func() bool { return b.info().NumWaiting == 0 })
			b.send(3)
			// The status shows them only after another look, by when a pull would have taken them.
			testkit.Until(t, "they are left waiting", func() bool { return a.client.Consumers()[0].Lag == 3 })

			must(b.UpdateConsumer(t.Context(), "ORDERS", safe))
			l.wantOnce(t, b)
			a.awaitReady(true)
		})
	}
}

// awaitCounts waits until a look at the durable has found it in that state.
func (a *app) awaitCounts(lag uint64, pendingAcks int) {
	a.t.Helper()
	testkit.Until(a.t, "the app has seen the durable's counts", func() bool {
		status := a.client.Consumers()[0]
		return status.Lag == lag && status.PendingAcks == pendingAcks
	})
}

func TestADeletedDurableResumesFromItsAckFloor(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct {
		retention jetstream.RetentionPolicy
		deliver   jetstream.DeliverPolicy
		handled   int
	}{
		"by default":                     {handled: 20},
		"on a work queue":                {retention: jetstream.WorkQueuePolicy, handled: 20},
		"with DeliverNew":                {deliver: jetstream.DeliverNewPolicy, handled: 20},
		"with DeliverNew and no ack yet": {deliver: jetstream.DeliverNewPolicy},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, stream := natstest.Start(t), orders
			stream.Retention = tt.retention
			b := newBroker(t, s.URL(), stream)
			var l ledger
			c := billing(l.handle)
			c.Update, c.Config.DeliverPolicy = true, tt.deliver
			a := start(t, s.URL(), consume(c))
			b.send(tt.handled)
			l.wantOnce(t, b)
			a.stop()

			a = start(t, s.URL(), consume(c), paused("ORDERS", "billing"))
			b.send(5)
			must(must(b.Consumer(t.Context(), "ORDERS", "billing")).Next(jetstream.FetchMaxWait(testkit.Patience))) // and never acked
			a.awaitCounts(4, 1)
			ok(b.DeleteConsumer(t.Context(), "ORDERS", "billing"))
			a.awaitLog("the consumer was deleted")
			ok(a.client.Resume("ORDERS", "billing"))
			l.wantOnce(t, b)
			a.stop()
			start(t, s.URL(), consume(c)).stop() // Update takes the durable as it now starts
		})
	}
}

func TestAcksBringALookAtTheFloorThatADeletedDurableResumesFrom(t *testing.T) {
	s, b := setup(t)
	b.send(20)
	var l ledger
	g := newGate(t)
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence == 20 {
			return g.then(l.handle)(ctx, m)
		}
		return l.handle(ctx, m)
	})
	a := start(t, s.URL(), consume(c), timers(func(t *fxqueue.Timers) { t.Consume.Feed.Watch = time.Hour }))
	// At the server a look can overtake an ack just before it. So the last ack follows one look, a second before the next.
	testkit.Until(t, "the first acks have brought a look", func() bool { return a.client.Consumers()[0].Lag < 20 })
	g.open()
	a.awaitCounts(0, 0)
	ok(b.DeleteConsumer(t.Context(), "ORDERS", "billing"))
	b.send(5)
	l.wantOnce(t, b)
}

func TestADurableOnANewStreamOfTheSameNameSkipsNothing(t *testing.T) {
	s, b := setup(t)
	b.send(5)
	first := start(t, s.URL(), consume(billing(succeed)))
	b.awaitSettled()
	first.stop()

	var l ledger
	proxy := natstest.NewProxy(t, s.Addr())
	start(t, proxy.URL(), consume(billing(l.handle)), options(quickReconnect), briefAccount)
	proxy.Down()
	ok(b.DeleteStream(t.Context(), "ORDERS"))
	b = newBroker(t, s.URL(), orders)
	b.send(10)
	proxy.Heal()
	l.wantOnce(t, b)
}

func TestAPinnedDurableThatLosesItsPinningGoesOn(t *testing.T) {
	t.Parallel()
	groups := []string{"jobs"}
	for name, tt := range map[string]struct {
		ttl  time.Duration
		next jetstream.ConsumerConfig
	}{
		"at once if it keeps its group": {time.Hour, jetstream.ConsumerConfig{Durable: "billing", PriorityPolicy: jetstream.PriorityPolicyOverflow, PriorityGroups: groups}},
		"or when the server's pin ends": {time.Second, jetstream.ConsumerConfig{Durable: "billing"}},
	} {
		t.Run(name, func(t *testing.T) {
			s, b := setup(t)
			b.needsVersion(2, 11)
			must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{
				Durable: "billing", PriorityPolicy: jetstream.PriorityPolicyPinned, PriorityGroups: groups, PinnedTTL: tt.ttl,
			}))
			var l ledger
			a := start(t, s.URL(), consume(billing(l.handle)))
			b.send(1)
			l.wantOnce(t, b)
			must(b.UpdateConsumer(t.Context(), "ORDERS", tt.next))
			// By the next pull, the one that was open has ended.
			pulls := must(b.Conn().SubscribeSync("$JS.API.CONSUMER.MSG.NEXT.ORDERS.billing"))
			must(pulls.NextMsg(testkit.Patience))
			b.send(5)
			l.wantOnce(t, b)
			a.awaitReady(true)
			a.stop()
		})
	}
}
