package fxqueue_test

import (
	"context"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// documentedRights is the server configuration in docs/brokers.md, and a user with every right.
func documentedRights() string {
	block := regexp.MustCompile("(?s)```text\n(authorization.*?)```").FindStringSubmatch(string(must(os.ReadFile("../docs/brokers.md"))))[1]
	return withAdmin(block)
}

func withAdmin(config string) string {
	return strings.Replace(config, "users: [", "users: [{user: admin, password: admin}, ", 1)
}

func TestTheDocumentedRightsAreEnoughAndAllUsed(t *testing.T) {
	t.Parallel()
	config := documentedRights()
	s := natstest.StartConfig(t, config)
	url, admin := "nats://billing:change-me@"+s.Addr(), natstest.Connect(t, "nats://admin:admin@"+s.Addr(), nats.NoEcho()).Conn()
	canPin := !strings.HasPrefix(admin.ConnectedServerVersion(), "2.10.")

	// A listener counts as a responder, so the subjects of streams are left to their effects.
	used := map[string]*atomic.Bool{}
	for _, match := range regexp.MustCompile(`"(\$JS\.\S+)"`).FindAllStringSubmatch(config, -1) {
		if right := match[1]; canPin || !strings.Contains(right, "UNPIN") && !strings.Contains(right, "PAUSE") {
			seen := new(atomic.Bool)
			used[right] = seen
			must(admin.Subscribe(right, func(*nats.Msg) { seen.Store(true) }))
		}
	}
	ok(admin.Flush())

	var v violations
	c := billing(func(ctx context.Context, _ *fxqueue.Message) error {
		if fxqueue.OriginOf(ctx).Replay {
			return nil
		}
		return errDeclined
	})
	c.MaxAttempts, c.RetryDelay, c.Config.FilterSubject = 2, time.Millisecond, "orders.new"
	if canPin {
		c.Config.PriorityGroups, c.Config.PriorityPolicy = []string{"one"}, jetstream.PriorityPolicyPinned
	}
	stream := fxqueue.Stream{Config: jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.new"}}, Update: true}

	// One replica sees the first failure, so that the next has to read the history.
	g, once := newGate(t), c
	once.Handle = g.then(c.Handle)
	first := start(t, url, options(v.count), timers(awaitAnswers), declare(stream), consume(once))
	must(first.client.Publish(t.Context(), order))
	testkit.Receive(t, g.entered)
	ok(first.client.Pause("ORDERS", "billing"))
	g.open()
	first.awaitLog("will be retried")
	first.stop()

	a := start(t, url, options(v.count), timers(awaitAnswers), declare(stream), consume(c), subscribe(quotes(succeed)), paused("ORDERS", "billing"))
	testkit.Until(t, "the backlog is dated", used["$JS.API.STREAM.MSG.GET.ORDERS"].Load)
	ok(a.client.Resume("ORDERS", "billing"))
	_, err := a.client.Publish(t.Context(), fxqueue.Outgoing{Subject: "orders.other"})
	wantError(t, err, "no stream takes this subject")
	must(admin.Request("quotes.tea", nil, testkit.Patience))
	a.awaitLog("is now a dead letter")
	ok(a.client.DeadLetters().Replay(t.Context(), a.letters("")[0].ID))
	a.console().call("POST /consumers/ORDERS/billing/pause", 200)
	a.stop()

	for right, seen := range used {
		testkit.Until(t, right+" is used", seen.Load)
	}
	v.want(t, 0)
	ours := a.logs.Filter(func(e observer.LoggedEntry) bool { return e.LoggerName == "fxqueue" })
	if warnings := ours.FilterLevelExact(zap.WarnLevel).All(); len(warnings) > 0 {
		t.Errorf("the warnings are %v", warnings)
	}
}

func TestTheFirstGroupOfDocumentedRightsIsEnoughToConsume(t *testing.T) {
	t.Parallel()
	s := natstest.StartConfig(t, regexp.MustCompile(`(?s)\n\n.*\n      \]`).ReplaceAllString(documentedRights(), "\n]"))
	b := newBroker(t, "nats://admin:admin@"+s.Addr(), orders)
	must(b.CreateStream(t.Context(), deadLetters))
	must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing"}))
	b.send(2)
	c := billing(func(context.Context, *fxqueue.Message) error { return errDeclined })
	c.MaxAttempts, c.RetryDelay = 2, time.Millisecond
	a := start(t, "nats://billing:change-me@"+s.Addr(), consume(c))
	b.awaitSettled()
	a.awaitReady(true)
	_, err := a.client.Publish(t.Context(), order)
	wantError(t, err, "lacks the right")
	if a.stop(); b.stream("DEAD_LETTERS").State.Msgs != 2 {
		t.Errorf("%d letters", b.stream("DEAD_LETTERS").State.Msgs)
	}
}

// Operators copied that release's list, and an upgrade does not change their servers.
func TestTheRightsThatAnEarlierReleaseListedAreStillEnough(t *testing.T) {
	t.Parallel()
	s := natstest.StartConfig(t, withAdmin(string(must(os.ReadFile("testdata/rights-ca3a683.conf")))))
	limited := orders
	limited.MaxAge = time.Hour
	b := newBroker(t, "nats://admin:admin@"+s.Addr(), limited)
	var v violations
	c := billing(func(ctx context.Context, _ *fxqueue.Message) error {
		if fxqueue.OriginOf(ctx).Replay {
			return nil
		}
		return errDeclined
	})
	c.MaxAttempts, c.RetryDelay, c.Config.FilterSubject = 2, time.Millisecond, "orders.new"
	a := start(t, "nats://billing:change-me@"+s.Addr(), options(v.count), timers(awaitAnswers), consume(c), subscribe(quotes(succeed)))
	must(a.client.Publish(t.Context(), order))
	must(b.Conn().RequestMsg(&nats.Msg{Subject: "quotes.tea", Header: nats.Header{"Nats-Msg-Id": {"1"}}}, testkit.Patience))
	a.awaitLog("is now a dead letter")
	if result := must(a.client.DeadLetters().ReplayAll(t.Context(), "ORDERS", "billing")); result.Replayed != 1 {
		t.Errorf("the replay gave %+v", result)
	}
	a.awaitReady(true)
	if state := a.client.Consumers()[0].State; state != fxqueue.StateConsuming {
		t.Errorf("the consumer is %s", state)
	}
	a.stop()

	// The one new right, which the changelog names.
	a.wantLogged("will not be counted", "error", "MSG_TERMINATED")
	v.want(t, 1)
}

func TestASubscriptionThatMayNotLookForStreamsSaysWhyItLeavesARequestUnanswered(t *testing.T) {
	t.Parallel()
	s := natstest.StartConfig(t, withAdmin(`authorization { users: [
		{user: quoter, password: quoter, permissions: {subscribe: ["_INBOX.>", "quotes.*"], allow_responses: true}}
	] }`))
	admin := natstest.Connect(t, "nats://admin:admin@"+s.Addr()).Conn()
	a := start(t, "nats://quoter:quoter@"+s.Addr(), timers(awaitAnswers), subscribe(quotes(succeed)))
	answers, withID := must(admin.SubscribeSync(admin.NewInbox())), nats.Header{"Nats-Msg-Id": {"1"}}
	for _, m := range []*nats.Msg{{Header: withID}, {Header: withID}, {Data: []byte("plain")}} {
		m.Subject, m.Reply = "quotes.tea", answers.Subject
		ok(admin.PublishMsg(m))
	}
	if first := string(must(answers.NextMsg(testkit.Patience)).Data); first != "PLAIN" {
		t.Errorf("the first answer is %q", first)
	}
	if warnings := a.logs.FilterMessageSnippet("get no reply").Len(); warnings != 1 {
		t.Fatalf("%d warnings", warnings)
	}
	a.wantLogged("get no reply", "error", "STREAM.NAMES")
	a.awaitReady(true)
	a.stop()
}
