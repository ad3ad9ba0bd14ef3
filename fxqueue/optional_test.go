package fxqueue_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

func optionalBroker(o *fxqueue.Options) {
	o.OptionalCheck, o.PublishTimeout = true, testkit.Patience
	o.Connect = []nats.Option{nats.ReconnectWait(10 * time.Millisecond), nats.ReconnectJitter(0, 0)}
}

// stoppedServer starts a parallel test with a server that is down.
func stoppedServer(t *testing.T) *natstest.Server {
	t.Parallel()
	s := natstest.Start(t)
	s.Stop()
	return s
}

func TestAnOptionalBrokerThatIsDownAtTheStartIsJoinedLater(t *testing.T) {
	s := stoppedServer(t)
	interest := orders
	interest.Retention = jetstream.InterestPolicy // which drops what comes before its consumer
	var l ledger
	a := start(t, s.URL(), options(optionalBroker), declare(fxqueue.Stream{Config: interest}), consume(billing(l.handle)), subscribe(quotes(succeed)))
	a.awaitReady(true)
	if state := a.client.Consumers()[0].State; state != fxqueue.StateStarting {
		t.Errorf("the consumer is %s", state)
	}
	async := must(a.client.PublishAsync(t.Context(), fxqueue.Outgoing{Subject: "orders.new", Data: []byte("async")}))
	sync := usercode.Go(func() error { _, err := a.client.Publish(t.Context(), order); return err })

	s.Restart()
	ok(errors.Join(testkit.Receive(t, async), testkit.Receive(t, sync)))
	l.await(t, 2)
	conn := natstest.Connect(t, s.URL()).Conn()
	testkit.Until(t, "the subscription answers, and the check is up", func() bool {
		_, err := conn.Request("quotes.tea", nil, testkit.Patience)
		status, _ := a.probes.Watch()
		return err == nil && status.Checks["nats"]
	})
	a.stop()
}

func TestAnAppWhoseOptionalBrokerNeverCameStopsCleanly(t *testing.T) {
	s := stoppedServer(t)
	a := start(t, s.URL(), options(optionalBroker), declare(fxqueue.Stream{Config: orders}), consume(billing(succeed)), subscribe(quotes(succeed)))
	if a.stop(); !a.client.Conn().IsClosed() {
		t.Error("the connection still dials")
	}
}

func TestAnOptionalBrokerWithoutJetStreamIsWaitedForInTheBackground(t *testing.T) {
	t.Parallel()
	a := start(t, natstest.Start(t).URL(), consume(billing(succeed)), options(func(o *fxqueue.Options) {
		optionalBroker(o)
		o.Domain, o.ConnectTimeout = "absent", 100*time.Millisecond
	}))
	a.awaitReady(true)
	a.wantLogged("check is down", "error", "NATS_JS_DOMAIN")
	a.stop()
}

func TestAMistakeEndsAnAppWithAnOptionalBrokerWheneverItShows(t *testing.T) {
	s := stoppedServer(t)
	late := start(t, s.URL(), options(optionalBroker), consume(billing(succeed)))
	s.Restart()
	testkit.Receive(t, late.seq.Draining())
	wantError(t, late.Stop(context.Background()), `consumer "billing"`, "fxqueue.AsStream")

	wantError(t, newApp(t, s.URL(), options(optionalBroker), consume(billing(succeed))).Start(t.Context()), `consumer "billing"`, "fxqueue.AsStream")
	locked := natstest.StartConfig(t, `authorization { token: "`+secret+`" }`)
	wantError(t, newApp(t, locked.URL(), options(optionalBroker)).Start(t.Context()), "refused our credentials")
}
