package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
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
	other := start(a.t, a.options.URL, consume(billing(mended)), options(func(o *fxqueue.Options) { *o = a.options; o.DisableConsumers = true }))
	defer other.stop()
	return other.client.DeadLetters().ReplayAll(a.t.Context(), "ORDERS", "billing")
}

// wantReplayed fails unless that replay succeeds with n letters, and meets no other.
func (a *app) wantReplayed(n int, mended handler) {
	a.t.Helper()
	if result, err := a.replayWith(mended); result != (fxqueue.ReplayResult{Replayed: n}) || err != nil {
		a.t.Fatalf("want %d letters replayed, got %+v: %v", n, result, err)
	}
}

func TestALetterThatIsBeingReplayedIsLeftAlone(t *testing.T) {
	for _, noHistory := range []bool{false, true} {
		t.Run(fmt.Sprint("no history: ", noHistory), func(t *testing.T) {
			s, b := setup(t)
			b.storeLetters(1)
			g := newGate(t)
			a := start(t, s.URL(), consume(billing(g.then(succeed))), options(func(o *fxqueue.Options) { o.DisableHistory = noHistory }))
			id, c := a.letters("")[0].ID, a.console()
			first := a.replaying(id)
			testkit.Receive(t, g.entered)
			c.call("POST /dead-letters/"+id+"/replay", 409)
			c.call("DELETE /dead-letters/"+id, 409)
			g.open()
			if err := testkit.Receive(t, first); err != nil || len(g.entered) > 0 {
				t.Errorf("it ran %d more times: %v", len(g.entered), err)
			}
		})
	}
}

// command is the options of an app that only replays.
func command(o *fxqueue.Options) { patient(o); o.DisableConsumers = true }

func TestAnotherReplicaLeavesALetterAloneForAsLongAsItIsReplayed(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(1)
	g := newGate(t)
	var l ledger
	first := start(t, s.URL(), options(command), consume(billing(g.then(reject))), timers(func(t *fxqueue.Timers) { t.Letters.Renew = 10 * time.Millisecond }))
	second := start(t, s.URL(), options(command), consume(billing(l.handle)))
	id := first.letters("")[0].ID
	replay := first.replaying(id)
	testkit.Receive(t, g.entered)
	second.console().call("POST /dead-letters/"+id+"/replay", 409)
	testkit.Until(t, "the claim is renewed", func() bool { return b.stream(historyStream).State.LastSeq > 3 })

	g.open()
	wantError(t, testkit.Receive(t, replay), errDeclined.Error())
	ok(testkit.Receive(t, second.replaying(id)))
	if got := fmt.Sprint(l.order, b.stream("DEAD_LETTERS").State.Msgs, b.stream(historyStream).State.Msgs); got != "[0] 0 0" {
		t.Errorf("handled, letters left, notes left: %s", got)
	}
}

// Replicas of different releases read each other's notes: the subject and the text must never change.
func TestAVersion1NoteHoldsALetterUntilItsLeaseEnds(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(1)
	a := start(t, s.URL(), consume(billing(succeed)), timers(awaitAnswers))
	b.stream(historyStream)
	id := a.letters("")[0].ID
	if id != "1-3f6cdfa93e739bfa" {
		t.Fatalf("the ID is %s", id)
	}
	must(b.Publish(t.Context(), "DEAD_LETTERS_HISTORY._replay.ORDERS.billing.3f6cdfa93e739bfa", []byte(`{"format":1,"holder":"crashed","error":"still declined"}`)))
	if err := a.client.DeadLetters().Replay(t.Context(), id); !errors.Is(err, fxqueue.ErrLetterBusy) || a.letters("")[0].Error != "still declined" {
		t.Errorf("the replay gave %v, and the letter is %+v", err, a.letters("")[0])
	}
	later := start(t, s.URL(), consume(billing(succeed)), timers(func(t *fxqueue.Timers) { t.Letters.Lease = time.Nanosecond }))
	ok(later.client.DeadLetters().Replay(t.Context(), id))
}

func TestAVersion1NoteSaysWhereABulkReplayGoesOn(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(3)
	var l ledger
	a := start(t, s.URL(), consume(billing(l.handle)))
	b.stream(historyStream)
	must(b.Publish(t.Context(), "DEAD_LETTERS_HISTORY._replay.ORDERS.billing.resume", []byte(`{"format":1,"next":3}`)))
	if ok(testkit.Receive(t, a.replayingAll())); fmt.Sprint(l.order) != "[2 0 1]" {
		t.Errorf("replayed in the order %v", l.order)
	}
}

