package fxqueue_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// briefAccount is for a stop that is to fail, and so need not ask the server for long.
var briefAccount = timers(func(t *fxqueue.Timers) { t.Consume.Feed.Account = 300 * time.Millisecond })

// patientAccount is for a stop that is to succeed, however busy the machine.
func patientAccount(t *fxqueue.Timers) {
	t.Consume.Feed.Account, t.Consume.Feed.Overdue = testkit.Patience, 200*time.Millisecond
}

func quickReconnect(o *fxqueue.Options) {
	o.Connect = []nats.Option{nats.ReconnectWait(10 * time.Millisecond), nats.ReconnectJitter(0, 0)}
}

func (b *broker) awaitPull() {
	b.t.Helper()
	testkit.Until(b.t, "a pull is open", func() bool { return b.info().NumWaiting > 0 })
}

func TestAStopSoonAfterACutLinkSucceedsIfNothingIsStranded(t *testing.T) {
	t.Parallel()
	for _, with := range []string{"nothing", "a message that waits for a retry", "a busy replica"} {
		t.Run("with "+with, func(t *testing.T) {
			s, b := setup(t)
			proxy := natstest.NewProxy(t, s.Addr())
			c := billing(func(context.Context, *fxqueue.Message) error { return fxqueue.RetryAfter(errDeclined, time.Hour) })
			c.Config.AckWait = time.Hour
			a := start(t, proxy.URL(), consume(c), options(quickReconnect), timers(patientAccount), deadline(testkit.Patience))
			if with == "a message that waits for a retry" {
				b.send(1)
				a.awaitLog("will be retried")
			}
			b.awaitPull()
			proxy.Down()
			stopped := a.stopping()
			a.awaitLog("disconnected")
			testkit.Until(t, "the pull has ended on the server", func() bool { return b.info().NumWaiting == 0 })
			if with != "a busy replica" {
				proxy.Heal()
				ok(testkit.Receive(t, stopped))
				return
			}
			b.send(2)
			other := must(b.Consumer(t.Context(), "ORDERS", "billing"))
			first := must(other.Next(jetstream.FetchMaxWait(testkit.Patience)))
			proxy.Heal()
			// It always holds a message, so only the ack floor can clear us.
			for held := first; ; time.Sleep(20 * time.Millisecond) {
				select {
				case err := <-stopped:
					ok(err)
					return
				default:
				}
				b.send(1)
				next := must(other.Next(jetstream.FetchMaxWait(testkit.Patience)))
				ok(held.Ack())
				held = next
			}
		})
	}
}

func TestAMessageThatWasStrandedBeforeTheStopFailsItUntilAckWait(t *testing.T) {
	t.Parallel()
	for _, ackWait := range []time.Duration{time.Hour, time.Second} {
		t.Run(fmt.Sprint("AckWait ", ackWait), func(t *testing.T) {
			s, b := setup(t)
			proxy := natstest.NewProxy(t, s.Addr())
			c := billing(succeed)
			c.Config.AckWait = ackWait
			a := start(t, proxy.URL(), consume(c), options(quickReconnect), timers(func(t *fxqueue.Timers) {
				t.Consume.Feed.Account, t.Consume.Feed.Overdue, t.Consume.Feed.Expiry = 1500*time.Millisecond, 100*time.Millisecond, time.Second
			}))
			strand(a, b, proxy)
			ok(a.client.Pause("ORDERS", "billing"))
			proxy.Heal()
			a.awaitLog("reconnected")
			if err := a.Stop(context.Background()); ackWait == time.Hour {
				wantError(t, err, `consumer "billing"`, "answer to a pull did not arrive", "wait for AckWait")
			} else {
				ok(err)
			}
		})
	}
}

// strand loses a delivery with its link, and returns once the app has given up on that pull. The link stays down.
func strand(a *app, b *broker, proxy *natstest.Proxy) {
	for lost := false; !lost; {
		proxy.Heal()
		b.awaitPull()
		proxy.LoseReplies()
		b.send(1)
		info := b.info()
		for ; info.NumAckPending == 0 && info.NumWaiting > 0; info = b.info() {
			time.Sleep(time.Millisecond)
		}
		proxy.Down()
		if lost = info.NumAckPending > 0; !lost { // the pull expired first
			ok(must(b.Stream(a.t.Context(), "ORDERS")).Purge(a.t.Context()))
		}
	}
	a.awaitState(fxqueue.StateFailing)
}

func TestAStopThatCannotAskTheServerAboutALostPullSaysSo(t *testing.T) {
	s, b := setup(t)
	proxy := natstest.NewProxy(t, s.Addr())
	c := billing(succeed)
	c.Config.AckWait = time.Hour
	a := start(t, proxy.URL(), consume(c), options(quickReconnect), deadline(time.Second), briefAccount)
	strand(a, b, proxy)
	wantError(t, a.Stop(context.Background()), "could not be asked")
}

