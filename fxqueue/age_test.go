package fxqueue_test

import (
	"context"
	"regexp"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// publication is when a message was stored: no sooner than began, and no later than ended.
type publication struct{ began, ended time.Time }

// publishAged stores a message, and lets it grow old enough to be told from the next.
func (b *broker) publishAged(subject string) publication {
	p := publication{began: time.Now()}
	must(b.Publish(b.t.Context(), subject, nil))
	p.ended = time.Now()
	time.Sleep(time.Until(p.ended.Truncate(time.Second).Add(2 * time.Second)))
	return p
}

// awaitAgeOf waits for the consumer's age to be that of a message, to the second.
func (a *app) awaitAgeOf(p publication) {
	a.t.Helper()
	testkit.Until(a.t, "the age is the message's", func() bool {
		age, now := int64(a.client.Consumers()[0].OldestAge.Seconds()), time.Now().Unix()
		if age > now-p.began.Unix() {
			a.t.Fatalf("the age is %d s, and the message was sent %v ago", age, time.Since(p.began))
		}
		return age >= now-p.ended.Unix()
	})
}

func decline(context.Context, *fxqueue.Message) error { return errDeclined }

func TestTheAgeFollowsTheOldestMessageWithTheLeastRights(t *testing.T) {
	t.Parallel()
	s := natstest.StartConfig(t, regexp.MustCompile(`(?s)\n\n.*\n      \]`).ReplaceAllString(documentedRights(), "\n]"))
	b := newBroker(t, "nats://admin:admin@"+s.Addr(), orders)
	g := newGate(t)
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence == 2 {
			return g.then(succeed)(ctx, m)
		}
		return errDeclined
	})
	c.RetryDelay, c.MaxRetryDelay, c.Config = time.Hour, time.Hour, jetstream.ConsumerConfig{FilterSubject: "orders.new"}
	must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing", FilterSubject: "orders.new"}))
	b.publishAged("orders.other")
	inHand, retried := b.publishAged("orders.new"), b.publishAged("orders.new")

	a := start(t, "nats://billing:change-me@"+s.Addr(), consume(c))
	a.awaitAgeOf(inHand)
	g.open()
	testkit.Until(t, "only the retry is left", func() bool { status := a.client.Consumers()[0]; return status.Lag == 0 && status.PendingAcks == 1 })
	a.awaitAgeOf(retried)
	// One message that fails is no outage, so only its age shows it.
	if got := a.console().call("GET /consumers", 200).Consumers[0]; got.State != "consuming" || got.OldestAgeSeconds < 2 {
		t.Errorf("the route shows %+v", got)
	}
}

func TestTheAgeOutlivesARestart(t *testing.T) {
	s, b := setup(t)
	c := billing(decline)
	c.RetryDelay, c.MaxRetryDelay, c.Config.FilterSubjects = time.Hour, time.Hour, []string{"orders.a", "orders.new.*", "orders.z"}
	b.publishAged("orders.other")
	oldest := b.publishAged("orders.new.1")
	must(b.Publish(t.Context(), "orders.a", nil))

	a := start(t, s.URL(), consume(c), paused("ORDERS", "billing"))
	a.awaitAgeOf(oldest) // never delivered
	ok(a.client.Resume("ORDERS", "billing"))
	testkit.Until(t, "both have failed", func() bool { return a.logs.FilterMessageSnippet("will be retried").Len() == 2 })
	a.stop()

	a = start(t, s.URL(), consume(c))
	a.awaitAgeOf(oldest) // waits for a retry
	ok(must(b.Stream(t.Context(), "ORDERS")).Purge(t.Context()))
	testkit.Until(t, "an idle consumer has no age", func() bool { return a.client.Consumers()[0].OldestAge == 0 })
}

func TestMessagesFromBeforeADurablesStartHaveNoAge(t *testing.T) {
	s, b := setup(t)
	c := billing(decline)
	c.RetryDelay, c.MaxRetryDelay, c.Config.DeliverPolicy = time.Hour, time.Hour, jetstream.DeliverNewPolicy
	b.publishAged("orders.new")
	a := start(t, s.URL(), consume(c))
	if age := a.client.Consumers()[0].OldestAge; age != 0 {
		t.Errorf("an idle consumer's age is %v", age)
	}
	owed := publication{began: time.Now()}
	must(b.Publish(t.Context(), "orders.new", nil))
	a.awaitLog("will be retried")
	owed.ended = time.Now() // the next replica can date it only by its delivery
	a.stop()

	a = start(t, s.URL(), consume(c))
	was := a.client.Consumers()[0].OldestAge
	testkit.Until(t, "the age grows", func() bool { return a.client.Consumers()[0].OldestAge > was })
	a.awaitAgeOf(owed)
}
