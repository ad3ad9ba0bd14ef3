package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

var errUnavailable = errors.New("the vendor is unavailable")

// vendor is a dependency with no health check.
type vendor struct {
	ledger
	down    atomic.Bool
	refusal error

	seen           sync.Map // the sequences that it has been called for
	calls, retries atomic.Int64
	spent          atomic.Int64 // the attempts that the handled messages had used
}

func newVendor(refusal error) *vendor {
	v := &vendor{refusal: refusal}
	v.down.Store(true)
	return v
}

func (v *vendor) call(ctx context.Context, m *fxqueue.Message) error {
	if _, again := v.seen.LoadOrStore(m.Sequence, true); again {
		v.retries.Add(1)
	}
	if v.calls.Add(1); v.down.Load() {
		return v.refusal
	}
	v.spent.Add(int64(m.Attempt - 1))
	return v.handle(ctx, m)
}

// impatient is a consumer whose whole schedule of ten attempts takes under a tenth of a second.
func impatient(handle handler) fxqueue.Consumer {
	c := billing(handle)
	c.RetryDelay, c.MaxRetryDelay = time.Millisecond, 10*time.Millisecond
	return c
}

// awaitOutage fails as soon as there is a dead letter.
func (a *app) awaitOutage(b *broker) {
	a.t.Helper()
	testkit.Until(a.t, "the state is an outage", func() bool {
		b.wantLetters(0)
		return a.client.Consumers()[0].State == fxqueue.StateOutage
	})
}

func (b *broker) wantLetters(want int) {
	b.t.Helper()
	if got := b.stream("DEAD_LETTERS").State.Msgs; got != uint64(want) {
		b.t.Fatalf("%d dead letters, want %d", got, want)
	}
}

func TestAnOutageWithNoCheckMakesNoDeadLetter(t *testing.T) {
	s, b := setup(t)
	v := newVendor(errUnavailable)
	c := impatient(v.call)
	c.Workers = 4
	b.send(100)
	first, second := start(t, s.URL(), consume(c)), start(t, s.URL(), consume(c))
	first.awaitOutage(b)
	first.stop()
	third := start(t, s.URL(), consume(c))
	b.send(100)
	second.awaitOutage(b)
	third.awaitOutage(b)
	third.awaitLog("every message is failing")
	if probe := third.probe("ready"); probe.Code != http.StatusOK || !strings.Contains(probe.Body.String(), `"outage"`) {
		t.Errorf("the ready probe says %d %s", probe.Code, probe.Body)
	}

	// Once a replica knows, it tries one message in each turn.
	testkit.Until(t, "each message has been tried", func() bool { return v.calls.Load()-v.retries.Load() >= 200 })
	before, began := v.retries.Load(), time.Now()
	testkit.Until(t, "there are more retries", func() bool { return v.retries.Load() >= before+20 })
	if retries, limit := v.retries.Load()-before, 2*(int64(time.Since(began)/quickTimers().Consume.Blame.Turn)+int64(c.Workers)+1); retries > limit {
		t.Errorf("two replicas made %d retries in %v", retries, time.Since(began))
	}

	v.down.Store(false)
	v.wantOnce(t, b)
	b.wantLetters(0)
	if spent := v.spent.Load(); spent > 200+20 {
		t.Errorf("200 messages spent %d attempts, want about one each", spent)
	}
	third.awaitLog("the outage is over")
}

func TestThrottlingMakesNoDeadLetter(t *testing.T) {
	t.Parallel()
	throttled := fxqueue.RetryAfter(errUnavailable, 10*time.Millisecond)
	t.Run("of every call", func(t *testing.T) {
		s, b := setup(t)
		v := newVendor(throttled)
		b.send(20)
		start(t, s.URL(), consume(billing(v.call))).awaitOutage(b)
		v.down.Store(false)
		v.wantOnce(t, b)
		b.wantLetters(0)
	})
	t.Run("of all but some calls", func(t *testing.T) {
		s, b := setup(t)
		var l ledger
		var calls atomic.Int64
		c := billing(func(ctx context.Context, m *fxqueue.Message) error {
			// The last two could not be told from bad messages.
			if handled, _ := l.count(); calls.Add(1)%4 != 0 && handled < 60-2 {
				return throttled
			}
			return l.handle(ctx, m)
		})
		c.MaxAttempts = 3
		b.send(60)
		start(t, s.URL(), consume(c))
		b.awaitSettled()
		b.wantLetters(0)
	})
}

// realTurn is for tests that put many messages off. With a shorter Turn, a busy machine would do little else.
func realTurn() fx.Option {
	return timers(func(t *fxqueue.Timers) { t.Consume.Blame.Turn = fxqueue.DefaultTimers().Consume.Blame.Turn })
}

