package fxqueue_test

import (
	"context"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// hasty reconnects at once, and gives up on a silent link in under two seconds.
func hasty(o *fxqueue.Options) {
	o.Connect = []nats.Option{nats.ReconnectWait(time.Millisecond), nats.ReconnectJitter(0, 0), nats.PingInterval(500 * time.Millisecond)}
}

var faults = map[string]func(*natstest.Proxy){
	"cut": (*natstest.Proxy).Down, "black hole": (*natstest.Proxy).BlackHole, "replies lost": (*natstest.Proxy).LoseReplies,
}

func TestConsumingResumesAfterTheBrokerWasAway(t *testing.T) {
	s, b := setup(t)
	var l ledger
	tries := make(chan struct{}, 1)
	a := start(t, s.URL(), consume(billing(l.handle)), options(func(o *fxqueue.Options) {
		o.Connect = []nats.Option{nats.ReconnectWait(time.Millisecond), nats.ReconnectJitter(0, 0), nats.ReconnectErrHandler(func(*nats.Conn, error) {
			select {
			case tries <- struct{}{}:
			default:
			}
		})}
	}))
	b.send(10)
	l.wantOnce(t, b)
	a.awaitReady(true)

	s.Stop()
	a.awaitReady(false)
	for range 600 { // as many as in five minutes at the default pace
		testkit.Receive(t, tries)
	}
	if code := a.probe("live").Code; code != http.StatusOK {
		t.Errorf("liveness is %d in an outage", code)
	}
	s.Restart()
	b.send(10)
	l.wantOnce(t, b)
	a.awaitReady(true)
	a.stop()
}

func TestAnOptionalCheckShowsAnOutageAndStaysReady(t *testing.T) {
	s, _ := setup(t)
	c := billing(succeed)
	c.Config.AckWait = time.Second // the server may take a pull as it shuts down, which is a doubt for that long
	a := start(t, s.URL(), consume(c), options(func(o *fxqueue.Options) { o.OptionalCheck = true }))
	testkit.Until(t, "the check is up", func() bool { return strings.Contains(a.probe("ready").Body.String(), `"up"`) })
	// The history is opened after the start. A request of its that met the outage would be buffered, and fail the stop.
	testkit.Until(t, "the history is made", func() bool { return a.logs.FilterField(zap.String("stream", "DEAD_LETTERS_HISTORY")).Len() > 0 })
	s.Stop()
	testkit.Until(t, "the check is down", func() bool { return strings.Contains(a.probe("ready").Body.String(), `"down"`) })
	if code := a.probe("ready").Code; code != http.StatusOK {
		t.Errorf("readiness is %d", code)
	}
	a.awaitLog("disconnected") // the check can fail sooner, on the server's goodbye
	testkit.Until(t, "no pull is open", func() bool { return a.client.Consumers()[0].State == fxqueue.StateFailing })
	a.stop() // nothing is unconfirmed, so it is clean
}

func TestTheDefaultsNoticeADeadLink(t *testing.T) {
	if !testkit.Soak() {
		t.Skip("takes 30 s; set SOAK=1")
	}
	s, _ := setup(t)
	proxy := natstest.NewProxy(t, s.Addr())
	a := start(t, proxy.URL())
	proxy.BlackHole()
	proxy.Heal()
	began := time.Now()
	if a.awaitLog("reconnected"); time.Since(began) > 40*time.Second {
		t.Errorf("it took %v", time.Since(began))
	}
}

func TestABrokenLinkInMidBatchLosesAndRepeatsNothing(t *testing.T) {
	t.Parallel()
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			s, b := setup(t)
			b.send(400)
			proxy := natstest.NewProxy(t, s.Addr())
			var l ledger
			c := billing(l.taking(5 * time.Millisecond))
			c.Workers, c.Config.AckWait = 2, time.Second // the server redelivers what we could not ack
			a := start(t, proxy.URL(), consume(c), options(func(o *fxqueue.Options) {
				hasty(o)
				o.Connect = append(o.Connect, nats.PingInterval(time.Hour))
			}))
			l.await(t, 50)
			fault(proxy)
			// This stands in for short pings, which on a busy machine would end the healed links too.
			if err := a.client.Conn().FlushTimeout(2 * c.Config.AckWait); err == nil {
				t.Fatal("the link still works")
			}
			proxy.Cut()
			a.awaitLog("disconnected")
			proxy.Heal()
			l.await(t, b.sent)
			b.awaitSettled()
			a.stop()
			l.wantOnce(t, b)
		})
	}
}

