package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// flakyStore is a dependency that a test can take down.
type flakyStore struct {
	down     atomic.Bool
	failures atomic.Int64 // of handlers
}

func (d *flakyStore) ping(context.Context) error {
	if d.down.Load() {
		return errors.New("connection refused")
	}
	return nil
}

func (d *flakyStore) check(interval time.Duration) fx.Option {
	return fx.Provide(fxhealth.AsCheck(func() fxhealth.Check {
		return fxhealth.Check{Name: "db", Run: d.ping, Interval: interval, FailureThreshold: 3}
	}))
}

// consumer makes a dead letter of the first failure that counts.
func (d *flakyStore) consumer(next handler) fxqueue.Consumer {
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if err := d.ping(ctx); err != nil {
			d.failures.Add(1)
			return err
		}
		return next(ctx, m)
	})
	c.Needs, c.Workers, c.MaxAttempts, c.Config.AckWait = []string{"db"}, 4, 1, time.Hour
	return c
}

func TestAnOutageWithDeploysMakesNoDeadLetter(t *testing.T) {
	s, b := setup(t)
	var db flakyStore
	var l ledger
	run := func() *app { return start(t, s.URL(), consume(db.consumer(l.handle)), db.check(20*time.Millisecond)) }
	a := run()
	b.send(50)
	l.wantOnce(t, b)

	db.down.Store(true)
	b.send(300)
	for range 3 {
		if status := a.awaitState(fxqueue.StatePaused); !strings.Contains(status.Reason, `"db"`) {
			t.Errorf("%+v", status)
		}
		a.stop()
		failures := db.failures.Load()
		a = run()
		if a.awaitState(fxqueue.StatePaused); db.failures.Load() != failures {
			t.Error("a replica that started in the outage took messages")
		}
	}
	db.down.Store(false)
	l.wantOnce(t, b)
	a.awaitState(fxqueue.StateConsuming)
}

func TestFailuresBeforeTheCheckIsDownCostNoAttempt(t *testing.T) {
	s, b := setup(t)
	var db flakyStore
	var l ledger
	// The check's own schedule never notices the outage.
	a := start(t, s.URL(), consume(db.consumer(l.handle)), db.check(time.Hour))
	a.awaitState(fxqueue.StateConsuming)
	db.down.Store(true)
	b.send(300)
	a.awaitState(fxqueue.StatePaused)
	a.awaitReady(true)
	db.down.Store(false)
	l.wantOnce(t, b)
	a.wantLoggedOnce("paused consuming")
}

func TestABadMessageStillFailsWhileItsNeedsAreUp(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	var db flakyStore
	start(t, s.URL(), consume(db.consumer(func(context.Context, *fxqueue.Message) error { return errDeclined })), db.check(time.Hour)).
		awaitLog("dead letter")
}

func TestAFailureIsExcusedByAnOutageThatIsOverOrAStop(t *testing.T) {
	t.Parallel()
	for _, during := range []string{"outage", "stop"} {
		t.Run(during, func(t *testing.T) {
			s, b := setup(t)
			b.send(1)
			var db flakyStore
			var l ledger
			g := newGate(t)
			c := db.consumer(func(ctx context.Context, m *fxqueue.Message) error {
				if m.Deliveries == 1 {
					return errors.Join(g.then(succeed)(ctx, m), errDeclined)
				}
				return l.handle(ctx, m)
			})
			a := start(t, s.URL(), consume(c), db.check(20*time.Millisecond))
			testkit.Receive(t, g.entered)
			if during == "outage" {
				db.down.Store(true)
				a.awaitState(fxqueue.StatePaused)
				db.down.Store(false)
				a.awaitState(fxqueue.StateConsuming)
				g.open()
			} else {
				stopped := a.stopping()
				g.open()
				ok(testkit.Receive(t, stopped))
				start(t, s.URL(), consume(c), db.check(time.Hour))
			}
			l.wantOnce(t, b)
		})
	}
}

