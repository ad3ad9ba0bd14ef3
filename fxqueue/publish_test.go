package fxqueue_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

var order = fxqueue.Outgoing{Subject: "orders.new"}

func patient(o *fxqueue.Options) { o.PublishTimeout = testkit.Patience }

func TestAnIDIsStoredOnce(t *testing.T) {
	s, b := setup(t)
	a := start(t, s.URL())
	header := nats.Header{"Trace": {"1"}}
	for i, id := range []string{"", "", "a", "a"} {
		ack := must(a.client.Publish(t.Context(), fxqueue.Outgoing{Subject: "orders.new", Header: header, ID: id}))
		if ack.Duplicate != (i == 3) {
			t.Errorf("publish %d: %+v", i, ack)
		}
	}
	if n := b.stream("ORDERS").State.Msgs; n != 3 || len(header) != 1 {
		t.Errorf("%d stored, and the caller's header is %v", n, header)
	}
}

func TestAPublishWhoseConfirmationIsLostStoresOneCopy(t *testing.T) {
	s, b := setup(t)
	proxy := natstest.NewProxy(t, s.Addr())
	a := start(t, proxy.URL(), options(patient))
	proxy.LoseReplies()
	async := must(a.client.PublishAsync(t.Context(), order))
	sync := usercode.Go(func() error { _, err := a.client.Publish(t.Context(), order); return err })
	testkit.Until(t, "both are stored", func() bool { return b.stream("ORDERS").State.Msgs == 2 })
	proxy.Heal()
	proxy.Cut()
	if err := errors.Join(testkit.Receive(t, async), testkit.Receive(t, sync)); err != nil {
		t.Fatal(err)
	}
	if n := b.stream("ORDERS").State.Msgs; n != 2 {
		t.Errorf("2 publishes stored %d messages", n)
	}
}

func TestAsyncPublishesKeepTheirOrderAndAreAwaited(t *testing.T) {
	s, b := setup(t)
	a := start(t, s.URL(), options(func(o *fxqueue.Options) { patient(o); o.MaxPendingPublishes = 16 }))
	var reused []byte
	for i := range 500 {
		reused = strconv.AppendInt(reused[:0], int64(i), 10)
		must(a.client.PublishAsync(t.Context(), fxqueue.Outgoing{Subject: "orders.new", Data: reused}))
	}
	a.stop()
	if n := b.stream("ORDERS").State.Msgs; n != 500 {
		t.Fatalf("%d of 500 were stored when the stop ended", n)
	}
	reader := must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "reader", AckPolicy: jetstream.AckNonePolicy}))
	stored := must(reader.Fetch(500, jetstream.FetchMaxWait(testkit.Patience))).Messages()
	for i := range 500 {
		if got := testkit.Receive(t, stored).Data(); string(got) != strconv.Itoa(i) {
			t.Fatalf("message %s is in place %d", got, i)
		}
	}
}

func TestAsyncPublishesAreBoundedAndOutlastAnOutage(t *testing.T) {
	s, b := setup(t)
	proxy := natstest.NewProxy(t, s.Addr())
	a := start(t, proxy.URL(), deadline(testkit.Patience), options(func(o *fxqueue.Options) { patient(o); o.MaxPendingPublishes = 3 }))
	proxy.Down()
	for range 3 {
		must(a.client.PublishAsync(t.Context(), order))
	}
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	if _, err := a.client.PublishAsync(ctx, order); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a fourth publish: %v", err)
	}
	stopped := a.stopping()
	proxy.Heal()
	if err := testkit.Receive(t, stopped); err != nil || b.stream("ORDERS").State.Msgs != 3 {
		t.Errorf("%d of 3 stored: %v", b.stream("ORDERS").State.Msgs, err)
	}
}

func TestAsyncFailuresAreNeverSilent(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	g := newGate(t)
	a := start(t, s.URL(), consume(billing(g.then(succeed))))
	nowhere := fxqueue.Outgoing{Subject: "nowhere", ID: "42"}
	wantError(t, testkit.Receive(t, must(a.client.PublishAsync(t.Context(), nowhere))), "no stream takes this subject")
	if got := a.awaitLog("asynchronous publish failed"); got["subject"] != "nowhere" || got["id"] != "42" {
		t.Errorf("logged %v", got)
	}

	testkit.Receive(t, g.entered)
	stopped := a.stopping()
	must(a.client.PublishAsync(t.Context(), nowhere))
	must(a.client.JetStream().PublishAsync("nowhere", nil))
	g.open()
	wantError(t, testkit.Receive(t, stopped), "0 acks", "2 publishes")
}

func TestAPublishThatTimesOutNamesTheBroker(t *testing.T) {
	s, _ := setup(t)
	a := start(t, s.URL(), options(func(o *fxqueue.Options) { o.PublishTimeout = 200 * time.Millisecond }))
	s.Stop()
	a.awaitLog("disconnected")
	_, err := a.client.Publish(t.Context(), order)
	if wantError(t, err, s.Addr(), "not connected"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("%v is not a timeout", err)
	}
}

func TestBadPublishesAreRefusedAndHarmNothing(t *testing.T) {
	s, b := setup(t)
	a := start(t, s.URL())
	for want, m := range map[string]fxqueue.Outgoing{
		"single dots":      {Subject: "orders..new"},
		`subject ""`:       {},
		"without spaces":   {Subject: "orders.a 0\r\n\r\nPUB orders.b"},
		"wildcard":         {Subject: "orders.>"},
		"limit is 3072":    {Subject: "orders." + strings.Repeat("x", 5000)},
		"maximum payload":  {Subject: "orders.new", Data: make([]byte, 1<<20)},
		"set Outgoing.ID":  {Subject: "orders.new", Header: nats.Header{"Nats-Msg-Id": {"forwarded"}}},
		"header":           {Subject: "orders.new", Header: nats.Header{"a\r\nb": {"c"}}},
		"fxqueue.AsStream": {Subject: "nowhere"},
	} {
		_, err := a.client.Publish(t.Context(), m)
		wantError(t, err, want)
		outcome, err := a.client.PublishAsync(t.Context(), m)
		if err == nil {
			err = testkit.Receive(t, outcome)
		}
		wantError(t, err, want)
	}
	must(a.client.Publish(t.Context(), order))
	if a.stop(); b.stream("ORDERS").State.Msgs != 1 {
		t.Error("a bad message was stored")
	}
}

func TestARefusalNamesTheHeadersThatCameWithAReceivedMessage(t *testing.T) {
	s, b := setup(t)
	b.send(2)
	a := start(t, s.URL())
	for name, value := range map[string]string{
		"Nats-Expected-Stream": "PAYMENTS", "Nats-Expected-Last-Sequence": "1", "Nats-Expected-Last-Subject-Sequence": "1", "Nats-Expected-Last-Msg-Id": "0", "Nats-Rollup": "sub",
	} {
		m := fxqueue.Outgoing{Subject: "orders.new", Header: nats.Header{name: {value}, "Trace": {"1"}}}
		_, err := a.client.Publish(t.Context(), m)
		for _, err := range []error{err, testkit.Receive(t, must(a.client.PublishAsync(t.Context(), m)))} {
			if wantError(t, err, "delete "+name+" from Outgoing.Header"); !errors.As(err, new(*jetstream.APIError)) {
				t.Errorf("%v hides the server's error", err)
			}
		}
	}
	// One that is meant still works.
	must(a.client.Publish(t.Context(), fxqueue.Outgoing{Subject: "orders.new", Header: nats.Header{"Nats-Expected-Last-Sequence": {"2"}}}))
}
