package fxqueue_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

const removedUnhandled = "the stream removed messages"

// limitOrders changes the stream's limits.
func (b *broker) limitOrders(change func(*jetstream.StreamConfig)) {
	config := b.stream("ORDERS").Config
	change(&config)
	b.eventually("the stream is updated", func(ctx context.Context) error {
		_, err := b.UpdateStream(ctx, config)
		return err
	})
}

// wantRemoved waits until the log has counted n messages, and fails if the stop leaves it at another number.
func (a *app) wantRemoved(n int64) {
	a.t.Helper()
	counted := func() (sum int64) {
		for _, entry := range a.logs.FilterMessageSnippet(removedUnhandled).All() {
			sum += entry.ContextMap()["messages"].(int64)
		}
		return sum
	}
	testkit.Until(a.t, fmt.Sprint(n, " removals are logged"), func() bool { return counted() >= n })
	if a.stop(); counted() != n {
		a.t.Errorf("%d removals were logged, want %d", counted(), n)
	}
}

func TestMessagesThatTheStreamRemovesUnhandledAreCounted(t *testing.T) {
	t.Parallel()
	const n = 50
	// Each limit is there from the start, and takes the n messages only when remove is called.
	limits := map[string]struct {
		set    func(*jetstream.StreamConfig)
		remove func(*broker)
	}{
		"MaxAge": {
			func(s *jetstream.StreamConfig) { s.MaxAge = time.Hour },
			func(b *broker) {
				b.limitOrders(func(s *jetstream.StreamConfig) { s.MaxAge, s.Duplicates = 100*time.Millisecond, 100*time.Millisecond })
				testkit.Until(b.t, "they expire", func() bool { return b.stream("ORDERS").State.Msgs == 0 })
			},
		},
		"MaxMsgsPerSubject": {func(s *jetstream.StreamConfig) { s.MaxMsgsPerSubject = n }, func(b *broker) { b.send(n) }},
		"MaxMsgs":           {func(s *jetstream.StreamConfig) { s.MaxMsgs = n }, func(b *broker) { b.send(n) }},
	}
	for name, limit := range limits {
		begin := func(t *testing.T) (*natstest.Server, *broker) {
			s, b := setup(t)
			b.limitOrders(limit.set)
			return s, b
		}
		t.Run(name+" while they wait for a retry", func(t *testing.T) {
			s, b := begin(t)
			b.send(n)
			// Another replica has failed them all.
			other := must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing"}))
			for m := range must(other.Fetch(n)).Messages() {
				ok(m.NakWithDelay(time.Hour))
			}
			a := start(t, s.URL(), consume(billing(succeed)))
			ok(a.client.Conn().FlushTimeout(testkit.Patience))
			limit.remove(b)
			a.wantRemoved(n)
		})
		t.Run(name+" while the consumer is paused", func(t *testing.T) {
			s, b := begin(t)
			a := start(t, s.URL(), consume(billing(succeed)), paused("ORDERS", "billing"))
			b.send(n)
			limit.remove(b)
			a.wantRemoved(n)
		})
		t.Run(name+" while no replica runs", func(t *testing.T) {
			s, b := begin(t)
			b.send(3)
			a := start(t, s.URL(), consume(billing(succeed)))
			b.awaitSettled()
			a.stop()
			b.send(n)
			limit.remove(b)
			start(t, s.URL(), consume(billing(succeed))).wantRemoved(n)
		})
	}
	t.Run("MaxAge with a filter", func(t *testing.T) {
		s, b := setup(t)
		b.limitOrders(limits["MaxAge"].set)
		b.send(n)
		b.sendTo("orders.other", 7)
		a := start(t, s.URL(), consume(filtered(succeed, "orders.new")), paused("ORDERS", "billing"))
		limits["MaxAge"].remove(b)
		a.wantRemoved(n)
	})
	t.Run("a message's TTL", func(t *testing.T) {
		s, b := setup(t)
		b.needsVersion(2, 11)
		b.limitOrders(func(s *jetstream.StreamConfig) { s.AllowMsgTTL = true })
		a := start(t, s.URL(), consume(billing(succeed)), paused("ORDERS", "billing"))
		b.send(1)
		b.sendTo("orders.new", n, jetstream.WithMsgTTL(time.Second))
		b.send(1)
		a.wantRemoved(n)
	})
}

func TestMessagesThatWereHandledOrNeverOwedAreNotCountedAsRemoved(t *testing.T) {
	t.Parallel()
	run := func(t *testing.T, url string, b *broker) {
		const kept = 300
		b.limitOrders(func(s *jetstream.StreamConfig) { s.MaxMsgsPerSubject = kept })
		b.sendTo("orders.first", 1)
		b.send(kept + 40) // which leaves a gap before the durable is made
		a := start(t, url, options(tolerant), consume(billing(func(_ context.Context, m *fxqueue.Message) error {
			if m.Sequence%100 == 0 {
				return fxqueue.Permanent(errDeclined) // which the server announces much as it does a removal
			}
			return nil
		})))
		for began := time.Now(); time.Since(began) < 1500*time.Millisecond; { // several surveys
			b.awaitSettled()
			b.send(kept / 2)
		}
		b.awaitSettled()
		a.wantRemoved(0)
	}
	t.Run("one server", func(t *testing.T) {
		s, b := setup(t)
		run(t, s.URL(), b)
	})
	t.Run("cluster", func(t *testing.T) {
		cluster, b := setupCluster(t)
		run(t, cluster.URL(), b)
	})
}

func TestWithoutTheRightToHearOfRemovalsTheConsumerSaysSoAndGoesOn(t *testing.T) {
	url, b := restrictedServer(t, &server.Permissions{Subscribe: &server.SubjectPermission{Allow: []string{"_INBOX.>"}}})
	b.limitOrders(func(s *jetstream.StreamConfig) { s.MaxAge = time.Hour })
	b.send(3)
	var l ledger
	a := start(t, url, consume(billing(l.handle)))
	wantError(t, fmt.Errorf("%v", a.awaitLog("will not be counted")["error"]), "MSG_TERMINATED.ORDERS.billing")
	l.wantOnce(t, b)
	a.awaitReady(true)
	a.stop()
}
