package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

func (a *app) replaying(id string) <-chan error {
	return usercode.Go(func() error { return a.client.DeadLetters().Replay(context.Background(), id) })
}

func (a *app) replayingAll() <-chan error {
	return usercode.Go(func() error {
		_, err := a.client.DeadLetters().ReplayAll(context.Background(), "ORDERS", "billing")
		return err
	})
}

// replayWith replays billing's letters as a one-off command would: with the app's options, and a mended handler.
func (a *app) replayWith(mended handler) (fxqueue.ReplayResult, error) {
	command := start(a.t, a.options.URL, consume(billing(mended)), options(func(o *fxqueue.Options) { *o = a.options; o.DisableConsumers = true }))
	defer command.stop()
	return command.client.DeadLetters().ReplayAll(a.t.Context(), "ORDERS", "billing")
}

// wantReplayed fails unless that replay succeeds with n letters, and meets no other.
func (a *app) wantReplayed(n int, mended handler) {
	a.t.Helper()
	if result, err := a.replayWith(mended); result != (fxqueue.ReplayResult{Replayed: n}) || err != nil {
		a.t.Fatalf("want %d letters replayed, got %+v: %v", n, result, err)
	}
}

func TestALetterThatIsBeingReplayedIsLeftAlone(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(1)
	g := newGate(t)
	a := start(t, s.URL(), consume(billing(g.then(succeed))))
	id, c := a.letters("")[0].ID, a.console()
	first := a.replaying(id)
	testkit.Receive(t, g.entered)
	c.call("POST /dead-letters/"+id+"/replay", 409)
	c.call("DELETE /dead-letters/"+id, 409)
	g.open()
	if err := testkit.Receive(t, first); err != nil || len(g.entered) > 0 {
		t.Errorf("it ran %d more times: %v", len(g.entered), err)
	}
}

func TestReplaysAtOnceRunEachLetterOnceAndInOrder(t *testing.T) {
	s, b := setup(t)
	const n = 100
	b.storeLetters(n)
	var l ledger
	a := start(t, s.URL(), options(patient), consume(billing(l.handle)))
	for _, replay := range []<-chan error{a.replayingAll(), a.replayingAll(), a.replayingAll()} {
		ok(testkit.Receive(t, replay))
	}
	inOrder := slices.IsSortedFunc(l.order, func(x, y string) int { return must(strconv.Atoi(x)) - must(strconv.Atoi(y)) })
	if distinct, repeats := l.count(); distinct != n || repeats != 0 || !inOrder {
		t.Errorf("handled %v", l.order)
	}
}

func TestAStopWaitsForTheLetterInHandAndBeginsNoOther(t *testing.T) {
	for _, disabled := range []bool{false, true} {
		t.Run(fmt.Sprint("consumers disabled: ", disabled), func(t *testing.T) {
			s, b := setup(t)
			b.storeLetters(3)
			g := newGate(t)
			var leftAtClose uint64
			a := start(t, s.URL(), consume(billing(g.then(succeed))), options(func(o *fxqueue.Options) { o.DisableConsumers = disabled }),
				fx.Invoke(func(lc fx.Lifecycle) { // the handler's database
					lc.Append(fx.StopHook(func() { leftAtClose = b.stream("DEAD_LETTERS").State.Msgs }))
				}))
			last, c := a.letters("")[2].ID, a.console()
			replay := a.replayingAll()
			testkit.Receive(t, g.entered)
			stopped := a.stopping()
			c.call("POST /dead-letters/"+last+"/replay", 503)
			g.open()
			wantError(t, testkit.Receive(t, replay), "the app is stopping")
			if err := testkit.Receive(t, stopped); err != nil || leftAtClose != 2 || a.report().Tallies["messages"].Finished != 1 {
				t.Errorf("%d letters were left as the database closed, and the report has %+v: %v", leftAtClose, a.report().Tallies["messages"], err)
			}
		})
	}
}

func TestTheWorkDeadlineCancelsAReplayAndFailsTheStop(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(1)
	g := newGate(t)
	g.open()
	a := start(t, s.URL(), deadline(time.Second), consume(billing(g.then(func(ctx context.Context, _ *fxqueue.Message) error {
		<-ctx.Done()
		return context.Cause(ctx)
	}))))
	replay := a.replaying(a.letters("")[0].ID)
	testkit.Receive(t, g.entered)
	wantError(t, a.Stop(context.Background()), "1 replays did not finish")
	if err := testkit.Receive(t, replay); !errors.Is(err, fxdrain.ErrDeadline) || b.stream("DEAD_LETTERS").State.Msgs != 1 {
		t.Errorf("%d letters are left: %v", b.stream("DEAD_LETTERS").State.Msgs, err)
	}
}

func TestQuarantinedLettersAreReplayedLast(t *testing.T) {
	s, b := setup(t)
	must(b.CreateStream(t.Context(), deadLetters))
	crasher := format1Part(1, 1, 1, "NATS/1.0\r\n\r\ncrasher")
	crasher.Header.Set("Fxgrace-Error", "quarantined without being run: the process crashed")
	must(b.PublishMsg(t.Context(), crasher))
	b.storePart(2, 1, 1, "NATS/1.0\r\n\r\nplain")
	var l ledger
	if start(t, s.URL()).wantReplayed(2, l.handle); fmt.Sprint(l.order) != "[plain crasher]" {
		t.Errorf("replayed in the order %v", l.order)
	}
}