func TestANeedThatNoCheckMeetsFailsTheStart(t *testing.T) {
	s, _ := setup(t)
	var db flakyStore
	c := db.consumer(succeed)
	c.Needs = []string{"db", "DB"}
	wantError(t, newApp(t, s.URL(), consume(c), db.check(time.Hour)).Start(t.Context()), `Consumer.Needs has "DB"`, `["db" "nats"]`)

	bare := fx.New(fx.NopLogger, fx.Supply(zap.NewNop()), fxdrain.Module, fxqueue.Module, draintest.Option, consume(c), options(func(o *fxqueue.Options) { o.URL = s.URL() }))
	wantError(t, bare.Start(t.Context()), "add fxhealth.Module")
}

func TestAPausedConsumerHoldsNothing(t *testing.T) {
	s, b := setup(t)
	var l ledger
	a, step := hoarder(t, s.URL(), b, &l)
	ok(a.client.Pause("ORDERS", "billing"))
	step <- struct{}{}
	a.awaitState(fxqueue.StatePaused)
	start(t, s.URL(), consume(billing(l.handle)))
	l.wantOnce(t, b)
	if report := a.stop(); report.Tallies["messages"] != (fxdrain.Tally{}) {
		t.Errorf("its stop reports %+v", report.Tallies["messages"])
	}
	if err := a.client.Pause("ORDERS", "biling"); !errors.Is(err, fxqueue.ErrUnknownConsumer) {
		t.Errorf("a mistyped name gave %v", err)
	}
}

func TestOneWorkerKeepsItsOrderThroughAPause(t *testing.T) {
	s, b := setup(t)
	b.send(1500)
	var l ledger
	g := newGate(t)
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence == 1000 {
			return g.then(l.handle)(ctx, m)
		}
		return l.handle(ctx, m)
	})
	// Pulls end at a message that does not fit, which the server moves to the back if it is a redelivery.
	c.Config.MaxRequestMaxBytes, c.Config.AckWait = 500, time.Hour
	a := start(t, s.URL(), consume(c), longPulls())
	naks := must(b.Conn().SubscribeSync("$JS.EVENT.ADVISORY.CONSUMER.MSG_NAKED.>"))
	testkit.Receive(t, g.entered)
	testkit.Until(t, "more are buffered", func() bool { a.client.AssumeFastHandlers(); return b.info().Delivered.Stream > 1010 })
	ok(a.client.Pause("ORDERS", "billing"))
	g.open()
	must(naks.NextMsg(testkit.Patience))
	ok(a.client.Resume("ORDERS", "billing"))
	l.wantOnce(t, b)
	l.wantInOrder(t)
}

func TestOneConstructorProvidesSeveralConsumers(t *testing.T) {
	s, b := setup(t)
	b.send(3)
	handled := make([]ledger, 3)
	a := start(t, s.URL(), consume(billing(succeed)), fx.Provide(fxqueue.AsConsumers(func() (all []fxqueue.Consumer) {
		for i := range handled {
			all = append(all, fxqueue.Consumer{Stream: "ORDERS", Name: fmt.Sprint("part-", i), Handle: handled[i].handle})
		}
		return all
	})))
	for i := range handled {
		handled[i].await(t, b.sent)
	}
	if got := a.client.Consumers(); len(got) != 4 || got[0].Name != "billing" || got[3].Name != "part-2" {
		t.Errorf("%+v", got)
	}
	wantError(t, newApp(t, s.URL(), fx.Provide(fxqueue.AsConsumers(func() fxqueue.Consumer { return billing(succeed) }))).Err(), "fxqueue.AsConsumers needs")
}

func TestAClientThatDoesNotConsume(t *testing.T) {
	s, b := setup(t)
	a := start(t, s.URL(), consume(billing(succeed)), subscribe(quotes(succeed)), options(func(o *fxqueue.Options) { o.DisableConsumers = true }))
	must(a.client.Publish(t.Context(), order))
	a.awaitState(fxqueue.StateDisabled)
	a.awaitReady(true)
	_, err := b.Conn().Request("quotes.tea", nil, testkit.Patience)
	wantError(t, err, "no responders")
	if n := b.stream("ORDERS").State.Consumers; n != 0 {
		t.Errorf("it made %d durables", n)
	}
	a.stop()
}
