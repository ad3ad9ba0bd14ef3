package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// consumeAudit consumes a stream with one replica, whose name sorts before ORDERS.
func consumeAudit() fx.Option {
	return fx.Options(options(tolerant), timers(func(t *fxqueue.Timers) { t.Broker.WatchReplicas = 200 * time.Millisecond }),
		declare(fxqueue.Stream{Config: jetstream.StreamConfig{Name: "AUDIT", Subjects: []string{"audit"}}}),
		consume(fxqueue.Consumer{Stream: "AUDIT", Name: "audit", Handle: reject}))
}

// awaitAnswers is for a test of a call that is tried once, which a busy machine must not make time out.
func awaitAnswers(t *fxqueue.Timers) { t.Broker.Reply = testkit.Patience }

func (b *broker) sideReplicas() string {
	return fmt.Sprint(b.stream("DEAD_LETTERS").Config.Replicas, b.stream(historyStream).Config.Replicas)
}

func TestSideStreamsHaveAsManyReplicasAsAnyStreamThatTheyServe(t *testing.T) {
	cluster, b := setupCluster(t)
	first := start(t, cluster.URL(), consumeAudit())
	must(first.client.Publish(t.Context(), fxqueue.Outgoing{Subject: "audit"}))
	first.awaitLog("is now a dead letter")
	if got := b.sideReplicas(); got != "1 1" {
		t.Fatalf("one replica's consumer made side streams with %s", got)
	}

	second := start(t, cluster.URL(), options(tolerant), consume(billing(succeed)))
	testkit.Until(t, "another app has raised both", func() bool { return b.sideReplicas() == "3 3" })
	testkit.Until(t, "the letter is on all three", func() bool {
		info := b.stream("DEAD_LETTERS")
		peers := info.Cluster.Replicas
		return info.State.Msgs == 1 && len(peers) == 2 && peers[0].Current && peers[1].Current
	})
	first.stop()
	second.stop()

	for _, name := range []string{"DEAD_LETTERS", historyStream} {
		b.eventually(name+" is deleted", func(ctx context.Context) error { return ignoreMissing(b.DeleteStream(ctx, name)) })
	}
	both := start(t, cluster.URL(), consumeAudit(), consume(billing(succeed)))
	testkit.Until(t, "one app has given both three", func() bool { return b.sideReplicas() == "3 3" })
	both.stop()
}

func ignoreMissing(err error) error {
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	return err
}

func TestTooFewReplicasThatCannotBeRaisedAreNamedUntilThatIsMended(t *testing.T) {
	cluster, b := setupCluster(t)
	a := start(t, cluster.URL(), consumeAudit(), consume(billing(succeed)), declare(fxqueue.Stream{Config: deadLetters}))
	a.wantLogged("fewer replicas", "reason", `"DEAD_LETTERS" has 1`, `"ORDERS" has 3`, "Stream.Update")
	// A pull can fail on a node that has yet to hear of a new durable, and that state hides the others.
	working := func() (all []fxqueue.ConsumerStatus) {
		testkit.Until(t, "no consumer is failing", func() bool {
			all = a.client.Consumers()
			return all[0].State != fxqueue.StateFailing && all[1].State != fxqueue.StateFailing
		})
		return all
	}
	all := working()
	if audit, billing := all[0], all[1]; audit.State != fxqueue.StateConsuming ||
		billing.State != fxqueue.StateDegraded || !strings.Contains(billing.Reason, "replicas") {
		t.Errorf("the consumers are %+v and %+v", audit, billing)
	}
	a.awaitReady(true)

	mended := deadLetters
	mended.Replicas = 3
	b.eventually("an operator raises it", func(ctx context.Context) error { _, err := b.UpdateStream(ctx, mended); return err })
	a.awaitLog("enough replicas")
	if billing := working()[1]; billing.State != fxqueue.StateConsuming {
		t.Errorf("the consumer is %+v", billing)
	}
}

func TestLettersAreStoredInAnAccountThatRequiresMaxBytes(t *testing.T) {
	t.Parallel()
	for limits, want := range map[string]int64{"": 256 << 20, "max_file: 20MB": 2 << 20, "disk_max_stream_bytes: 3MB": 2 << 20} {
		t.Run(limits, func(t *testing.T) {
			url := limitedAccount(t, "max_bytes_required: true\n"+limits)
			limited := orders
			limited.MaxBytes = 1 << 20
			b := newBroker(t, url, limited)
			b.send(1)
			start(t, url, consume(billing(reject)), timers(awaitAnswers)).awaitLog("is now a dead letter")
			if got := b.stream("DEAD_LETTERS").Config; got.MaxBytes != want || got.Discard != jetstream.DiscardNew || b.stream(historyStream).Config.MaxBytes > want {
				t.Errorf("the stream has %+v", got)
			}
		})
	}
}
