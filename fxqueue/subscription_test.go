package fxqueue_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

func quotes(handle handler) fxqueue.Subscription {
	return fxqueue.Subscription{Subject: "quotes.*", Queue: "quoters", Handle: func(ctx context.Context, m *fxqueue.Message) ([]byte, error) {
		return bytes.ToUpper(m.Data), handle(ctx, m)
	}}
}

// shout returns once the app's subscriptions have queued or dropped all n messages.
func (b *broker) shout(a *app, n int) {
	for i := range n {
		if err := b.Conn().Publish("quotes.new", []byte(strconv.Itoa(i))); err != nil {
			b.t.Fatal(err)
		}
	}
	conn, received := a.client.Conn(), make(chan struct{})
	if err := errors.Join(b.Conn().FlushTimeout(testkit.Patience), conn.FlushTimeout(testkit.Patience), conn.Barrier(func() { close(received) })); err != nil {
		b.t.Fatal(err)
	}
	testkit.Receive(b.t, received)
}

func TestRequestsGetRepliesAndErrorsStayInTheLog(t *testing.T) {
	s, b := setup(t)
	a := start(t, s.URL(), subscribe(quotes(func(_ context.Context, m *fxqueue.Message) error {
		switch string(m.Data) {
		case "fail":
			return errDeclined
		case "panic":
			panic("boom")
		}
		return nil
	})))
	for _, test := range [][2]string{{"fail", "500"}, {"panic", "500"}, {"fine", "FINE"}} {
		reply := must(b.Conn().Request("quotes.new", []byte(test[0]), testkit.Patience))
		if got := reply.Header.Get("Nats-Service-Error-Code") + string(reply.Data); got != test[1] {
			t.Errorf("%s: got %q, want %q", test[0], got, test[1])
		}
	}
	if got := a.awaitLog("will not be retried")["error"]; got != errDeclined.Error() {
		t.Errorf("logged %v", got)
	}
}

func TestAQueueSharesMessages(t *testing.T) {
	s, b := setup(t)
	var l ledger
	first, second := start(t, s.URL(), subscribe(quotes(l.handle))), start(t, s.URL(), subscribe(quotes(l.handle)))
	b.shout(first, 100)
	first.stop()
	second.stop()
	if distinct, repeats := l.count(); distinct != 100 || repeats != 0 {
		t.Errorf("handled %d of 100, repeated %d", distinct, repeats)
	}
}

func TestAStopAnswersTheRequestsInHand(t *testing.T) {
	s, b := setup(t)
	g := newGate(t)
	a := start(t, s.URL(), subscribe(quotes(g.then(func(ctx context.Context, _ *fxqueue.Message) error { return ctx.Err() }))))
	answered := usercode.Go(func() error {
		reply, err := b.Conn().Request("quotes.new", []byte("a"), testkit.Patience)
		if err == nil && string(reply.Data) != "A" {
			return errors.New("the reply is " + string(reply.Data))
		}
		return err
	})
	testkit.Receive(t, g.entered)
	b.shout(a, 20)
	stopped := a.stopping()
	g.open()
	if err := errors.Join(testkit.Receive(t, stopped), testkit.Receive(t, answered)); err != nil || a.report().Tallies["messages"] != (fxdrain.Tally{Finished: 21}) {
		t.Errorf("report %+v: %v", a.report().Tallies["messages"], err)
	}
}

func TestDroppedMessagesAreCountedAndLogged(t *testing.T) {
	s, b := setup(t)
	g := newGate(t)
	g.open()
	sub := quotes(g.then(func(ctx context.Context, _ *fxqueue.Message) error { <-ctx.Done(); return ctx.Err() }))
	sub.MaxPending, sub.Timeout = 5, -1
	a := start(t, s.URL(), subscribe(sub), deadline(500*time.Millisecond))
	b.shout(a, 1)
	testkit.Receive(t, g.entered)
	b.shout(a, 100)
	wantError(t, a.Stop(context.Background()), `"quotes.*"`, "6 messages were dropped")

	var logged int64
	testkit.Until(t, "95 drops are logged", func() bool {
		for _, entry := range a.logs.TakeAll() {
			dropped, _ := entry.ContextMap()["dropped"].(int64)
			logged += dropped
		}
		return logged == 95
	})
	if a.report().Tallies["messages"].Abandoned != 6 {
		t.Errorf("the report has %+v", a.report().Tallies["messages"])
	}
}

func TestTwoSubscriptionsToOneSubjectBothGetEveryMessage(t *testing.T) {
	s, b := setup(t)
	var first, second ledger
	audit, cache := quotes(first.handle), quotes(second.handle)
	wantError(t, newApp(t, s.URL(), subscribe(audit), subscribe(cache)).Err(), "provided twice")

	audit.Queue, cache.Queue = "", ""
	b.shout(start(t, s.URL(), subscribe(audit), subscribe(cache)), 20)
	first.await(t, 20)
	second.await(t, 20)
}

func TestASubscriptionLeavesBeforeReadinessHooksAreDone(t *testing.T) {
	s, b := setup(t)
	readiness := newGate(t)
	a := start(t, s.URL(), subscribe(quotes(succeed)), deadline(2*testkit.Patience),
		fx.Module("slow", fxdrain.In(fxdrain.Readiness), fx.Invoke(func(lc fx.Lifecycle) {
			lc.Append(fx.StopHook(func() { <-readiness.opened }))
		})))
	stopped := a.stopping()
	testkit.Until(t, "the replica gets no more requests", func() bool {
		_, err := b.Conn().Request("quotes.tea", nil, testkit.Patience)
		return errors.Is(err, nats.ErrNoResponders)
	})
	readiness.open()
	ok(testkit.Receive(t, stopped))
}

