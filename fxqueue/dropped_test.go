package fxqueue_test

import (
	"fmt"
	"reflect"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

const gaveUp = "the server gave up on a message at MaxDeliver"

// dropBeside starts a replica, and has another die with each delivery of the first message.
func (b *broker) dropBeside(url string, maxDeliver int) *app {
	config := jetstream.ConsumerConfig{Durable: "billing", MaxDeliver: maxDeliver, AckWait: 100 * time.Millisecond}
	other := must(b.CreateConsumer(b.t.Context(), "ORDERS", config))
	a := start(b.t, url, consume(billing(succeed)), paused("ORDERS", "billing"))
	ok(a.client.Conn().FlushTimeout(testkit.Patience))
	for range maxDeliver {
		must(other.Next(jetstream.FetchMaxWait(testkit.Patience)))
	}
	ok(a.client.Resume("ORDERS", "billing"))
	return a
}

func TestAMessageThatTheServerGivesUpOnBecomesADeadLetter(t *testing.T) {
	t.Parallel()
	for maxDeliver, direct := range map[int]bool{1: false, 2: true} {
		t.Run(fmt.Sprint("MaxDeliver ", maxDeliver), func(t *testing.T) {
			t.Parallel()
			s, stream := natstest.Start(t), orders
			stream.AllowDirect = direct
			b := newBroker(t, s.URL(), stream)
			sent := &nats.Msg{Subject: "orders.new", Data: []byte("poison"), Header: nats.Header{"Trace": {"1", "2"}}}
			must(b.PublishMsg(t.Context(), sent))
			a := b.dropBeside(s.URL(), maxDeliver)
			if got := a.awaitLog(gaveUp)["sequence"]; got != uint64(1) {
				t.Errorf("the log names message %v", got)
			}
			testkit.Until(t, "it has a letter", func() bool { return b.stream("DEAD_LETTERS").State.Msgs > 0 })
			letters := a.client.DeadLetters()
			got := must(letters.Get(t.Context(), must(letters.List(t.Context(), fxqueue.LetterFilter{}, "", 1)).Letters[0].ID))
			if got.Subject != sent.Subject || string(got.Data) != "poison" || !reflect.DeepEqual(got.Header, sent.Header) || got.Attempts != maxDeliver {
				t.Errorf("the letter is %+v", got)
			}
			a.stop()
		})
	}
}

func TestAMessageThatTheServerGivesUpOnIsNamedIfItCannotBeRead(t *testing.T) {
	const right = "$JS.API.STREAM.MSG.GET.ORDERS"
	url, b := restrictedServer(t, &server.Permissions{Publish: &server.SubjectPermission{Deny: []string{right}}})
	b.send(1)
	a := b.dropBeside(url, 1)
	fields := a.awaitLog("could not make a dead letter")
	wantError(t, fmt.Errorf("%v of %v", fields["error"], fields["sequence"]), right, " of 1")
	a.awaitReady(true)
	a.stop() // it failed before the stop
}

// dropDuringStop starts a replica whose stop, once its consumer has drained, sees the server give up on n messages.
func (b *broker) dropDuringStop(url string, n int) (a *app) {
	b.send(n)
	other := must(b.CreateConsumer(b.t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing", MaxDeliver: 1, AckWait: 100 * time.Millisecond}))
	drop := func() {
		testkit.Until(b.t, "the server gives up", func() bool {
			for range must(other.FetchNoWait(n)).Messages() {
			}
			return a.logs.FilterMessageSnippet(gaveUp).Len() >= n
		})
	}
	a = start(b.t, url, consume(billing(succeed)), paused("ORDERS", "billing"),
		fx.Invoke(func(lc fx.Lifecycle, _ *fxqueue.Client) { lc.Append(fx.StopHook(drop)) }))
	ok(a.client.Conn().FlushTimeout(testkit.Patience))
	return a
}

func TestAStopWaitsForTheLettersOfMessagesThatTheServerGivesUpOn(t *testing.T) {
	s, b := setup(t)
	b.dropDuringStop(s.URL(), 30).stop()
	if letters := b.deadLetterErrors(); len(letters) != 30 {
		t.Errorf("%d of 30 messages have a letter", len(letters))
	}
}

func TestAStopFailsIfAMessageThatTheServerGivesUpOnGetsNoLetter(t *testing.T) {
	url, b := restrictedServer(t, &server.Permissions{Publish: &server.SubjectPermission{Deny: []string{"$JS.API.STREAM.MSG.GET.ORDERS"}}})
	wantError(t, b.dropDuringStop(url, 1).Stop(t.Context()), `consumer "billing"`, "1 messages", "no dead letter")
}
