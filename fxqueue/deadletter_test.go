package fxqueue_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func reject(context.Context, *fxqueue.Message) error { return fxqueue.Permanent(errDeclined) }

func TestAFailingMessageBacksOffAndBecomesALetter(t *testing.T) {
	s, b := setup(t)
	must(b.PublishMsg(t.Context(), &nats.Msg{Subject: "orders.new", Data: []byte("pay"), Header: nats.Header{"Trace": {"1", "2"}}},
		jetstream.WithExpectStream("ORDERS")))
	original := must(must(b.Stream(t.Context(), "ORDERS")).GetMsg(t.Context(), 1))
	attempts := make(chan time.Time, 100)
	c := billing(func(_ context.Context, m *fxqueue.Message) error {
		attempts <- time.Now()
		m.Data[0], m.Header["Trace"][0] = '!', "changed"
		return errors.New("declined\r\nInjected: yes")
	})
	c.MaxAttempts, c.RetryDelay = 4, 100*time.Millisecond
	start(t, s.URL(), consume(c))
	last := testkit.Receive(t, attempts)
	for least := 75 * time.Millisecond; least <= 300*time.Millisecond; least *= 2 {
		next := testkit.Receive(t, attempts)
		if next.Sub(last) < least {
			t.Errorf("a retry came after %v, want at least %v", next.Sub(last), least)
		}
		last = next
	}
	b.awaitSettled()

	// Users have stored this format: the test must never change.
	got := must(must(b.Stream(t.Context(), "DEAD_LETTERS")).GetMsg(t.Context(), 1))
	id := fmt.Sprint("ORDERS.billing.1.", original.Time.UnixNano())
	header := nats.Header{
		"Nats-Msg-Id": {id + ".1.1"}, "Fxgrace-Format": {"1"}, "Fxgrace-Letter": {id}, "Fxgrace-Part": {"1"}, "Fxgrace-Parts": {"1"},
		"Fxgrace-Stream": {"ORDERS"}, "Fxgrace-Consumer": {"billing"}, "Fxgrace-Sequence": {"1"}, "Fxgrace-Subject": {"orders.new"},
		"Fxgrace-Attempts": {"4"}, "Fxgrace-Error": {"declined Injected: yes"},
	}
	const body = "NATS/1.0\r\nNats-Expected-Stream: ORDERS\r\nTrace: 1\r\nTrace: 2\r\n\r\npay"
	if got.Subject != "DEAD_LETTERS.ORDERS.billing" || !reflect.DeepEqual(got.Header, header) || string(got.Data) != body || len(attempts) > 0 {
		t.Errorf("after %d further attempts the letter is %s %v %q", len(attempts), got.Subject, got.Header, got.Data)
	}
}

func TestLettersOfAnySizeReplayUnchanged(t *testing.T) {
	s := natstest.Start(t)
	workQueue := orders
	workQueue.Retention = jetstream.WorkQueuePolicy // terminating deletes the original
	b := newBroker(t, s.URL(), workQueue)
	random := func(n int) []byte {
		data := make([]byte, n)
		must(rand.NewChaCha8([32]byte{byte(n)}).Read(data))
		return data
	}
	limit := int(b.Conn().MaxPayload())
	sent := []*nats.Msg{
		{Subject: "orders.empty"},
		{Subject: "orders.limit", Data: random(limit)},
		{Subject: "orders.half", Data: random(limit/2 - len("NATS/1.0\r\n\r\n"))},
		{Subject: "orders.header", Data: random(limit - 1<<16), Header: nats.Header{"Big": {strings.Repeat("x", 65_500)}}},
		{Subject: "orders.\xff", Data: []byte("\r\n\r\n"), Header: nats.Header{"Status": {"404"}, "Fxgrace-Part": {"9"}, "a": {"", "\xfe"}}},
	}
	for _, m := range sent {
		must(b.PublishMsg(t.Context(), m))
	}
	a := start(t, s.URL(), options(patient), consume(billing(func(context.Context, *fxqueue.Message) error {
		return fxqueue.Permanent(errors.New(strings.Repeat("long ", 14_000)))
	})))
	b.awaitSettled()

	g := newGate(t)
	g.open()
	a.wantReplayed(len(sent), g.then(succeed))
	for i, m := range sent {
		got := testkit.Receive(t, g.entered)
		if got.Subject != m.Subject || !bytes.Equal(got.Data, m.Data) || fmt.Sprint(got.Header) != fmt.Sprint(m.Header) || got.Sequence != uint64(i+1) || got.Attempt != 2 {
			t.Errorf("%q came back as %q with %d bytes, attempt %d", m.Subject, got.Subject, len(got.Data), got.Attempt)
		}
	}
	if n := b.stream("DEAD_LETTERS").State.Msgs; n != 0 {
		t.Errorf("%d parts are left", n)
	}
}

