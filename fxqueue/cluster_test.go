package fxqueue_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func setupCluster(t *testing.T) (natstest.Cluster, *broker) {
	t.Parallel()
	cluster := natstest.StartCluster(t)
	replicated := orders
	replicated.Replicas = 3
	return cluster, newBroker(t, cluster.URL(), replicated)
}

func tolerant(o *fxqueue.Options) {
	o.ConnectTimeout, o.PublishTimeout = testkit.Patience, testkit.Patience
	o.Connect = []nats.Option{nats.DontRandomize()}
}

// traffic publishes through an app of its own until stop is called. No publish may fail.
func traffic(t *testing.T, url string, b *broker) (stop func()) {
	a := start(t, url, options(tolerant))
	ctx, cancel := context.WithCancel(t.Context())
	var publisher sync.WaitGroup
	publisher.Go(func() {
		for tick := time.Tick(4 * time.Millisecond); ctx.Err() == nil; <-tick {
			if _, err := a.client.Publish(context.Background(), fxqueue.Outgoing{Subject: "orders.new", Data: []byte(strconv.Itoa(b.sent))}); err != nil {
				t.Error(err)
				return
			}
			b.sent++
		}
	})
	stop = func() { cancel(); publisher.Wait() }
	t.Cleanup(stop)
	return stop
}

// roles splits the cluster by who leads the consumer.
func roles(cluster natstest.Cluster, b *broker) (leader *natstest.Server, followers natstest.Cluster) {
	var at int
	testkit.Until(b.t, "the consumer has a leader", func() bool {
		name := b.info().Cluster.Leader
		at = slices.IndexFunc(cluster, func(s *natstest.Server) bool { return s.Name() == name })
		return at >= 0
	})
	return cluster[at], slices.Delete(slices.Clone(cluster), at, at+1)
}

// stepDown makes one of the API's calls that start an election.
func (b *broker) stepDown(call string) {
	b.eventually("a leader steps down", func(ctx context.Context) error {
		reply, err := b.Conn().RequestWithContext(ctx, "$JS.API."+call, nil)
		if err == nil && !bytes.Contains(reply.Data, []byte(`"success":true`)) {
			return errors.New(string(reply.Data))
		}
		return err
	})
}

func TestThirtyRollingStopsOnACluster(t *testing.T) {
	cluster, b := setupCluster(t)
	var l ledger
	c := billing(l.taking(20 * time.Millisecond))
	c.Workers, c.Config.AckWait = 2, time.Hour // a stranded message would never come back
	start(t, cluster.URL(), consume(c), options(tolerant)).stop()
	_, followers := roles(cluster, b)
	stopTraffic := traffic(t, cluster.URL(), b)

	// A buffer that a busy machine holds up would rightly be handed back, and so delivered again.
	keepBuffer := timers(func(t *fxqueue.Timers) { t.Consume.Feed.MaxWait = time.Hour })
	workers := make([]*app, 3)
	for i := range 30 + len(workers) {
		old := workers[i%len(workers)]
		workers[i%len(workers)] = start(t, followers[i%2].URL(), consume(c), options(tolerant), keepBuffer)
		if old != nil {
			l.awaitMore(t, 10)
			old.stop()
		}
	}
	stopTraffic()
	l.wantOnce(t, b)
	if l.redelivered > 0 {
		t.Errorf("%d messages were delivered again", l.redelivered)
	}
	if got := b.stream("DEAD_LETTERS").Config.Replicas; got != 3 {
		t.Errorf("the dead-letter stream has %d replicas", got)
	}
	t.Logf("%d messages", b.sent)
}

func TestClusterFaultsLoseNothing(t *testing.T) {
	t.Parallel()
	rounds := 1
	if testkit.Soak() {
		rounds = 5
	}
	for name, fault := range map[string]func(*broker, *natstest.Server){
		"step-down": func(b *broker, _ *natstest.Server) {
			b.stepDown("CONSUMER.LEADER.STEPDOWN.ORDERS.billing")
			b.stepDown("STREAM.LEADER.STEPDOWN.ORDERS")
		},
		"node loss": func(_ *broker, leader *natstest.Server) { leader.Crash() },
		"lame duck": func(_ *broker, leader *natstest.Server) { leader.LameDuck() },
	} {
		t.Run(name, func(t *testing.T) {
			cluster, b := setupCluster(t)
			var l ledger
			c := billing(l.taking(10 * time.Millisecond))
			c.Workers, c.Config.AckWait = 2, 15*time.Second // longer than an election
			var workers []*app
			for _, s := range cluster { // each learns of the other two servers
				workers = append(workers, start(t, s.URL(), consume(c), options(tolerant)))
			}
			stopTraffic := traffic(t, cluster.URL(), b)
			for range rounds {
				l.awaitMore(t, 100)
				leader, _ := roles(cluster, b)
				fault(b, leader)
				l.awaitMore(t, 100)
				if !leader.Running() {
					leader.Restart()
					leader.AwaitCaughtUp()
				}
			}
			stopTraffic()
			l.await(t, b.sent)
			b.awaitSettled()
			// An election can swallow a pull, and a stop before that one has timed out rightly fails.
			testkit.Until(t, "every worker has a pull open", func() bool { return b.info().NumWaiting >= len(workers) })
			left := 0
			for _, a := range workers {
				a.stop()
				left += a.logs.FilterMessageSnippet("left a NATS server").Len()
			}
			if name == "lame duck" && left == 0 {
				t.Error("no worker moved before it was disconnected")
			}
			if stored := b.stream("ORDERS").State.Msgs; stored != uint64(b.sent) {
				t.Errorf("%d publishes stored %d messages", b.sent, stored)
			}
			_, repeats := l.count()
			t.Logf("%d faults, %d messages, %d repeats, %d delivered late", rounds, b.sent, repeats, l.redelivered)
		})
	}
}
