package fxqueue_test

import (
	"net/http"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

const pauseBilling, resumeBilling = "POST /consumers/ORDERS/billing/pause", "POST /consumers/ORDERS/billing/resume"

func TestAnOperatorsPauseHoldsForAllReplicasAndLasts(t *testing.T) {
	s, b := setup(t)
	b.needsVersion(2, 11)
	var l ledger
	c := billing(l.handle)
	c.Update = true // which writes the durable at each start
	first, second := start(t, s.URL(), consume(c)), start(t, s.URL(), consume(c))
	if got := first.console().call(pauseBilling, 200); got.Scope != "all" || got.State != "paused" || got.Note != "" {
		t.Fatalf("the pause answered %+v", got)
	}
	b.send(3)
	if status := second.awaitState(fxqueue.StatePaused); !strings.Contains(status.Reason, "all replicas") || second.probe("ready").Code != http.StatusOK {
		t.Errorf("the other replica is %+v, and its readiness %d", status, second.probe("ready").Code)
	}
	if errs := second.logs.FilterLevelExact(zap.ErrorLevel).All(); len(errs) > 0 {
		t.Errorf("a pause logged %v", errs)
	}
	first.stop()
	second.stop()

	s.Restart()
	third, fourth := start(t, s.URL(), consume(c)), start(t, s.URL(), consume(c))
	if status := third.client.Consumers()[0]; status.State != fxqueue.StatePaused || status.Lag != 3 {
		t.Fatalf("after a deploy and a restart of the broker it is %+v", status)
	}
	if got := fourth.console().call(resumeBilling, 200); got.Scope != "all" || got.State != "consuming" {
		t.Errorf("the resume answered %+v", got)
	}
	third.awaitState(fxqueue.StateConsuming)
	l.wantOnce(t, b)
}

func TestAPauseOutlivesTheDeletionOfItsDurable(t *testing.T) {
	s, b := setup(t)
	b.needsVersion(2, 11)
	a := start(t, s.URL(), consume(billing(succeed)))
	a.console().call(pauseBilling, 200)
	ok(b.DeleteConsumer(t.Context(), "ORDERS", "billing"))
	if !b.info().Paused {
		t.Error("the durable that was made again is not paused")
	}
}

func TestAPauseThatTheServerCannotMakeHoldsOnOneReplicaAndSaysSo(t *testing.T) {
	t.Parallel()
	const right = "$JS.API.CONSUMER.PAUSE.ORDERS.billing"
	s := natstest.StartConfig(t, denying(right))
	admin := "nats://admin:admin@" + s.Addr()
	b, why := newBroker(t, admin, orders), right
	if strings.HasPrefix(b.Conn().ConnectedServerVersion(), "2.10.") {
		why = "only from 2.11"
	}
	var l ledger
	a := start(t, "nats://app:app@"+s.Addr(), consume(billing(l.handle)), timers(awaitAnswers))
	if got := a.console().call(pauseBilling, 200); got.Scope != "replica" || got.State != "paused" || !strings.Contains(got.Note, why) {
		t.Fatalf("the pause answered %+v", got)
	}
	b.send(3)
	testkit.Until(t, "the messages wait", func() bool { status := a.client.Consumers()[0]; return int(status.Lag)+status.PendingAcks == 3 })
	if handled, _ := l.count(); handled > 0 {
		t.Errorf("%d were handled during the pause", handled)
	}
	if got := a.console().call(resumeBilling, 200); got.Scope != "replica" || got.State != "consuming" {
		t.Errorf("the resume answered %+v", got)
	}
	l.wantOnce(t, b)
	if why != right {
		return
	}

	// A process that consumes nothing can pause the others, and this user cannot undo that.
	start(t, admin, consume(billing(succeed)), options(func(o *fxqueue.Options) { o.DisableConsumers = true })).console().call(pauseBilling, 200)
	a.awaitState(fxqueue.StatePaused)
	if got := a.console().call(resumeBilling, 502); got.State != "paused" || !strings.Contains(got.Error, right) {
		t.Errorf("the resume answered %+v", got)
	}
}

func TestOnAClusterTheAnswerWaitsForThePause(t *testing.T) {
	cluster, b := setupCluster(t)
	b.needsVersion(2, 11)
	c := start(t, cluster.URL(), options(tolerant), consume(billing(succeed))).console()
	if paused, resumed := c.call(pauseBilling, 200), c.call(resumeBilling, 200); paused.Scope != "all" || paused.State != "paused" || resumed.State == "paused" {
		t.Errorf("the pause answered %+v, and the resume %+v", paused, resumed)
	}
}