func TestReplayKeepsWhatFailsAndLeavesOtherConsumersAlone(t *testing.T) {
	s, b := setup(t)
	b.send(3)
	shipping := billing(reject)
	shipping.Name = "shipping"
	a := start(t, s.URL(), consume(billing(reject)), consume(shipping))
	testkit.Until(t, "there are six letters", func() bool { return b.stream("DEAD_LETTERS").State.Msgs == 6 })
	must(b.PublishMsg(t.Context(), &nats.Msg{Subject: "DEAD_LETTERS.ORDERS.billing", Header: nats.Header{"Fxgrace-Format": {"2"}}}))

	var l ledger
	first, err := a.replayWith(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence == 2 {
			panic("still broken")
		}
		return l.handle(ctx, m)
	})
	wantError(t, err, "2 of the letters failed", "still broken")
	again, err := a.replayWith(l.handle)
	wantError(t, err, "1 of the letters failed", `format "2"`)
	if got := fmt.Sprint(first.Replayed, again.Replayed, l.order, b.stream("DEAD_LETTERS").State.Msgs, b.stream("ORDERS").State.Msgs); got != "2 1 [0 2 1] 4 3" {
		t.Errorf("replayed, replayed again, order, letters left, orders: %s", got)
	}
}

func TestAMessageWaitsForAnUnavailableDeadLetterStream(t *testing.T) {
	s, b := setup(t)
	// It has room for the first of the letter's three parts.
	full := jetstream.StreamConfig{Name: "DEAD_LETTERS", Subjects: []string{"DEAD_LETTERS.>"}, MaxMsgs: 1, Discard: jetstream.DiscardNew, MaxMsgSize: 2000}
	must(b.CreateStream(t.Context(), full))
	data := strings.Repeat("0123456789", 250)
	must(b.Publish(t.Context(), "orders.new", []byte(data)))
	var attempts atomic.Int64
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		attempts.Add(1)
		return reject(ctx, m)
	})
	c.RetryDelay, c.MaxRetryDelay = 200*time.Millisecond, 200*time.Millisecond
	began := time.Now()
	a := start(t, s.URL(), consume(c))
	testkit.Until(t, "the third attempt", func() bool { return attempts.Load() >= 3 })
	if n, took := attempts.Load(), time.Since(began); took < time.Duration(n-1)*150*time.Millisecond {
		t.Errorf("%d attempts in %v", n, took)
	}
	a.awaitLog("could not store a dead letter")
	var l ledger
	if result := must(a.replayWith(l.handle)); result != (fxqueue.ReplayResult{Incomplete: 1}) {
		t.Errorf("a replay of the first part gave %+v", result)
	}
	wantError(t, a.client.DeadLetters().Replay(t.Context(), a.letters("")[0].ID), "lacks some of its parts")

	full.MaxMsgs = -1
	must(b.UpdateStream(t.Context(), full))
	b.awaitSettled()
	if a.wantReplayed(1, l.handle); l.times[data] != 1 {
		t.Errorf("the large message was handled %d times", l.times[data])
	}
}

func TestADeletedDeadLetterStreamIsMadeAgain(t *testing.T) {
	s, b := setup(t)
	a := start(t, s.URL(), consume(billing(reject)))
	ok(b.DeleteStream(t.Context(), "DEAD_LETTERS"))
	b.send(1)
	a.awaitLog("is now a dead letter")
	if a.stop(); b.stream("DEAD_LETTERS").State.Msgs != 1 {
		t.Errorf("%d letters", b.stream("DEAD_LETTERS").State.Msgs)
	}
}