func TestAReplayThatLosesItsClaimIsCancelled(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(1)
	g := newGate(t)
	g.open()
	c := billing(g.then(func(ctx context.Context, _ *fxqueue.Message) error { <-ctx.Done(); return context.Cause(ctx) }))
	c.Timeout = -1
	a := start(t, s.URL(), consume(c), timers(func(t *fxqueue.Timers) { t.Letters.Renew = 10 * time.Millisecond }))
	replay := a.replaying(a.letters("")[0].ID)
	testkit.Receive(t, g.entered)
	must(b.Publish(t.Context(), "DEAD_LETTERS_HISTORY._replay.ORDERS.billing.3f6cdfa93e739bfa", []byte(`{"format":1,"holder":"successor"}`)))
	wantError(t, testkit.Receive(t, replay), "claim")
	a.console().call("POST /dead-letters/"+a.letters("")[0].ID+"/replay", 409)
}

func TestReplaysAtOnceRunEachLetterOnceAndInOrder(t *testing.T) {
	t.Parallel()
	for name, setup := range map[string]func(*testing.T) (string, *broker){
		"one server": func(t *testing.T) (string, *broker) { s, b := setup(t); return s.URL(), b },
		"a cluster":  func(t *testing.T) (string, *broker) { c, b := setupCluster(t); return c.URL(), b },
	} {
		t.Run(name, func(t *testing.T) {
			url, b := setup(t)
			const n = 100
			b.storeLetters(n)
			var l ledger
			first, second := start(t, url, options(tolerant), consume(billing(l.handle))), start(t, url, options(tolerant), consume(billing(l.handle)))
			replays := []<-chan error{first.replayingAll(), second.replayingAll(), first.replayingAll()}
			l.await(t, n) // which is patient with each letter, and not only with all of them together
			for _, replay := range replays {
				ok(testkit.Receive(t, replay))
			}
			inOrder := slices.IsSortedFunc(l.order, func(x, y string) int { return must(strconv.Atoi(x)) - must(strconv.Atoi(y)) })
			if distinct, repeats := l.count(); distinct != n || repeats != 0 || !inOrder {
				t.Errorf("handled %v", l.order)
			}
		})
	}
}

func TestABulkReplayThatIsCutShortGoesOnWhereItEnded(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(400)
	var (
		l      ledger
		runs   atomic.Int64
		hangUp atomic.Pointer[context.CancelFunc]
	)
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if runs.Add(1)%60 == 0 { // which is all that the client waits for
			(*hangUp.Load())()
		}
		if m.Sequence <= 80 {
			return fmt.Errorf("no such customer at https://crm/?key=%s", secret)
		}
		return l.handle(ctx, m)
	})
	c.Workers = 4
	replica := fx.Options(options(command), consume(c), timers(awaitAnswers))
	replicas := []*app{start(t, s.URL(), replica), start(t, s.URL(), replica)}
	for call := 0; b.stream("DEAD_LETTERS").State.Msgs > 80; call++ {
		if call == 20 {
			t.Fatalf("%d calls got %d letters through", call, len(l.order))
		}
		ctx, cancel := context.WithCancel(t.Context())
		hangUp.Store(&cancel)
		_, _ = replicas[call%2].client.DeadLetters().ReplayAll(ctx, "ORDERS", "billing") // whose counts the client never sees
		cancel()
	}
	if distinct, repeats := l.count(); distinct != 320 || repeats != 0 {
		t.Errorf("handled %d of 320, repeated %d", distinct, repeats)
	}

	hangUp.Store(new(context.CancelFunc(func() {})))
	letters := replicas[0].client.DeadLetters()
	if result, _ := letters.ReplayAll(t.Context(), "ORDERS", "billing"); result != (fxqueue.ReplayResult{Failed: 80}) {
		t.Errorf("a call that was waited for gave %+v", result)
	}
	left := replicas[1].letters("")
	for _, letter := range append(left, must(letters.Get(t.Context(), left[0].ID))) {
		if !strings.HasPrefix(letter.Error, "no such customer") || strings.Contains(letter.Error, secret) {
			t.Fatalf("letter %d has the error %q", letter.Sequence, letter.Error)
		}
	}
}

