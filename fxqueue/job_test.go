package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestAJobOfAHundredSteps(t *testing.T) {
	t.Parallel()
	bin := testkit.Build(t, "./testdata/replica")
	// run interrupts the job ten times, each between a step and its checkpoint, and returns the steps that were repeated.
	run := func(t *testing.T, ackWait string, interrupt func(*deployment, *testkit.Process)) (repeats int) {
		s, b := setup(t)
		d := newDeployment(t, bin, s.URL(), "ACK_WAIT="+ackWait, "QUEUE_MAX_ATTEMPTS=1")
		held := *d
		held.env = append(slices.Clone(d.env), "HOLD_AT=9")
		b.instruct("orders.billing.new", "export", "job", 0)
		for round := 1; round <= 10; round++ {
			replica := held.start()
			testkit.Until(t, "the job has done more steps", func() bool { return d.tally("held")["export"] >= round || b.finished("billing") })
			b.wantLetters(0)
			interrupt(d, replica)
		}
		d.restartUntil(0, func() bool { return b.finished("billing") })
		steps := d.tally("step")
		for _, times := range steps {
			repeats += times - 1
		}
		if b.wantLetters(0); len(steps) != 100 || d.tally("handled")["export"] != 1 {
			t.Errorf("the job did %d of its steps", len(steps))
		}
		b.wantNothingKept()
		return repeats
	}
	t.Run("does each once through ten deploys", func(t *testing.T) {
		if repeats := run(t, "1h", (*deployment).stop); repeats > 0 {
			t.Errorf("%d steps were repeated", repeats)
		}
	})
	t.Run("repeats one for each of ten SIGKILLs", func(t *testing.T) {
		if repeats := run(t, "300ms", func(_ *deployment, p *testkit.Process) { p.Signal(os.Kill); p.Wait() }); repeats != 10 {
			t.Errorf("%d steps were repeated", repeats)
		}
	})
	t.Run("is set aside if it crashes without getting further", func(t *testing.T) {
		s, b := setup(t)
		d := newDeployment(t, bin, s.URL(), "ACK_WAIT=300ms", "BROKEN=true")
		b.instruct("orders.billing.new", "export", "stuck", 0)
		d.restartUntil(5, func() bool { return b.finished("billing") })
		b.wantLetters(1)
		b.wantNothingKept()
	})
}

func TestAnErrorOnceAStopHasBegun(t *testing.T) {
	t.Parallel()
	stopWith := func(t *testing.T, url string, err error) {
		g := newGate(t)
		c := billing(g.then(func(context.Context, *fxqueue.Message) error { return err }))
		c.MaxAttempts = 3
		a := start(t, url, consume(c))
		testkit.Receive(t, g.entered)
		stopped := a.stopping()
		g.open()
		ok(testkit.Receive(t, stopped))
	}
	t.Run("costs no attempt", func(t *testing.T) {
		s, b := setup(t)
		b.send(1)
		for _, err := range []error{errDeclined, fxqueue.RetryAfter(errDeclined, time.Millisecond), fxqueue.Snooze(time.Millisecond), context.Canceled} {
			stopWith(t, s.URL(), err)
		}
		wantFailures(t, s.URL(), b, 3)
	})
	t.Run("makes a dead letter if it is permanent", func(t *testing.T) {
		s, b := setup(t)
		b.send(1)
		stopWith(t, s.URL(), fxqueue.Permanent(errDeclined))
		b.wantLetters(1)
	})
	t.Run("counts if the handler hung, and so caused the stop", func(t *testing.T) {
		s, b := setup(t)
		b.send(1)
		g := newGate(t)
		c := billing(g.then(func(context.Context, *fxqueue.Message) error { return errDeclined }))
		c.Timeout = time.Millisecond
		a := start(t, s.URL(), consume(c))
		testkit.Receive(t, a.seq.Draining())
		g.open()
		wantError(t, a.Stop(context.Background()), "every worker is stuck")
		wantFailures(t, s.URL(), b, 2)
	})
}

