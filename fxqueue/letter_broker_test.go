package fxqueue_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

var deadLetters = jetstream.StreamConfig{Name: "DEAD_LETTERS", Subjects: []string{"DEAD_LETTERS.>"}}

// limitedAccount starts a parallel test in an account with the given JetStream limits.
func limitedAccount(t *testing.T, limits string) (url string) {
	t.Parallel()
	return natstest.StartConfig(t, `accounts { APP { jetstream { `+limits+` }, users: [{user: app, password: app}] } }
no_auth_user: app`).URL()
}

func (a *app) wantLogged(message, field string, parts ...string) {
	a.t.Helper()
	wantError(a.t, fmt.Errorf("%v", a.awaitLog(message)[field]), parts...)
}

func TestLettersThatFillTheAccountAreWarnedOfFirst(t *testing.T) {
	url := limitedAccount(t, "max_file: 1MB")
	workQueue := orders
	workQueue.Retention = jetstream.WorkQueuePolicy // so that only letters stay
	b := newBroker(t, url, workQueue)
	a := start(t, url, consume(billing(reject)), timers(awaitAnswers))
	a.awaitLog("give the stream MaxBytes")
	big := fxqueue.Outgoing{Subject: "orders.new", Data: make([]byte, 50_000)}
	for a.logs.FilterMessageSnippet("could not store a dead letter").Len() == 0 {
		must(a.client.Publish(t.Context(), big))
		testkit.Until(t, "the letter is stored or refused", func() bool {
			return a.logs.FilterMessageSnippet("could not store").Len() > 0 || b.stream("ORDERS").State.Msgs == 0
		})
	}
	a.wantLogged("could not store a dead letter", "copyError", "discard dead letters", "storage limit")
	_, err := a.client.Publish(t.Context(), big)
	wantError(t, err, "discard dead letters", "storage limit")
}

// hubAndLeaf starts a parallel test with two linked domains, each with a dead-letter stream.
func hubAndLeaf(t *testing.T) (hub, leaf *natstest.Server, atHub, atLeaf *broker) {
	t.Parallel()
	addr := testkit.FreeAddr(t)
	hub = natstest.StartConfig(t, fmt.Sprintf("jetstream { domain: hub }\nleafnodes { listen: %q }", addr))
	leaf = natstest.StartConfig(t, fmt.Sprintf("jetstream { domain: leaf }\nleafnodes { remotes: [{url: \"nats://%s\"}] }", addr))
	atHub, atLeaf = newBroker(t, hub.URL(), orders), newBroker(t, leaf.URL(), deadLetters)
	must(atHub.CreateStream(t.Context(), deadLetters))
	must(atLeaf.CreateStream(t.Context(), jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"local.>"}}))
	// Interest crosses the link in order, so once this does, that of the streams has too.
	for i, pair := range [][2]*broker{{atHub, atLeaf}, {atLeaf, atHub}} {
		subject := fmt.Sprint("linked.", i)
		sub := must(pair[0].Conn().SubscribeSync(subject))
		testkit.Until(t, "the domains are linked", func() bool {
			ok(pair[1].Conn().Publish(subject, nil))
			n, _, _ := sub.Pending()
			return n > 0
		})
	}
	return hub, leaf, atHub, atLeaf
}

func TestALetterIsReplayedOnlyInTheDomainWhereItFailed(t *testing.T) {
	hub, leaf, atHub, atLeaf := hubAndLeaf(t)
	onHub, onLeaf := start(t, hub.URL(), consume(billing(reject))), start(t, leaf.URL(), consume(billing(reject)))
	atHub.send(1)
	onHub.awaitLog("is now a dead letter")
	testkit.Until(t, "the leaf has a copy", func() bool { return atLeaf.stream("DEAD_LETTERS").State.Msgs == 1 })

	onLeaf.wantReplayed(0, succeed)
	onHub.wantReplayed(1, succeed)
}

// The leaf's history hears the hub's claims too, and answers them.
func TestAClaimHoldsInItsOwnDomain(t *testing.T) {
	hub, leaf, atHub, atLeaf := hubAndLeaf(t)
	start(t, leaf.URL(), consume(billing(succeed)))
	atLeaf.stream(historyStream)
	onHub := start(t, hub.URL(), options(patient), consume(billing(reject)))
	atHub.send(1)
	onHub.awaitLog("is now a dead letter")
	id, g := onHub.letters("")[0].ID, newGate(t)
	throughLeaf := start(t, leaf.URL(), consume(billing(g.then(succeed))), options(func(o *fxqueue.Options) { command(o); o.Domain = "hub" }))
	replay := throughLeaf.replaying(id)
	testkit.Receive(t, g.entered)
	onHub.console().call("POST /dead-letters/"+id+"/replay", 409)
	g.open()
	ok(testkit.Receive(t, replay))
}