// A new leader ends its predecessor's pulls, and cannot say what they were sent.
func TestAStopAsksAboutAPullThatAnElectionEnded(t *testing.T) {
	s, b := setup(t)
	c := billing(succeed)
	c.Config.AckWait = time.Hour
	start(t, s.URL(), consume(c)).stop()
	// This pull is the older, and so takes the message that stands for a lost one.
	taken := must(must(b.Consumer(t.Context(), "ORDERS", "billing")).Fetch(1, jetstream.FetchMaxWait(testkit.Patience)))
	pulls := must(b.Conn().SubscribeSync("$JS.API.CONSUMER.MSG.NEXT.ORDERS.billing"))
	b.awaitPull()
	a := start(t, s.URL(), consume(c), timers(func(t *fxqueue.Timers) {
		t.Consume.Feed.Account, t.Consume.Feed.Expiry = 300*time.Millisecond, time.Hour
	}))
	pull := must(pulls.NextMsg(testkit.Patience))
	b.send(1)
	testkit.Receive(t, taken.Messages())
	stopped := a.stopping()
	ok(pull.RespondMsg(&nats.Msg{Header: nats.Header{"Status": {"409"}, "Description": {"Leadership Change"}}}))
	wantError(t, testkit.Receive(t, stopped), "change of the consumer's leader", "wait for AckWait")
}

// Each round stops the only replica within two seconds of a real fault, under traffic, and compares the exit with the server.
func TestTheExitAgreesWithTheServerAfterAFault(t *testing.T) {
	t.Parallel()
	faults := []string{"restart", "step-down"}
	if testkit.Soak() {
		faults = append(faults, "cut link", "node loss") // which can take twenty seconds
	}
	for _, fault := range faults {
		t.Run(fault, func(t *testing.T) {
			var servers natstest.Cluster
			var b *broker
			if fault == "cut link" || fault == "restart" {
				s, one := setup(t)
				servers, b = natstest.Cluster{s}, one
			} else {
				servers, b = setupCluster(t)
			}
			var l ledger
			c := billing(l.taking(2 * time.Millisecond))
			c.Workers, c.Config.AckWait = 4, time.Hour
			start(t, servers.URL(), consume(c), options(tolerant)).stop()
			leader, through := servers[0], servers[0]
			if len(servers) > 1 {
				var followers natstest.Cluster
				leader, followers = roles(servers, b)
				through = followers[0]
			}
			proxy := natstest.NewProxy(t, through.Addr())
			a := start(t, proxy.URL(), consume(c), deadline(10*time.Second), timers(func(t *fxqueue.Timers) {
				*t = fxqueue.DefaultTimers()
				t.Consume.Feed.MaxWait = time.Hour // an election can lose a hand-back that is not yet replicated
				if !testkit.Soak() {
					t.Consume.Feed.Account = 2 * time.Second
				}
			}))
			stopTraffic := traffic(t, through.URL(), b)
			l.await(t, 30)
			switch fault {
			case "cut link":
				proxy.Cut()
			case "restart":
				leader.Restart()
			case "step-down":
				b.stepDown("CONSUMER.LEADER.STEPDOWN.ORDERS.billing")
			case "node loss":
				leader.Crash()
			}
			time.Sleep(rand.N(2 * time.Second))
			err := a.Stop(context.Background())
			stopTraffic()

			next := start(t, through.URL(), consume(c), options(tolerant))
			last := strconv.Itoa(b.sent)
			b.send(1) // the server delivers all that is due before this one
			testkit.Until(t, "the rest is handled", func() bool { l.mu.Lock(); defer l.mu.Unlock(); return l.times[last] > 0 })
			next.stop()
			// Not NumAckPending: a new leader on 2.10 can go on counting a message whose ack it has stored.
			info := b.info()
			handled, _ := l.count()
			stranded := b.sent - handled
			// A stop may fail with nothing stranded, as when a new leader has to deliver a handled message again.
			if err == nil && (stranded > 0 || info.AckFloor.Stream < info.Delivered.Stream) {
				t.Errorf("the stop succeeded with %d messages stranded, and the ack floor at %d of %d", stranded, info.AckFloor.Stream, info.Delivered.Stream)
			}
			t.Logf("%s: %d stranded, and the stop says %v", fault, stranded, err)
		})
	}
}

// The server keeps a plain NAK only in its memory.
func TestAHandBackOutlivesARestartOfTheServer(t *testing.T) {
	s, b := setup(t)
	b.send(10)
	var l ledger
	g := newGate(t)
	c := billing(g.then(l.handle))
	c.Config.AckWait = time.Hour
	a := start(t, s.URL(), consume(c))
	testkit.Receive(t, g.entered)
	testkit.Until(t, "the rest are buffered", func() bool { a.client.AssumeFastHandlers(); return b.info().NumAckPending == b.sent })
	ok(a.client.Pause("ORDERS", "billing"))
	g.open()
	a.stop()
	if handled, _ := l.count(); handled != 1 {
		t.Fatalf("%d were handled before the restart", handled)
	}

	s.Restart()
	start(t, s.URL(), consume(c), options(tolerant), longPulls())
	l.wantOnce(t, b)
	l.wantInOrder(t)
}