func TestABulkReplayKeepsItsOrderWhenCutShortUnlessALetterTakesAllOfACall(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(3)
	var (
		tried  []uint64
		hangUp context.CancelFunc
	)
	a := start(t, s.URL(), options(command), consume(billing(func(ctx context.Context, m *fxqueue.Message) error {
		if tried = append(tried, m.Sequence); m.Sequence == 2 {
			hangUp()
		}
		return ctx.Err()
	})))
	for range 3 {
		var ctx context.Context
		ctx, hangUp = context.WithCancel(t.Context())
		if _, err := a.client.DeadLetters().ReplayAll(ctx, "ORDERS", "billing"); !errors.Is(err, context.Canceled) {
			t.Fatal(err)
		}
		hangUp()
	}
	if left := a.letters(""); fmt.Sprint(tried) != "[1 2 2 3 2]" || len(left) != 1 || left[0].Error != "declined" {
		t.Errorf("tried %v, and left %+v", tried, left)
	}
}

func TestABulkReplayUsesTheConsumersWorkers(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(9)
	g := newGate(t)
	c := billing(g.then(succeed))
	c.Workers = 4
	replay := start(t, s.URL(), options(command), consume(c)).replayingAll()
	for range c.Workers {
		testkit.Receive(t, g.entered)
	}
	if claims := b.stream(historyStream).State.Msgs; claims != 4 {
		t.Errorf("four workers have %d letters", claims)
	}
	g.open()
	ok(testkit.Receive(t, replay))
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

func TestALetterWhoseReplayGivesWayToAStopKeepsItsErrorAndItsTurn(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(3)
	g := newGate(t)
	giveWay := g.then(func(context.Context, *fxqueue.Message) error { return errors.New("gave way") })
	a := start(t, s.URL(), options(command), consume(billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence == 1 {
			return nil
		}
		return giveWay(ctx, m)
	})))
	replay := a.replayingAll()
	testkit.Receive(t, g.entered)
	stopped := a.stopping()
	g.open()
	wantError(t, testkit.Receive(t, replay), "the app is stopping")
	ok(testkit.Receive(t, stopped))

	var l ledger
	next := start(t, s.URL(), options(command), consume(billing(l.handle)), timers(awaitAnswers))
	shown := next.letters("")[0].Error
	if ok(testkit.Receive(t, next.replayingAll())); shown != "declined" || fmt.Sprint(l.order) != "[1 2]" {
		t.Errorf("the letter's error was %q, and the next call ran %v", shown, l.order)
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

// Replaying is what makes room, so it must not need any.
func TestLettersAreReplayedWhileTheHistoryRefusesClaims(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(2)
	must(b.CreateStream(t.Context(), jetstream.StreamConfig{
		Name: historyStream, Subjects: []string{historyStream + ".>"}, MaxMsgsPerSubject: 1, MaxBytes: 1, Discard: jetstream.DiscardNew,
	}))
	a := start(t, s.URL(), options(command), consume(billing(succeed)))
	ok(testkit.Receive(t, a.replayingAll()))
	if left, warnings := b.stream("DEAD_LETTERS").State.Msgs, a.logs.FilterMessageSnippet("takes no claims").Len(); left != 0 || warnings != 1 {
		t.Errorf("%d letters are left, after %d warnings", left, warnings)
	}
}

func TestAUserWhoMayNotClaimLettersReplaysOnlyWithTheHistoryDisabled(t *testing.T) {
	t.Parallel()
	s := natstest.StartConfig(t, denying(historyStream+".>"))
	b, url := newBroker(t, "nats://admin:admin@"+s.Addr(), orders), "nats://app:app@"+s.Addr()
	b.storeLetters(2)
	var l ledger
	err := testkit.Receive(t, start(t, url, options(command), consume(billing(l.handle)), timers(awaitAnswers)).replayingAll())
	if wantError(t, err, "lacks the right", "QUEUE_DISABLE_HISTORY"); len(l.order) > 0 {
		t.Errorf("%v ran unclaimed", l.order)
	}
	alone := options(func(o *fxqueue.Options) { o.DisableConsumers, o.DisableHistory = true, true })
	ok(testkit.Receive(t, start(t, url, alone, consume(billing(l.handle))).replayingAll()))
	l.await(t, 2)
}
