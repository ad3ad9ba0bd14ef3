package fxqueue_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

var errDeclined = errors.New("card declined")

func TestOneWorkerKeepsStreamOrderAcrossAStop(t *testing.T) {
	s, b := setup(t)
	b.send(600)
	var l ledger
	a := start(t, s.URL(), consume(billing(l.taking(time.Millisecond))))
	l.await(t, 50)
	a.stop()
	start(t, s.URL(), consume(billing(l.handle)), longPulls()) // a slow stop hands its buffer back
	l.wantOnce(t, b)
	for i, data := range l.order {
		if data != strconv.Itoa(i) {
			t.Fatalf("message %s was handled in place %d", data, i)
		}
	}
}

func TestWorkersBoundHandlersAndTheFirstPull(t *testing.T) {
	s, b := setup(t)
	b.send(50)
	g := newGate(t)
	c := billing(g.then(succeed))
	c.Workers = 4
	start(t, s.URL(), consume(c))
	for range 4 {
		testkit.Receive(t, g.entered)
	}
	if info := b.info(); info.NumAckPending != 4 || len(g.entered) != 0 {
		t.Errorf("4 blocked workers hold %d messages, and %d more handlers began", info.NumAckPending, len(g.entered))
	}
}

func TestSlowHandlersBufferLittle(t *testing.T) {
	s, b := setup(t)
	b.send(300)
	var l ledger
	start(t, s.URL(), consume(billing(l.taking(50*time.Millisecond))))
	l.await(t, 5)
	delivered := int(b.info().Delivered.Stream)
	// One running and two ahead.
	if handled, _ := l.count(); delivered-handled > 3 {
		t.Errorf("one worker with 50 ms messages holds %d", delivered-handled)
	}
}

func TestHeartbeatsHoldRunningAndBufferedMessages(t *testing.T) {
	s, b := setup(t)
	b.send(30)
	var l ledger
	g := newGate(t)
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence == 10 { // by now the rest are buffered behind it
			return g.then(l.handle)(ctx, m)
		}
		return l.handle(ctx, m)
	})
	c.Config.AckWait = 2 * time.Second
	// It never hands its buffer to the second replica.
	start(t, s.URL(), consume(c), timers(func(t *fxqueue.Timers) { t.Consume.Feed.MaxWait = time.Hour }))
	testkit.Receive(t, g.entered)
	start(t, s.URL(), consume(c)) // would get whatever expires
	b.awaitAckWait(2 * time.Second)
	b.awaitAckWait(2 * time.Second)
	g.open()
	l.wantOnce(t, b)
	if got := b.info().Delivered.Consumer; got != 30 {
		t.Errorf("30 messages took %d deliveries", got)
	}
}

func TestEveryKindOfFailureIsRetried(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	var l ledger
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		switch m.Attempt {
		case 1:
			return errors.New("dial postgres://app:hunter2@db: refused")
		case 2:
			panic("boom")
		case 3:
			runtime.Goexit()
		case 4:
			<-ctx.Done()
			return ctx.Err()
		case 5:
			return (*strconv.NumError)(nil)
		}
		return l.handle(ctx, m)
	})
	c.Timeout, c.RetryDelay = 50*time.Millisecond, time.Millisecond
	// With a short grace, a busy machine makes the only worker look hung, which stops the app.
	a := start(t, s.URL(), consume(c), timers(func(t *fxqueue.Timers) { t.Consume.Grace = testkit.Patience }))
	l.wantOnce(t, b)
	a.stop()

	logged := a.logs.FilterMessageSnippet("will be retried").All()
	want := []string{"postgres://***@db", "panic: boom", "Goexit", "deadline exceeded", "nil pointer"}
	if len(logged) != len(want) {
		t.Fatalf("%d failures were logged, want %d", len(logged), len(want))
	}
	// A failure is logged after its NAK, so the next can overtake it.
	slices.SortFunc(logged, func(a, b observer.LoggedEntry) int {
		return cmp.Compare(a.ContextMap()["attempt"].(int64), b.ContextMap()["attempt"].(int64))
	})
	for i, entry := range logged {
		if got := entry.ContextMap()["error"].(string); !strings.Contains(got, want[i]) {
			t.Errorf("attempt %d logged %q, want %q", i+1, got, want[i])
		}
	}
	if stack, _ := logged[1].ContextMap()["stack"].(string); !strings.Contains(stack, "consume_test.go") {
		t.Errorf("the panic's stack is %q", stack)
	}
}

func TestRetryAfterOutlastsHeartbeatsAndAckWait(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	const delay = 2500 * time.Millisecond
	attempts := make(chan time.Time, 10)
	c := billing(func(_ context.Context, m *fxqueue.Message) error {
		attempts <- time.Now()
		if m.Attempt == 1 {
			return fxqueue.RetryAfter(errDeclined, delay)
		}
		return nil
	})
	c.RetryDelay, c.Config.AckWait = time.Millisecond, time.Second
	start(t, s.URL(), consume(c))
	first := testkit.Receive(t, attempts)
	if waited := testkit.Receive(t, attempts).Sub(first); waited < delay {
		t.Errorf("the retry came after %v, want %v", waited, delay)
	}
}

