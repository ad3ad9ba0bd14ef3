package fxqueue_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

const (
	everyAck = "$JS.ACK.>"
	// dropAcks is the configuration of a server that loses every ack.
	dropAcks = `mappings { "$JS.ACK.>": "void.>" }`
	// passAcks undoes that. A reload does not remove a mapping.
	passAcks = `mappings { "$JS.ACK.>": "$JS.ACK.>" }`
)

// loseAcks finishes n messages at once while the server drops every ack. Few are
// confirmed one by one, and many by the ack floor. The first message goes on
// running until first opens, which holds the floor down.
func loseAcks(t *testing.T, n int, work time.Duration) (s *natstest.Server, b *broker, a *app, l *ledger, first *gate) {
	s, b = setup(t)
	b.send(1 + n)
	first, rest, l := newGate(t), newGate(t), &ledger{}
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence == 1 {
			return first.then(l.handle)(ctx, m)
		}
		return rest.then(l.handle)(ctx, m)
	})
	c.Workers, c.Timeout, c.Config.MaxAckPending, c.Config.AckWait = 1+n, -1, -1, time.Hour
	a = start(t, s.URL(), consume(c), deadline(work))
	for range n {
		testkit.Receive(t, rest.entered)
	}
	s.Reload(dropAcks)
	// Only a new connection learns of the mapping.
	ok(a.client.Conn().ForceReconnect())
	a.awaitLog("reconnected")
	rest.open()
	l.await(t, n)
	ok(a.client.Conn().FlushTimeout(testkit.Patience))
	if got := b.info().NumAckPending; got != 1+n {
		t.Fatalf("%d acks got through", 1+n-got)
	}
	return s, b, a, l, first
}

func TestLostAcks(t *testing.T) {
	t.Parallel()
	for _, n := range []int{3, 1200} {
		t.Run(fmt.Sprint(n, " are sent again"), func(t *testing.T) {
			s, b, a, l, first := loseAcks(t, n, testkit.Patience)
			s.Reload(passAcks)
			testkit.Until(t, "all but the first are acked", func() bool { return b.info().NumAckPending == 1 })
			first.open()
			a.stop()
			l.wantOnce(t, b)
		})
		t.Run(fmt.Sprint(n, " are counted at the stop"), func(t *testing.T) {
			_, _, a, _, first := loseAcks(t, n, time.Second)
			first.open()
			wantError(t, a.Stop(context.Background()), fmt.Sprintf("did not confirm %d acks", 1+n))
		})
	}
}

// A server that is starting or stopping can say so of a durable that it has.
func TestAcksOutliveAFalseNotFound(t *testing.T) {
	t.Parallel()
	const info = "$JS.API.CONSUMER.INFO.ORDERS."
	for heard, mustExist := range map[string]bool{"made a missing consumer": false, "consuming was interrupted": true} {
		t.Run(fmt.Sprint("MustExist ", mustExist), func(t *testing.T) {
			s, b := setup(t)
			g := newGate(t)
			c := billing(g.then(succeed))
			c.Config.AckWait = time.Hour
			start(t, s.URL(), consume(c)).stop()
			c.MustExist = mustExist
			b.send(1)
			a := start(t, s.URL(), consume(c))
			testkit.Receive(t, g.entered)

			s.Reload(fmt.Sprintf("mappings { %q: %q }", info+"billing", info+"other"))
			ok(a.client.Conn().ForceReconnect()) // only a new connection learns of the mapping
			a.awaitLog(heard)
			g.open()
			s.Reload(fmt.Sprintf("mappings { %q: %q }", info+"billing", info+"billing"))
			a.stop()
			if n, deleted := b.info().NumAckPending, a.logs.FilterMessageSnippet("was deleted").Len(); n != 0 || deleted != 0 {
				t.Errorf("%d messages are unacked, and %d deletions were logged", n, deleted)
			}
		})
	}
}

func TestAStopAwaitsNoAckForADurableThatStaysDeleted(t *testing.T) {
	s, b := setup(t)
	must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing"}))
	b.send(1)
	g := newGate(t)
	c := billing(g.then(succeed))
	c.MustExist = true
	a := start(t, s.URL(), consume(c), deadline(testkit.Patience), timers(func(t *fxqueue.Timers) { t.Consume.Feed.Deleted = 500 * time.Millisecond }))
	testkit.Receive(t, g.entered)
	ok(b.DeleteConsumer(t.Context(), "ORDERS", "billing"))
	g.open()
	a.stop()
	a.awaitLog("the consumer was deleted")
}

// A durable that only looks new would lose the acks of the messages in hand.
func TestAcksOutliveAnUpdateAndARestart(t *testing.T) {
	t.Parallel()
	run := func(t *testing.T, servers natstest.Cluster, b *broker) {
		b.send(1)
		g := newGate(t)
		c := billing(g.then(succeed))
		c.Workers, c.Config.AckWait = 2, time.Hour
		a := start(t, servers.URL(), consume(c), options(tolerant))
		testkit.Receive(t, g.entered)

		c.Update, c.Config.Description = true, "changed"
		start(t, servers.URL(), consume(c), options(tolerant)).stop()
		for _, s := range servers {
			s.Stop()
		}
		for _, s := range servers {
			s.Restart()
		}
		if len(servers) > 1 {
			for _, s := range servers {
				s.AwaitCaughtUp()
			}
		}
		b.send(1)
		testkit.Receive(t, g.entered) // so it has looked at the durable again
		g.open()
		a.stop()
		if n := b.info().NumAckPending; n != 0 {
			t.Errorf("%d messages are unacked", n)
		}
	}
	t.Run("one server", func(t *testing.T) {
		s, b := setup(t)
		run(t, natstest.Cluster{s}, b)
	})
	t.Run("cluster", func(t *testing.T) {
		cluster, b := setupCluster(t)
		run(t, cluster, b)
	})
}