func TestARedeliveryOfAMessageInHandIsNotHandledAgain(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	proxy := natstest.NewProxy(t, s.Addr())
	var l ledger
	g := newGate(t)
	c := billing(g.then(l.handle))
	c.Workers = 2
	a := start(t, proxy.URL(), consume(c))
	testkit.Receive(t, g.entered)
	// This is what an expired AckWait does.
	if err := b.Conn().Publish("$JS.ACK.ORDERS.billing.1.1.1.0.0", []byte("-NAK")); err != nil {
		t.Fatal(err)
	}
	testkit.Until(t, "it is delivered again", func() bool { return b.info().Delivered.Consumer == 2 })
	b.send(1)
	if next := testkit.Receive(t, g.entered); next.Sequence != 2 {
		t.Errorf("the second worker got message %d", next.Sequence)
	}
	g.open()
	a.stop()
	l.wantOnce(t, b)
}

func TestABrokenLinkInMidStop(t *testing.T) {
	t.Parallel()
	for name, fault := range faults {
		begin := func(t *testing.T, work time.Duration) (*natstest.Server, *broker, *natstest.Proxy, *app, <-chan error) {
			s, b := setup(t)
			b.send(3)
			proxy := natstest.NewProxy(t, s.Addr())
			g := newGate(t)
			c := billing(g.then(succeed))
			c.Workers, c.Config.AckWait = 3, 2*time.Second
			a := start(t, proxy.URL(), consume(c), deadline(work), options(hasty), subscribe(quotes(succeed)))
			for range 3 {
				testkit.Receive(t, g.entered)
			}
			fault(proxy)
			stopped := a.stopping()
			must(a.client.PublishAsync(t.Context(), fxqueue.Outgoing{Subject: "orders.late", Data: []byte("late")}))
			g.open()
			return s, b, proxy, a, stopped
		}

		t.Run(name+" that heals is waited for", func(t *testing.T) {
			_, b, proxy, a, stopped := begin(t, testkit.Patience)
			a.awaitLog("disconnected")
			proxy.Heal()
			if err := testkit.Receive(t, stopped); err != nil {
				t.Fatal(err)
			}
			if info := b.info(); info.AckFloor.Stream != 3 || b.stream("ORDERS").State.Msgs != 4 {
				t.Errorf("%d of 3 acked, %d of 4 stored", info.AckFloor.Stream, b.stream("ORDERS").State.Msgs)
			}
		})
		t.Run(name+" that stays is reported on time", func(t *testing.T) {
			s, b, _, a, stopped := begin(t, time.Second)
			wantError(t, testkit.Receive(t, stopped), "did not confirm 3 acks", "1 publishes")
			for _, hook := range a.report().Hooks {
				if hook.Abandoned {
					t.Errorf("%s missed its deadline", hook.Name)
				}
			}
			start(t, s.URL(), consume(billing(succeed)))
			b.awaitSettled()
		})
	}
}