func TestAnotherDomainsConfirmationDoesNotEndAMessage(t *testing.T) {
	_, leaf, atHub, _ := hubAndLeaf(t)
	tiny := deadLetters
	tiny.MaxBytes, tiny.Discard = 1, jetstream.DiscardNew
	must(atHub.UpdateStream(t.Context(), tiny))
	// The app works on the hub through the leaf, whose stream answers first.
	c := billing(reject)
	c.RetryDelay = 10 * time.Millisecond
	a := start(t, leaf.URL(), consume(c), options(func(o *fxqueue.Options) { o.Domain = "hub" }))
	atHub.send(1)
	testkit.Until(t, "the letter is stored or refused", func() bool { return a.logs.FilterMessageSnippet(" a dead letter").Len() > 0 })
	if a.logs.FilterMessageSnippet("is now a dead letter").Len() > 0 {
		t.Fatal("the message was given up, and its own domain has no letter")
	}
	must(atHub.UpdateStream(t.Context(), deadLetters))
	a.awaitLog("is now a dead letter")
	a.wantReplayed(1, succeed)
}

func TestLettersAreStoredWhenALeafForwardsTheAccountToTheHub(t *testing.T) {
	t.Parallel()
	addr := testkit.FreeAddr(t)
	hub := natstest.StartConfig(t, fmt.Sprintf("jetstream { domain: hub }\nleafnodes { listen: %q }", addr))
	leaf := natstest.StartConfig(t, fmt.Sprintf(`jetstream { domain: leaf }
accounts { APP { users: [{user: app, password: app}] } }
no_auth_user: app
default_js_domain { APP: hub }
leafnodes { remotes: [{url: "nats://%s", account: APP}] }`, addr))
	b := newBroker(t, leaf.URL(), orders)
	a := start(t, leaf.URL(), consume(billing(reject)))
	b.send(1)
	a.awaitLog("is now a dead letter")
	start(t, hub.URL()).wantReplayed(1, succeed)
}

func TestLettersAreStoredWithOnlyTheRightToPublishThem(t *testing.T) {
	t.Parallel()
	s := natstest.StartConfig(t, `authorization { users: [{user: admin, password: admin}, {user: app, password: app, permissions: {
	publish: ["$JS.API.CONSUMER.INFO.ORDERS.billing", "$JS.API.CONSUMER.MSG.NEXT.ORDERS.billing", "$JS.ACK.>", "DEAD_LETTERS.ORDERS.billing"]}}]}`)
	admin := "nats://admin:admin@" + s.Addr()
	b := newBroker(t, admin, orders)
	small := deadLetters
	small.MaxMsgSize = 2000 // which the app cannot look up
	must(b.CreateStream(t.Context(), small))
	must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing"}))
	data := strings.Repeat("0123456789", 500)
	must(b.Publish(t.Context(), "orders.new", []byte(data)))
	b.send(20)

	var v violations
	a := start(t, "nats://app:app@"+s.Addr(), consume(billing(reject)), options(v.count))
	b.awaitSettled()
	a.stop()
	if n := v.Load(); n > 5 {
		t.Errorf("the server refused %d operations for 21 letters", n)
	}
	var l ledger
	if start(t, admin).wantReplayed(21, l.handle); l.times[data] != 1 {
		t.Errorf("the large message was handled %d times", l.times[data])
	}
}

func TestAMessageOutlivesALetterThatPushesOutItsOwnFirstPart(t *testing.T) {
	s, b := setup(t)
	evicting := deadLetters
	evicting.MaxMsgs, evicting.MaxMsgSize = 2, 2000
	must(b.CreateStream(t.Context(), evicting))
	must(b.Publish(t.Context(), "orders.new", make([]byte, 2500))) // three parts
	a := start(t, s.URL(), consume(billing(reject)))
	testkit.Until(t, "the letter is stored or refused", func() bool { return a.logs.FilterMessageSnippet(" a dead letter").Len() > 0 })
	if n := b.info().NumAckPending; n != 1 || a.logs.FilterMessageSnippet("is now a dead letter").Len() > 0 {
		t.Fatalf("%d messages are pending, and there is no whole letter", n)
	}
	a.wantLogged("could not store a dead letter", "copyError", "raise the stream's limits")
}