// Users have stored letters like this one: the test must never change.
func TestAStoredVersion1LetterReplays(t *testing.T) {
	s, b := setup(t)
	must(b.CreateStream(t.Context(), jetstream.StreamConfig{Name: "DEAD_LETTERS", Subjects: []string{"DEAD_LETTERS.>"}}))
	for i, body := range []string{"NATS/1.0\r\nNats-Msg-Id: order-1\r\nTrace: 1\r\nTra", "ce: 2\r\n\r\n{\"id\":\"order-1\"}"} {
		must(b.PublishMsg(t.Context(), &nats.Msg{Subject: "DEAD_LETTERS.ORDERS.billing", Data: []byte(body), Header: nats.Header{
			"Fxgrace-Format": {"1"}, "Fxgrace-Letter": {"ORDERS.billing.7.1700000000000000000"}, "Fxgrace-Part": {fmt.Sprint(i + 1)}, "Fxgrace-Parts": {"2"},
			"Fxgrace-Stream": {"ORDERS"}, "Fxgrace-Consumer": {"billing"}, "Fxgrace-Sequence": {"7"}, "Fxgrace-Subject": {"orders.new"},
			"Fxgrace-Attempts": {"10"}, "Fxgrace-Error": {"declined"}, "Unknown": {"ignored"},
		}}))
	}
	g := newGate(t)
	g.open()
	start(t, s.URL()).wantReplayed(1, g.then(succeed))
	want := &fxqueue.Message{
		Subject: "orders.new", Data: []byte(`{"id":"order-1"}`), Attempt: 11, Deliveries: 11, Sequence: 7,
		Header: nats.Header{"Nats-Msg-Id": {"order-1"}, "Trace": {"1", "2"}},
	}
	if got := testkit.Receive(t, g.entered); !reflect.DeepEqual(got, want) {
		t.Errorf("the handler got %+v", got)
	}
}

// The stream remembers the ID of a part that it no longer has.
func TestPurgingAFullDeadLetterStreamLosesNoWaitingMessage(t *testing.T) {
	s, b := setup(t)
	// It has room for the first of the letter's three parts.
	full := jetstream.StreamConfig{Name: "DEAD_LETTERS", Subjects: []string{"DEAD_LETTERS.>"}, MaxMsgs: 1, Discard: jetstream.DiscardNew, MaxMsgSize: 2000}
	letters := must(b.CreateStream(t.Context(), full))
	data := strings.Repeat("0123456789", 250)
	must(b.Publish(t.Context(), "orders.new", []byte(data)))
	g := newGate(t)
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Attempt == 1 {
			return reject(ctx, m)
		}
		return g.then(reject)(ctx, m)
	})
	c.RetryDelay = time.Millisecond
	a := start(t, s.URL(), consume(c))
	testkit.Receive(t, g.entered)

	ok(letters.Purge(t.Context()))
	full.MaxMsgs = -1
	must(b.UpdateStream(t.Context(), full))
	g.open()
	b.awaitSettled()
	var l ledger
	if a.wantReplayed(1, l.handle); l.times[data] != 1 {
		t.Errorf("the large message was handled %d times", l.times[data])
	}
}

// Failures are logged by tasks, where no handler's guard catches a panic.
func TestALoggerThatPanicsCostsNoMessage(t *testing.T) {
	s, b := setup(t)
	b.send(2)
	var runs, panics atomic.Int64
	broken := fx.Decorate(func(log *zap.Logger) *zap.Logger {
		return log.WithOptions(zap.Hooks(func(e zapcore.Entry) error {
			if strings.HasPrefix(e.Message, "a message failed") {
				panics.Add(1)
				panic("the sink is broken")
			}
			return nil
		}))
	})
	a := start(t, s.URL(), consume(failing(&runs)), broken)
	b.awaitSettled()
	a.stop()
	if got := fmt.Sprint(runs.Load(), panics.Load(), b.stream("DEAD_LETTERS").State.Msgs, b.stream(historyStream).State.Msgs); got != "6 6 2 0" {
		t.Errorf("runs, panics, letters, records left: %s", got)
	}
}

func TestAKeyInAURLReachesNeitherTheLogNorTheLetter(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	closed := natstest.NewProxy(t, "").Addr()
	a := start(t, s.URL(), consume(billing(func(ctx context.Context, _ *fxqueue.Message) error {
		response, err := http.DefaultClient.Do(must(http.NewRequestWithContext(ctx, http.MethodGet, "http://"+closed+"/charge?api_key="+secret, nil)))
		if err == nil {
			err = response.Body.Close()
		}
		return fxqueue.Permanent(err)
	})))
	a.wantLogged("is now a dead letter", "error", "/charge?api_key=***")
	stored := errors.New(a.letters("")[0].Error)
	wantError(t, stored, "/charge?api_key=***")
	for _, entry := range a.logs.All() {
		if shown := fmt.Sprint(entry.ContextMap(), stored); strings.Contains(shown, secret) {
			t.Errorf("the key shows in %s", shown)
		}
	}
}
