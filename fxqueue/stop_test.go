package fxqueue_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestReplacingAWorkerStrandsAndRepeatsNothing(t *testing.T) {
	s, b := setup(t)
	b.send(2000)
	var l ledger
	c := billing(l.taking(20 * time.Millisecond))
	c.Workers, c.Config.AckWait = 4, time.Hour // a stranded message would never come back
	// Otherwise a process that stalls for a second rightly hands its buffer back.
	keepBuffer := timers(func(t *fxqueue.Timers) { t.Consume.Feed.MaxWait = time.Hour })
	steady := start(t, s.URL(), consume(c), keepBuffer)
	for range 5 {
		a := start(t, s.URL(), consume(c), keepBuffer)
		handled, _ := l.count()
		b.send(handled + 2000 - b.sent) // however long starts and stops take, a backlog is left
		l.awaitMore(t, 40)
		// Four running and twenty buffered, and as many again from a pull that crossed the stop.
		if tally := a.stop().Tallies["messages"]; tally.Finished > 48 || tally.Abandoned > 0 {
			t.Errorf("the stop waited for %d messages and abandoned %d", tally.Finished, tally.Abandoned)
		}
	}
	steady.stop()
	if info := b.info(); info.NumAckPending != 0 || info.NumPending == 0 {
		t.Fatalf("%d stranded, and %d left of the backlog", info.NumAckPending, info.NumPending)
	}
	c.Handle = l.handle
	start(t, s.URL(), consume(c), keepBuffer)
	l.wantOnce(t, b)
	if l.redelivered > 0 {
		t.Errorf("%d messages were handed back", l.redelivered)
	}
}

func TestAStopFinishesWhatIsInHandAndTakesNoMore(t *testing.T) {
	s, b := setup(t)
	b.send(10)
	g, readiness := newGate(t), newGate(t)
	c := billing(g.then(func(ctx context.Context, _ *fxqueue.Message) error { return ctx.Err() }))
	c.Workers = 3
	// Pulling stops when the stop begins, and not only when the hook is called.
	a := start(t, s.URL(), consume(c), fx.Module("slow", fxdrain.In(fxdrain.Readiness), fx.Invoke(func(lc fx.Lifecycle) {
		lc.Append(fx.StopHook(func() { <-readiness.opened }))
	})))
	for range 3 {
		testkit.Receive(t, g.entered)
	}
	stopped := a.stopping()
	g.open()
	testkit.Until(t, "three are acked", func() bool { return b.info().AckFloor.Stream >= 3 })
	readiness.open()
	if err := testkit.Receive(t, stopped); err != nil {
		t.Fatal(err)
	}
	if info, tally := b.info(), a.report().Tallies["messages"]; info.NumPending != 7 || info.NumAckPending != 0 || tally != (fxdrain.Tally{Finished: 3}) {
		t.Errorf("%d left, %d unacked, report %+v", info.NumPending, info.NumAckPending, tally)
	}
}

func TestTheDeadlineHandsBackInOrderAndBuriesNothing(t *testing.T) {
	s, b := setup(t)
	b.send(20)
	var l ledger
	blocked, cause := make(chan struct{}), make(chan error, 1)
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence < 15 {
			return l.handle(ctx, m)
		}
		close(blocked)
		<-ctx.Done()
		cause <- context.Cause(ctx)
		return fxqueue.Permanent(ctx.Err())
	})
	c.MaxAttempts, c.Config.AckWait = 1, time.Hour
	a := start(t, s.URL(), consume(c), deadline(time.Second))
	testkit.Receive(t, blocked)
	testkit.Until(t, "more are buffered", func() bool { a.client.AssumeFastHandlers(); return b.info().Delivered.Stream > 15 })

	wantError(t, a.Stop(context.Background()), `consumer "billing"`, "handed back", "0 handlers are still running")
	if err := testkit.Receive(t, cause); !errors.Is(err, fxdrain.ErrDeadline) {
		t.Errorf("the handler was cancelled by %v", err)
	}
	if got, want := a.report().Tallies["messages"].Abandoned, int(b.info().Delivered.Stream)-14; got != want {
		t.Errorf("the report has %d abandoned, want %d", got, want)
	}

	c.Handle = l.handle
	start(t, s.URL(), consume(c), longPulls())
	l.wantOnce(t, b)
	l.wantInOrder(t)
	if n := b.stream("DEAD_LETTERS").State.Msgs; n != 0 {
		t.Errorf("%d dead letters", n)
	}
}

func TestAStuckHandlerKeepsItsMessageUntilItReturns(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	var l ledger
	g := newGate(t)
	c := billing(g.then(func(context.Context, *fxqueue.Message) error { return errDeclined }))
	c.Config.AckWait = time.Hour
	a := start(t, s.URL(), consume(c), deadline(100*time.Millisecond), fx.Invoke(func(lc fx.Lifecycle, _ *fxqueue.Client) {
		// This runs after the consumer has given up, and before the connection closes.
		lc.Append(fx.StopHook(func() {
			if got := b.info().Delivered.Consumer; got != 1 {
				t.Errorf("%d deliveries while the first handler runs", got)
			}
			g.open()
			l.await(t, 1)
		}))
	}))
	testkit.Receive(t, g.entered)
	start(t, s.URL(), consume(billing(l.handle)))
	wantError(t, a.Stop(context.Background()), "0 messages were handed back", "1 handlers are still running")
	l.wantOnce(t, b)
}

func TestTheConnectionOutlivesHandlersAndWhatDependsOnIt(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	g := newGate(t)
	publish := func(ctx context.Context, c *fxqueue.Client) error {
		_, err := c.Publish(ctx, fxqueue.Outgoing{Subject: "receipts"})
		return err
	}
	receipts := fxqueue.Stream{Config: orders}
	receipts.Config.Name, receipts.Config.Subjects = "RECEIPTS", []string{"receipts"}
	a := start(t, s.URL(), declare(receipts),
		fx.Provide(fxqueue.AsConsumer(func(lc fx.Lifecycle, c *fxqueue.Client) fxqueue.Consumer {
			js := c.JetStream() // usable before the start
			lc.Append(fx.Hook{
				OnStart: func(ctx context.Context) error { return publish(ctx, c) },
				OnStop: func(ctx context.Context) error {
					_, theirs := js.PublishAsync("receipts", nil)
					_, ours := c.PublishAsync(ctx, fxqueue.Outgoing{Subject: "receipts"})
					return errors.Join(theirs, ours)
				},
			})
			return billing(g.then(func(ctx context.Context, _ *fxqueue.Message) error { return publish(ctx, c) }))
		})))
	testkit.Receive(t, g.entered)
	stopped := a.stopping()
	g.open()
	if err := testkit.Receive(t, stopped); err != nil {
		t.Fatal(err)
	}
	if n := b.stream("RECEIPTS").State.Msgs; n != 4 || !a.client.Conn().IsClosed() {
		t.Errorf("%d of 4 receipts were stored; closed: %v", n, a.client.Conn().IsClosed())
	}
	_, err := a.client.Publish(t.Context(), fxqueue.Outgoing{Subject: "receipts"})
	wantError(t, err, "connection closed")
}

func TestNoMessageIsHandledBeforeARootHookHasStarted(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	var l ledger
	start(t, s.URL(), consume(billing(l.handle)), fx.Invoke(func(lc fx.Lifecycle) {
		lc.Append(fx.StartHook(func(ctx context.Context) {
			if _, err := b.Consumer(ctx, "ORDERS", "billing"); err == nil {
				t.Error("the consumer started before the migration")
			}
		}))
	}))
	l.wantOnce(t, b)
}