func TestSnoozeCostsNoAttemptAndWaits(t *testing.T) {
	s, b := setup(t)
	const delay = 20 * time.Millisecond
	b.send(1)
	runs := make(chan time.Time, 6)
	c := billing(func(_ context.Context, m *fxqueue.Message) error {
		if runs <- time.Now(); m.Attempt != 1 {
			t.Errorf("delivery %d is attempt %d", m.Deliveries, m.Attempt)
		}
		if len(runs) == cap(runs) {
			return errors.Join(fxqueue.Snooze(delay), fxqueue.Permanent(errDeclined))
		}
		return fmt.Errorf("not yet: %w", fxqueue.Snooze(delay))
	})
	c.MaxAttempts, c.RetryDelay = 1, time.Hour
	a := start(t, s.URL(), consume(c))
	b.awaitSettled()
	a.stop()
	if b.wantLetters(1); len(runs) != cap(runs) || a.logs.FilterMessageSnippet("will be retried").Len() > 0 {
		t.Fatalf("it ran %d times, or a snooze was logged as a failure", len(runs))
	}
	for previous := <-runs; len(runs) > 0; {
		next := <-runs
		if next.Sub(previous) < delay {
			t.Errorf("it came back after %v", next.Sub(previous))
		}
		previous = next
	}
}

func TestSnoozedMessagesDoNotStarveNewOnes(t *testing.T) {
	s, b := setup(t)
	var l ledger
	b.send(25)
	start(t, s.URL(), consume(billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence > 20 {
			return l.handle(ctx, m)
		}
		time.Sleep(20 * time.Millisecond)
		return fxqueue.Snooze(time.Millisecond)
	})), realTurn())
	l.await(t, 5)
}

func TestAReplayStartsWithNoProgressAndStoresNone(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	var replayed atomic.Bool
	a := start(t, s.URL(), consume(billing(func(ctx context.Context, m *fxqueue.Message) error {
		had := m.Progress
		if err := m.Checkpoint(ctx, []byte("half")); err != nil || had != nil || string(m.Progress) != "half" {
			t.Errorf("it began with %q, and its checkpoint left %q and %v", had, m.Progress, err)
		}
		if replayed.Store(fxqueue.OriginOf(ctx).Replay); replayed.Load() {
			return nil
		}
		return fxqueue.Permanent(errDeclined)
	})))
	a.awaitLog("is now a dead letter")
	ok(a.client.DeadLetters().Replay(t.Context(), a.letters("")[0].ID))
	a.stop()
	if b.wantNothingKept(); !replayed.Load() || b.stream(progressStream).State.LastSeq != 1 {
		t.Error("it was not replayed, or the replay stored progress")
	}
}

func TestACheckpointOutsideAConsumersRunSaysSo(t *testing.T) {
	s, b := setup(t)
	errs, late := make(chan error, 1), make(chan func() error, 1)
	b.send(1)
	a := start(t, s.URL(),
		subscribe(quotes(func(ctx context.Context, m *fxqueue.Message) error { errs <- m.Checkpoint(ctx, nil); return nil })),
		consume(billing(func(ctx context.Context, m *fxqueue.Message) error {
			late <- func() error { return m.Checkpoint(ctx, nil) }
			return nil
		})))
	ok(b.Conn().Publish("quotes.tea", nil))
	wantError(t, testkit.Receive(t, errs), "use a Consumer")
	b.awaitSettled()
	wantError(t, testkit.Receive(t, late)(), "already returned")
	wantError(t, new(fxqueue.Message).Checkpoint(t.Context(), nil), "not a handler's")
	a.stop()
	for name := range b.StreamNames(t.Context()).Name() {
		if strings.Contains(name, "PROGRESS") {
			t.Error("the stream of progress was made")
		}
	}
}