func TestASubscriptionPastTheServersLimitFailsTheStart(t *testing.T) {
	t.Parallel()
	s := natstest.StartConfig(t, `accounts { APP { limits { max_subscriptions: 2 }, users: [{user: app, password: app}] } }
no_auth_user: app`)
	first, second := quotes(succeed), quotes(succeed) // and the inbox for the server's answers
	second.Subject = "prices.*"
	start(t, s.URL(), subscribe(first)).stop()
	wantError(t, newApp(t, s.URL(), subscribe(first), subscribe(second)).Start(t.Context()), "subscription to", "max_subscriptions")
}

func TestARefusalOfAnEarlierSubscriptionIsNotTakenForOurs(t *testing.T) {
	t.Parallel()
	for name, permissions := range map[string]string{"every right": "", "no publish to the inbox": `, permissions: {publish: "$JS.>"}`} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := natstest.StartConfig(t, `accounts { APP { limits { max_subscriptions: 2 }, users: [{user: app, password: app`+permissions+`}] } }
no_auth_user: app`)
			overshoot := func(keep int) fx.Option {
				return fx.Invoke(func(lc fx.Lifecycle, c *fxqueue.Client) {
					lc.Append(fx.StartHook(func() {
						_, _ = c.JetStream().AccountInfo(t.Context()) // which opens the inbox
						subs := []*nats.Subscription{must(c.Conn().SubscribeSync("a")), must(c.Conn().SubscribeSync("b"))}
						for _, sub := range subs[keep:] {
							ok(sub.Unsubscribe())
						}
						ok(c.Conn().FlushTimeout(testkit.Patience))
					}))
				})
			}
			start(t, s.URL(), overshoot(0), subscribe(quotes(succeed))).stop()
			wantError(t, newApp(t, s.URL(), overshoot(1), subscribe(quotes(succeed))).Start(t.Context()), "subscription to", "max_subscriptions")
		})
	}
}

func TestASubscriptionLeavesTheAnswerToAStreamThatStoresItsSubject(t *testing.T) {
	s, b := setup(t)
	must(b.CreateStream(t.Context(), jetstream.StreamConfig{Name: "AUDIT", Subjects: []string{"audited.*"}, NoAck: true}))
	var l ledger
	all := quotes(func(ctx context.Context, m *fxqueue.Message) error {
		return errors.Join(l.handle(ctx, m), map[string]error{"fail": errDeclined}[string(m.Data)])
	})
	all.Subject = "*.tea"
	a := start(t, s.URL(), subscribe(all), timers(func(t *fxqueue.Timers) { awaitAnswers(t); t.Broker.WatchStreams = time.Hour }))
	must(b.CreateStream(t.Context(), jetstream.StreamConfig{Name: "LATER", Subjects: []string{"later.*"}}))

	// One worker answers in order, so the last request's answer comes after any other.
	answers := must(b.Conn().SubscribeSync(b.Conn().NewInbox()))
	forwarded := nats.Header{"Nats-Msg-Id": {"1"}}
	for _, m := range []*nats.Msg{
		{Subject: "orders.tea", Data: []byte("plain")}, {Subject: "orders.tea", Data: []byte("fail")}, {Subject: "later.tea", Data: []byte("new"), Header: forwarded},
		{Subject: "audited.tea", Data: []byte("audited"), Header: forwarded}, {Subject: "quotes.tea", Data: []byte("last"), Header: forwarded},
	} {
		m.Reply = answers.Subject
		ok(b.Conn().PublishMsg(m))
	}
	var ours []string
	for !slices.Contains(ours, "LAST") {
		if answer := string(must(answers.NextMsg(testkit.Patience)).Data); !strings.Contains(answer, `"stream"`) {
			ours = append(ours, answer)
		}
	}
	if handled, _ := l.count(); handled != 5 || !slices.Equal(ours, []string{"AUDITED", "LAST"}) {
		t.Errorf("it handled %d of 5, and answered %q", handled, ours)
	}
	for range 50 {
		must(a.client.Publish(t.Context(), fxqueue.Outgoing{Subject: "orders.tea"}))
		must(b.Publish(t.Context(), "orders.tea", nil))
	}
}

func TestASubscriptionLearnsOfAStreamThatIsMadeOrDeletedLater(t *testing.T) {
	s, b := setup(t)
	a := start(t, s.URL(), subscribe(quotes(succeed)))
	answers := func() bool {
		inbox := must(b.Conn().SubscribeSync(b.Conn().NewInbox()))
		for _, request := range []string{"quotes.tea", "quotes.last"} {
			ok(b.Conn().PublishRequest(request, inbox.Subject, []byte(request)))
		}
		for answered := false; ; {
			switch string(must(inbox.NextMsg(testkit.Patience)).Data) {
			case "QUOTES.TEA":
				answered = true
			case "QUOTES.LAST":
				return answered
			}
		}
	}
	must(b.CreateStream(t.Context(), jetstream.StreamConfig{Name: "TEA", Subjects: []string{"quotes.tea"}}))
	testkit.Until(t, "it leaves the answer to the stream", func() bool { return !answers() })
	ok(b.DeleteStream(t.Context(), "TEA"))
	testkit.Until(t, "it answers again", answers)
	a.stop()
}