func TestRealProcesses(t *testing.T) {
	t.Parallel()
	bin := testkit.Build(t, "./testdata/worker")

	t.Run("SIGKILL loses nothing", func(t *testing.T) {
		s, b := setup(t)
		b.send(50)
		// Kubernetes injects NATS_PORT for a Service named nats.
		worker := testkit.Start(t, bin, "NATS_URL="+s.URL(), "NATS_PORT=tcp://"+natstest.NewProxy(t, "").Addr())
		worker.Await("holding 9")
		worker.Signal(os.Kill)
		worker.Wait()
		var l ledger
		for line := range strings.Lines(worker.Output()) {
			if data, found := strings.CutPrefix(strings.TrimSpace(line), "handled "); found {
				ok(l.handle(t.Context(), &fxqueue.Message{Data: []byte(data)}))
			}
		}
		start(t, s.URL(), consume(billing(l.handle)))
		l.await(t, b.sent)
		b.awaitSettled()
	})
	t.Run("SIGTERM in an outage exits non-zero", func(t *testing.T) {
		s, b := setup(t)
		b.send(10)
		worker := testkit.Start(t, bin, "NATS_URL="+s.URL(), "DRAIN_TIMEOUT=8s", "DRAIN_RESERVE=6s", "DRAIN_DELAY=0s")
		worker.Await("holding 9")
		s.Crash()
		worker.Signal(syscall.SIGTERM)
		if worker.Await("acks, whose messages will be delivered again"); worker.Wait() != 1 {
			t.Errorf("exit code %d", worker.Wait())
		}
	})
}

func TestAVanishedConsumerIsMadeAgain(t *testing.T) {
	s, b := setup(t)
	var l ledger
	a := start(t, s.URL(), consume(billing(l.handle)))
	ok(b.DeleteConsumer(t.Context(), "ORDERS", "billing"))
	b.send(10)
	l.wantOnce(t, b)
	a.awaitLog("consuming was interrupted")
	a.awaitReady(true)
}

func TestWhatWeMayNotMakeShowsInHealthUntilItIsBack(t *testing.T) {
	s, b := setup(t)
	config := jetstream.ConsumerConfig{Durable: "billing"}
	must(b.CreateConsumer(t.Context(), "ORDERS", config))
	var l ledger
	c := billing(l.handle)
	c.MustExist = true
	a := start(t, s.URL(), consume(c))
	for want, remove := range map[string]func() error{
		"consumer not found": func() error { return b.DeleteConsumer(t.Context(), "ORDERS", "billing") },
		"stream not found":   func() error { return b.DeleteStream(t.Context(), "ORDERS") },
	} {
		a.awaitReady(true)
		ok(remove())
		a.awaitReady(false)
		testkit.Until(t, "the log says "+want, func() bool {
			for _, entry := range a.logs.FilterMessage("consuming was interrupted").All() {
				if strings.Contains(entry.ContextMap()["error"].(string), want) {
					return true
				}
			}
			return false
		})
		must(b.CreateStream(t.Context(), orders))
		must(b.CreateConsumer(t.Context(), "ORDERS", config))
	}
	b.send(5)
	l.wantOnce(t, b)
	a.awaitReady(true)
}

func TestAVanishedStreamIsMadeAgainForAPublisher(t *testing.T) {
	s, b := setup(t)
	a := start(t, s.URL(), declare(fxqueue.Stream{Config: orders}))
	ok(b.DeleteStream(t.Context(), "ORDERS"))
	a.awaitLog("made a missing stream")
	must(a.client.Publish(t.Context(), order))
}

func TestAnAckForAVanishedStreamSettlesNothingInTheNewOne(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	g := newGate(t)
	a := start(t, s.URL(), declare(fxqueue.Stream{Config: orders}), consume(billing(g.then(succeed))))
	testkit.Receive(t, g.entered)
	ok(b.DeleteStream(t.Context(), "ORDERS"))
	a.awaitLog("the consumer was deleted")
	b.info() // waits until the app has made it again

	// Another replica takes the new message with the same sequence.
	b.send(1)
	must(must(b.Consumer(t.Context(), "ORDERS", "billing")).Next(jetstream.FetchMaxWait(testkit.Patience)))
	g.open()
	if a.stop(); b.info().NumAckPending != 1 {
		t.Error("the other replica's message was acked")
	}
}

func TestAConnectionClosedForGoodStopsTheApp(t *testing.T) {
	s, _ := setup(t)
	a := start(t, s.URL(), consume(billing(succeed)), subscribe(quotes(succeed)))
	a.client.Conn().Close()
	testkit.Receive(t, a.seq.Draining())
	wantError(t, a.Stop(context.Background()), "closed for good", s.Addr())
}