func TestGoodMessagesDoNotWaitBehindSlowFailures(t *testing.T) {
	t.Parallel()
	for workers, failing := range map[int]uint64{1: 20, 8: 100} {
		t.Run(fmt.Sprint(workers, " workers"), func(t *testing.T) {
			s, b := setup(t)
			var l ledger
			var tried, failures atomic.Uint64
			c := billing(func(ctx context.Context, m *fxqueue.Message) error {
				if m.Sequence > failing {
					return l.handle(ctx, m)
				}
				time.Sleep(50 * time.Millisecond)
				if failures.Add(1); m.Sequence == failing {
					tried.Add(1)
				}
				return errDeclined
			})
			// A retry is always due, and none ever ends.
			c.Workers, c.MaxAttempts, c.RetryDelay, c.MaxRetryDelay = workers, -1, 100*time.Millisecond, 100*time.Millisecond
			b.send(int(failing))
			start(t, s.URL(), consume(c), realTurn())
			testkit.Until(t, "each has been tried", func() bool { return tried.Load() > 0 })
			for range 3 { // the later ones meet retries that have witnesses, and so are no outage
				b.send(3)
				l.await(t, b.sent-int(failing))
				before := failures.Load()
				testkit.Until(t, "retries go on too", func() bool { return failures.Load() > before+uint64(workers) })
			}
		})
	}
}

// It is not parallel: under the race detector it would starve the tests beside it.
func TestAThousandBadMessagesInARowBecomeLettersBehindTheGoodOnes(t *testing.T) {
	s, b := alone(t)
	const bad, good = 1000, 20
	var l ledger
	c := impatient(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence <= bad {
			return errDeclined
		}
		return l.handle(ctx, m)
	})
	c.Workers, c.MaxAttempts = 8, 2
	b.send(bad + good) // and no more for now, so the same witnesses must do for all
	start(t, s.URL(), consume(c), realTurn())
	l.await(t, good)
	for left := b.info().NumAckPending; left >= c.Workers; left = b.info().NumAckPending {
		testkit.Until(t, "more are dead letters", func() bool { return b.info().NumAckPending < left })
	}
	b.send(1) // for those that were still running when the last good one began
	b.awaitSettled()
	b.wantLetters(bad)
}

func TestWithOneMessageOutAtATimeFailuresCount(t *testing.T) {
	s, b := setup(t)
	var runs atomic.Int64
	c := failing(&runs)
	c.Config = jetstream.ConsumerConfig{MaxAckPending: 1}
	b.send(5)
	start(t, s.URL(), consume(c))
	b.awaitSettled()
	if b.wantLetters(5); runs.Load() != 5*3 {
		t.Errorf("5 messages ran %d times", runs.Load())
	}
}

// silenceLetters has the stream take no letter and refuse none, like one whose node is down.
func (b *broker) silenceLetters() (mend func()) {
	config := b.stream("DEAD_LETTERS").Config
	moved := config
	moved.Subjects = []string{"elsewhere.>"}
	must(b.UpdateStream(b.t.Context(), moved))
	silent := must(b.Conn().SubscribeSync("DEAD_LETTERS.>"))
	return func() {
		ok(silent.Unsubscribe())
		must(b.UpdateStream(b.t.Context(), config))
	}
}

func TestWhileNoDeadLetterCanBeStored(t *testing.T) {
	t.Parallel()
	rejectFive := func(l *ledger) fx.Option {
		c := billing(func(ctx context.Context, m *fxqueue.Message) error {
			if m.Sequence <= 5 {
				time.Sleep(110 * time.Millisecond) // too slow for the consumer to pull ahead of its one worker
				return fxqueue.Permanent(errDeclined)
			}
			return l.handle(ctx, m)
		})
		c.RetryDelay, c.MaxRetryDelay = 100*time.Millisecond, 100*time.Millisecond
		return consume(c)
	}
	t.Run("good messages do not wait for it", func(t *testing.T) {
		s, b := setup(t)
		var l ledger
		start(t, s.URL(), rejectFive(&l), options(func(o *fxqueue.Options) { o.PublishTimeout = time.Hour }))
		mend := b.silenceLetters()
		b.send(556)
		l.await(t, 551)
		mend()
		b.awaitSettled()
		b.wantLetters(5)
	})
	t.Run("the state says so", func(t *testing.T) {
		s, b := setup(t)
		a := start(t, s.URL(), rejectFive(new(ledger)), options(func(o *fxqueue.Options) { o.PublishTimeout = time.Second }))
		mend := b.silenceLetters()
		b.send(5)
		if status := a.awaitState(fxqueue.StateDegraded); !strings.Contains(status.Reason, "DEAD_LETTERS") {
			t.Errorf("the reason is %q", status.Reason)
		}
		a.awaitReady(true)
		mend()
		b.awaitSettled()
		b.wantLetters(5)
		a.awaitState(fxqueue.StateConsuming)
	})
}

func TestAttemptCountsFailuresAndDeliveriesEverything(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	b.bounce(4)
	seen := make(chan string, 3)
	c := impatient(func(_ context.Context, m *fxqueue.Message) error {
		seen <- fmt.Sprint(m.Attempt, "/", m.Deliveries)
		return errDeclined
	})
	c.MaxAttempts = 3
	a := start(t, s.URL(), consume(c))
	logged := a.awaitLog("is now a dead letter")
	if got := fmt.Sprint([]any{<-seen, <-seen, <-seen, logged["attempt"], logged["deliveries"], a.letters("")[0].Attempts}); got != "[1/5 2/6 3/7 3 7 3]" {
		t.Errorf("three runs, the log and the letter say %s", got)
	}
}

func TestOptionsThatAreReplacedWholeStillExitWhenHung(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	c := billing(newGate(t).then(succeed))
	c.Timeout = time.Millisecond
	testkit.Receive(t, start(t, s.URL(), consume(c), deadline(time.Millisecond), fx.Replace(fxqueue.Options{URL: s.URL()})).seq.Draining())
}
