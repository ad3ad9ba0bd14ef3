package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

const (
	historyStream = "DEAD_LETTERS_HISTORY"
	noHistory     = "no history of messages can be kept"
)

// failing always fails, and makes a dead letter at the third failure.
func failing(runs *atomic.Int64) fxqueue.Consumer {
	c := billing(func(context.Context, *fxqueue.Message) error {
		runs.Add(1)
		return errDeclined
	})
	c.MaxAttempts, c.RetryDelay = 3, time.Millisecond
	return c
}

// inPairs lets only two messages out at a time, which is too few to be taken for an
// outage. Each failure then takes a look at the durable, and the option makes those quick.
func (b *broker) inPairs() fx.Option {
	must(b.CreateOrUpdateConsumer(b.t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing", MaxAckPending: 2}))
	return timers(func(t *fxqueue.Timers) { t.Consume.Feed.Tick = 5 * time.Millisecond })
}

// wantFailures fails the messages that are left until they are dead letters, and counts the runs.
func wantFailures(t *testing.T, url string, b *broker, want int64, opts ...fx.Option) *app {
	t.Helper()
	var runs atomic.Int64
	a := start(t, url, append(opts, consume(failing(&runs)))...)
	b.awaitSettled()
	if a.stop(); runs.Load() != want || b.stream("DEAD_LETTERS").State.Msgs == 0 {
		t.Errorf("%d failures made %d dead letters, want %d failures", runs.Load(), b.stream("DEAD_LETTERS").State.Msgs, want)
	}
	return a
}

// bounce has the next message delivered and returned, with no record of why.
// That is all that a replica does which keeps no history, as the first release did.
func (b *broker) bounce(times int) {
	c := must(b.CreateOrUpdateConsumer(b.t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing"}))
	for range times {
		ok(must(c.Next(jetstream.FetchMaxWait(testkit.Patience))).Nak())
	}
	ok(b.Conn().FlushTimeout(testkit.Patience))
}

// recordSubject is where the history keeps the record of a message.
func (b *broker) recordSubject(sequence uint64) string {
	stored := must(must(b.Stream(b.t.Context(), "ORDERS")).GetMsg(b.t.Context(), sequence)).Time
	return fmt.Sprint("DEAD_LETTERS_HISTORY.ORDERS.billing.", sequence, ".", stored.UnixNano())
}

func (b *broker) leaveRecord(sequence uint64, record string) {
	must(b.Publish(b.t.Context(), b.recordSubject(sequence), []byte(record)))
}

func (b *broker) makeHistory(change func(*jetstream.StreamConfig)) {
	config := jetstream.StreamConfig{Name: historyStream, Subjects: []string{historyStream + ".>"}, MaxMsgsPerSubject: 1}
	change(&config)
	must(b.CreateStream(b.t.Context(), config))
}

// Replicas of different versions share this format: the test must never change.
func TestHistoryFormat1(t *testing.T) {
	t.Parallel()
	t.Run("is written", func(t *testing.T) {
		s, b := setup(t)
		b.send(1)
		b.bounce(1)
		records := must(b.Conn().SubscribeSync(historyStream + ".>"))
		ok(b.Conn().FlushTimeout(testkit.Patience))
		wantFailures(t, s.URL(), b, 3)
		for _, want := range []string{
			`{"format":1,"delivery":2,"state":"running","failures":0,"crashes":0}`,
			`{"format":1,"delivery":2,"state":"ended","failures":1,"crashes":0}`,
			`{"format":1,"delivery":3,"state":"ended","failures":2,"crashes":0}`,
		} {
			if got := must(records.NextMsg(testkit.Patience)); got.Subject != b.recordSubject(1) || string(got.Data) != want {
				t.Errorf("%s has %s, want %s", got.Subject, got.Data, want)
			}
		}
		if c := b.stream(historyStream).Config; c.MaxAge != 7*24*time.Hour || c.MaxMsgsPerSubject != 1 || c.Discard != jetstream.DiscardNew {
			t.Errorf("the stream is %+v", c)
		}
	})
	for record, failures := range map[string]int64{
		`{"format":1,"delivery":4,"state":"ended","failures":1,"crashes":0,"added":true}`: 2,
		`{"format":1,"delivery":4,"state":"running","failures":0,"crashes":0}`:            3,
		`{"format":1,"delivery":4,"state":"alone","failures":0,"crashes":0}`:              3,
		`{"format":1,"delivery":4,"state":"alone","failures":0,"crashes":1}`:              0,
		`{"format":2,"delivery":4,"state":"alone","failures":0,"crashes":1}`:              1, // deliveries count
		`damaged`: 1,
	} {
		t.Run("is read", func(t *testing.T) {
			t.Log(record)
			s, b := setup(t)
			b.send(1)
			b.bounce(4)
			b.makeHistory(func(*jetstream.StreamConfig) {})
			b.leaveRecord(1, record)
			wantFailures(t, s.URL(), b, failures)
		})
	}
}

// Replicas of different versions share this header too: the test must never change.
func TestHistoryFormat1Since(t *testing.T) {
	t.Parallel()
	t.Run("is written", func(t *testing.T) {
		s, b := setup(t)
		records := must(b.Conn().SubscribeSync(historyStream + ".>"))
		b.send(1)
		began := time.Now()
		wantFailures(t, s.URL(), b, 3)
		first, second := must(records.NextMsg(testkit.Patience)).Header, must(records.NextMsg(testkit.Patience)).Header
		since, err := time.Parse("2006-01-02T15:04:05.999999999Z", first.Get("Fxgrace-Since"))
		if err != nil || since.Before(began) || since.After(time.Now()) || first.Get("Fxgrace-Since") != second.Get("Fxgrace-Since") {
			t.Errorf("the headers are %v and %v", first, second)
		}
	})
	t.Run("is read", func(t *testing.T) {
		s, b := setup(t)
		const since = "2026-12-31T05:06:07.000000008Z"
		b.send(1)
		b.bounce(1)
		b.makeHistory(func(*jetstream.StreamConfig) {})
		must(b.PublishMsg(t.Context(), &nats.Msg{
			Subject: b.recordSubject(1), Header: nats.Header{"Fxgrace-Since": {since}},
			Data: []byte(`{"format":1,"delivery":1,"state":"ended","failures":1,"crashes":0}`),
		}))
		records := must(b.Conn().SubscribeSync(historyStream + ".>"))
		ok(b.Conn().FlushTimeout(testkit.Patience))
		wantFailures(t, s.URL(), b, 2)
		if got := must(records.NextMsg(testkit.Patience)).Header.Get("Fxgrace-Since"); got != since {
			t.Errorf("the next record says %q", got)
		}
	})
}

func TestOnlyTroubledMessagesTouchTheHistory(t *testing.T) {
	s, b := setup(t)
	reads := must(b.Conn().SubscribeSync("$JS.API.STREAM.MSG.GET." + historyStream))
	b.send(200)
	var l ledger
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence == 100 && m.Attempt == 1 {
			return errDeclined
		}
		return l.handle(ctx, m)
	})
	c.RetryDelay = time.Millisecond
	a := start(t, s.URL(), consume(c))
	l.wantOnce(t, b)
	a.stop()
	state := b.stream(historyStream).State
	if read, _, _ := reads.Pending(); read != 0 || state.LastSeq != 1 || state.Msgs != 0 {
		t.Errorf("one failure took %d reads and %d writes, and left %d records", read, state.LastSeq, state.Msgs)
	}
}

func TestDeploysCostNoAttempt(t *testing.T) {
	t.Parallel()
	t.Run("when the deadline interrupts the handler", func(t *testing.T) {
		s, b := setup(t)
		b.send(1)
		for range 6 {
			g := newGate(t)
			g.open()
			a := start(t, s.URL(), deadline(50*time.Millisecond), consume(billing(g.then(func(ctx context.Context, _ *fxqueue.Message) error {
				<-ctx.Done()
				return ctx.Err()
			}))))
			testkit.Receive(t, g.entered)
			wantError(t, a.Stop(context.Background()), "did not finish in time")
		}
		wantFailures(t, s.URL(), b, 3)
	})
	t.Run("when the handler is abandoned", func(t *testing.T) {
		s, b := setup(t)
		b.send(1)
		for range 4 { // as many as would quarantine it
			g := newGate(t)
			c := billing(g.then(succeed))
			c.Config.AckWait = time.Second
			a := start(t, s.URL(), consume(c), deadline(50*time.Millisecond))
			testkit.Receive(t, g.entered)
			wantError(t, a.Stop(context.Background()), "still running")
		}
		wantFailures(t, s.URL(), b, 3)
	})
}

func TestReplicasWithAndWithoutAHistoryShareAMessage(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	b.bounce(4)
	var runs atomic.Int64
	c, g := failing(&runs), newGate(t)
	c.Handle = g.then(c.Handle)
	a := start(t, s.URL(), consume(c))
	testkit.Receive(t, g.entered)
	ok(a.client.Pause("ORDERS", "billing"))
	g.open()
	a.awaitLog("will be retried")
	a.stop()
	b.bounce(4)
	wantFailures(t, s.URL(), b, 2)
}

func TestWithoutAHistoryDeliveriesCount(t *testing.T) {
	t.Parallel()
	const users = `authorization { users: [{user: admin, password: admin}, {user: app, password: app, permissions: {publish: {deny: [%q]}}}] }`
	const account = `accounts { A { jetstream: {%s}, users: [{user: admin, password: admin}, {user: app, password: app}] } }`
	for name, c := range map[string]struct {
		config string
		stream func(*jetstream.StreamConfig)
		want   string
	}{
		"no right to make it":  {config: fmt.Sprintf(users, "$JS.API.STREAM.CREATE."+historyStream), want: "STREAM.CREATE"},
		"no right to read it":  {config: fmt.Sprintf(users, "$JS.API.STREAM.MSG.GET."+historyStream), want: "STREAM.MSG.GET"},
		"no right to write it": {config: fmt.Sprintf(users, historyStream+".>"), want: "lacks the right"},
		"no room for a stream": {config: fmt.Sprintf(account, "max_streams: 2"), want: "maximum number of streams"},
		"a full stream": {
			config: fmt.Sprintf(account, "max_streams: 3"), want: "maximum bytes",
			stream: func(c *jetstream.StreamConfig) { c.MaxBytes, c.Discard = 1, jetstream.DiscardNew },
		},
		"a stream that keeps nothing": {
			config: fmt.Sprintf(account, "max_streams: 3"), want: "limits retention",
			stream: func(c *jetstream.StreamConfig) { c.Retention = jetstream.InterestPolicy },
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := natstest.StartConfig(t, c.config)
			b := newBroker(t, "nats://admin:admin@"+s.Addr(), orders)
			if c.stream != nil {
				b.makeHistory(c.stream)
			}
			b.send(20)
			b.bounce(1)
			// A call that waited for its timeout would outlast the test's patience.
			a := wantFailures(t, "nats://app:app@"+s.Addr(), b, 20*3-1, b.inPairs(), options(func(o *fxqueue.Options) { o.PublishTimeout = time.Hour }))
			said := a.logs.FilterMessageSnippet(noHistory).All()
			if len(said) != 1 || !strings.Contains(fmt.Sprint(said[0].ContextMap()), c.want) {
				t.Errorf("want one warning with %q, got %v", c.want, said)
			}
		})
	}
	t.Run("turned off", func(t *testing.T) {
		s, b := setup(t)
		b.send(1)
		b.bounce(1)
		a := wantFailures(t, s.URL(), b, 2, options(func(o *fxqueue.Options) { o.DisableHistory = true }))
		if _, err := b.Stream(t.Context(), historyStream); !errors.Is(err, jetstream.ErrStreamNotFound) || a.logs.FilterMessageSnippet(noHistory).Len() > 0 {
			t.Errorf("it warned, or made the stream: %v", err)
		}
	})
}

func TestTheHistoryFitsAnAccountThatRequiresMaxBytes(t *testing.T) {
	t.Parallel()
	s := natstest.StartConfig(t, `accounts { A { jetstream: {max_bytes_required: true}, users: [{user: app, password: app}] } }`)
	url, limited := "nats://app:app@"+s.Addr(), orders
	limited.MaxBytes = 1 << 20
	b := newBroker(t, url, limited)
	b.send(1)
	b.bounce(5)
	wantFailures(t, url, b, 3, declare(fxqueue.Stream{Config: jetstream.StreamConfig{Name: "DEAD_LETTERS", Subjects: []string{"DEAD_LETTERS.>"}, MaxBytes: 1 << 20}}))
}

func TestADeletedHistoryIsMadeAgain(t *testing.T) {
	s, b := setup(t)
	var runs atomic.Int64
	a := start(t, s.URL(), consume(failing(&runs)))
	b.stream(historyStream)
	ok(b.DeleteStream(t.Context(), historyStream))
	b.send(1)
	b.awaitSettled()
	if written := b.stream(historyStream).State.LastSeq; runs.Load() != 3 || written != 2 || a.logs.FilterMessageSnippet(noHistory).Len() > 0 {
		t.Errorf("%d failures wrote %d records, or it warned", runs.Load(), written)
	}
}

func TestASilentHistoryIsLeftAloneAndThenUsedAgain(t *testing.T) {
	if !testkit.Soak() {
		t.Skip("takes 15 s; set SOAK=1")
	}
	t.Parallel()
	s := natstest.StartConfig(t, `mappings { "DEAD_LETTERS_HISTORY.>": "void.>" }`)
	b := newBroker(t, s.URL(), orders)
	unanswered := must(b.Conn().SubscribeSync("void.>"))
	var runs atomic.Int64
	a := start(t, s.URL(), consume(failing(&runs)), b.inPairs(), options(func(o *fxqueue.Options) { o.PublishTimeout = 3 * time.Second }))
	b.send(1)
	a.awaitLog(noHistory)
	b.send(19)
	b.awaitSettled()
	if writes, _, _ := unanswered.Pending(); runs.Load() != 20*3 || writes >= 20 {
		t.Errorf("20 messages failed %d times, with %d tries to write", runs.Load(), writes)
	}

	s.Reload(`mappings { "DEAD_LETTERS_HISTORY.>": "DEAD_LETTERS_HISTORY.>" }`) // a reload can replace this mapping, and not remove it
	pace := time.Tick(200 * time.Millisecond)
	testkit.Until(t, "a failure is recorded", func() bool {
		<-pace
		b.send(1)
		return b.stream(historyStream).State.LastSeq > 0
	})
	a.wantLoggedOnce(noHistory)
}

func TestAMessageWhoseRecordsExpireStillComesToAnEnd(t *testing.T) {
	s, b := setup(t)
	b.makeHistory(func(c *jetstream.StreamConfig) { c.MaxAge = 100 * time.Millisecond })
	b.send(1)
	b.bounce(3)
	b.leaveRecord(1, `{"format":1,"delivery":3,"state":"ended","failures":2,"crashes":0}`)
	testkit.Until(t, "the record has expired", func() bool { return b.stream(historyStream).State.Msgs == 0 })
	wantFailures(t, s.URL(), b, 1)
}

func TestFailuresAddUpAcrossReplicas(t *testing.T) {
	s, b := setup(t)
	var runs [2]atomic.Int64
	for i := range runs {
		c := failing(&runs[i])
		c.MaxAttempts, c.MaxRetryDelay = 8, time.Millisecond
		start(t, s.URL(), consume(c), b.inPairs())
	}
	b.send(20)
	b.awaitSettled()
	if first, second := runs[0].Load(), runs[1].Load(); first+second != 20*8 || first == 0 || second == 0 {
		t.Errorf("the replicas ran 20 messages %d and %d times, want 160 in all", first, second)
	}
}