func TestAHandlerThatIgnoresItsTimeoutKeepsItsMessage(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	var l ledger
	g := newGate(t)
	c := billing(g.then(l.handle))
	c.Workers, c.Timeout, c.Config.AckWait = 2, time.Millisecond, 3*time.Second
	a := start(t, s.URL(), consume(c))
	a.awaitLog("ignoring their timeout")
	g.open()
	l.wantOnce(t, b)
}

func TestMessagesArriveUnchanged(t *testing.T) {
	s, b := setup(t)
	sent := []*nats.Msg{
		{Subject: "orders.empty"},
		{Subject: "orders.status", Header: nats.Header{"Status": {"404"}}},
		{Subject: "orders.status", Header: nats.Header{"Status": {"409"}, "Description": {"Consumer Deleted"}}},
		{Subject: "orders.status", Header: nats.Header{"Status": {"100"}}},
		{Subject: "orders.名前.\xff", Data: []byte("\x00\r\n\r\n\xff"), Header: nats.Header{"lower": {"a", "", "\xfe"}, "Lower": {"b: c"}}},
		{Subject: "orders.large", Data: bytes.Repeat([]byte{7}, int(b.Conn().MaxPayload()))},
	}
	for _, m := range sent {
		must(b.PublishMsg(t.Context(), m))
	}
	g := newGate(t)
	g.open()
	start(t, s.URL(), consume(billing(g.then(succeed))))
	for i, m := range sent {
		got := testkit.Receive(t, g.entered)
		if got.Subject != m.Subject || !bytes.Equal(got.Data, m.Data) || !reflect.DeepEqual(got.Header, m.Header) || got.Sequence != uint64(i+1) || got.Attempt != 1 {
			t.Errorf("sent %q %q with %d bytes, got %q %q with %d", m.Subject, m.Header, len(m.Data), got.Subject, got.Header, len(got.Data))
		}
	}
}

func TestAnyPullConsumerWorksAndKeepsItsSettings(t *testing.T) {
	t.Parallel()
	groups := []string{"jobs"}
	for name, config := range map[string]jetstream.ConsumerConfig{
		"small requests": {MaxRequestBatch: 2, MaxRequestExpires: 50 * time.Millisecond, MaxRequestMaxBytes: 10, MaxWaiting: 1},
		"one pending":    {MaxAckPending: 1},
		"backoff":        {BackOff: []time.Duration{20 * time.Second, time.Minute}},
		"pinned":         {PriorityPolicy: jetstream.PriorityPolicyPinned, PriorityGroups: groups},
		"overflow":       {PriorityPolicy: jetstream.PriorityPolicyOverflow, PriorityGroups: groups},
		"prioritized":    {PriorityPolicy: jetstream.PriorityPolicyPrioritized, PriorityGroups: groups},
	} {
		t.Run(name, func(t *testing.T) {
			s, b := setup(t)
			if config.PriorityPolicy == jetstream.PriorityPolicyPrioritized {
				b.needsVersion(2, 12)
			} else if len(config.PriorityGroups) > 0 {
				b.needsVersion(2, 11)
			}
			config.Durable = "billing"
			before := must(b.CreateConsumer(t.Context(), "ORDERS", config)).CachedInfo().Config
			b.send(40)
			var l ledger
			c := billing(func(ctx context.Context, m *fxqueue.Message) error {
				if len(m.Header) != 1 {
					t.Errorf("a message sent with only an ID has the header %v", m.Header)
				}
				return l.handle(ctx, m)
			})
			c.Workers, c.Config.AckWait = 4, time.Hour
			a := start(t, s.URL(), consume(c))
			l.wantOnce(t, b)
			a.stop()

			if after := b.info().Config; !reflect.DeepEqual(before, after) {
				t.Errorf("the settings changed from %+v to %+v", before, after)
			}
			a.wantNoLog("can lose messages")
		})
	}
}

func TestSettingsChangeOnlyWhenAsked(t *testing.T) {
	s, b := setup(t)
	must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing", FilterSubject: "orders.old"}))
	stream := fxqueue.Stream{Config: jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>", "refunds.>"}}}
	c := billing(succeed)
	c.Config.FilterSubject = "orders.new"

	wantError(t, newApp(t, s.URL(), consume(c)).Start(t.Context()), "set Consumer.Update")
	wantError(t, newApp(t, s.URL(), declare(stream)).Start(t.Context()), "set Stream.Update", "refunds.>")
	narrower := fxqueue.Stream{Config: jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.*"}, Replicas: 3}}
	if got := start(t, s.URL(), declare(narrower)).awaitLog("fewer replicas than the code declares"); got["has"] != int64(1) {
		t.Errorf("the warning has %v", got)
	}
	if subjects, filter := b.stream("ORDERS").Config.Subjects, b.info().Config.FilterSubject; len(subjects) != 1 || filter != "orders.old" {
		t.Errorf("without Update: subjects %v, filter %s", subjects, filter)
	}
	stream.Update, c.Update = true, true
	start(t, s.URL(), declare(stream), consume(c))
	if subjects, filter := b.stream("ORDERS").Config.Subjects, b.info().Config.FilterSubject; len(subjects) != 2 || filter != "orders.new" {
		t.Errorf("with Update: subjects %v, filter %s", subjects, filter)
	}
}
