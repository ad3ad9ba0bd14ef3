package fxqueue_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/stacks"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// awaitState waits until both the ready probe and the Client show billing in a state.
func (a *app) awaitState(want fxqueue.ConsumerState) (status fxqueue.ConsumerStatus) {
	a.t.Helper()
	testkit.Until(a.t, "billing is "+string(want), func() bool {
		status = a.client.Consumers()[0]
		return status.State == want && strings.Contains(a.probe("ready").Body.String(), fmt.Sprintf(`"consumer ORDERS/billing":%q`, want))
	})
	return status
}

func (a *app) wantLoggedOnce(text string) {
	a.t.Helper()
	a.awaitLog(text)
	if n := a.logs.FilterMessageSnippet(text).Len(); n != 1 {
		a.t.Errorf("%q was logged %d times", text, n)
	}
}

func TestAStallOfAllReplicasIsNamedAndLeavesThemReady(t *testing.T) {
	s, b := setup(t)
	onServer := jetstream.ConsumerConfig{Durable: "billing", MaxAckPending: 3}
	must(b.CreateConsumer(t.Context(), "ORDERS", onServer))
	b.send(10)
	var l ledger
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence <= 3 {
			return errDeclined
		}
		return l.handle(ctx, m)
	})
	c.RetryDelay = time.Hour
	a := start(t, s.URL(), consume(c))
	status := a.awaitState(fxqueue.StateStalled)
	if !strings.Contains(status.Reason, "MaxAckPending") || status.Lag != 7 || status.PendingAcks != 3 || a.probe("ready").Code != http.StatusOK {
		t.Errorf("%+v, and readiness is %d", status, a.probe("ready").Code)
	}
	onServer.MaxAckPending = 100
	must(b.UpdateConsumer(t.Context(), "ORDERS", onServer))
	l.await(t, 7)
	a.awaitState(fxqueue.StateConsuming)
	a.wantLoggedOnce("stalled")
}

func hangInATest(g *gate) handler {
	return func(ctx context.Context, m *fxqueue.Message) error { return g.then(succeed)(ctx, m) }
}

func wantStack(t *testing.T, fields map[string]any) {
	t.Helper()
	if logged := fmt.Sprint(fields["stacks"]); !strings.Contains(logged, "health_test.go") {
		t.Errorf("the handler is not among the stacks: %.500s", logged)
	}
}

// hangers are the two kinds of thing with workers. Each has two, and is given n messages.
var hangers = map[string]struct {
	option func(handler, time.Duration) fx.Option
	send   func(b *broker, a *app, n int)
}{
	"consumer": {func(handle handler, timeout time.Duration) fx.Option {
		c := billing(handle)
		c.Workers, c.Timeout = 2, timeout
		return consume(c)
	}, func(b *broker, _ *app, n int) { b.send(n) }},
	"subscription": {func(handle handler, timeout time.Duration) fx.Option {
		sub := quotes(handle)
		sub.Workers, sub.Timeout = 2, timeout
		return subscribe(sub)
	}, (*broker).shout},
}

func TestEveryWorkerHung(t *testing.T) {
	t.Parallel()
	for name, kind := range hangers {
		t.Run(name+" fails readiness", func(t *testing.T) {
			s, b := setup(t)
			g := newGate(t)
			a := start(t, s.URL(), kind.option(hangInATest(g), time.Millisecond), options(func(o *fxqueue.Options) { o.ExitWhenHung = false }))
			kind.send(b, a, 1)
			wantStack(t, a.awaitLog("ignoring their timeout"))
			if !a.probes.Recheck(t.Context(), "nats") {
				t.Error("one hung worker of two fails the check")
			}
			kind.send(b, a, 1)
			a.awaitReady(false)
			if code := a.probe("live").Code; code != http.StatusOK {
				t.Errorf("liveness is %d", code)
			}
			g.open()
			a.awaitReady(true)
			a.stop()
		})
		t.Run(name+" stops the app by default", func(t *testing.T) {
			s, b := setup(t)
			g := newGate(t)
			a := start(t, s.URL(), kind.option(hangInATest(g), time.Millisecond))
			kind.send(b, a, 2)
			testkit.Receive(t, a.seq.Draining())
			g.open()
			wantError(t, a.Stop(context.Background()), name, "every worker is stuck")
		})
	}
}

// It is not parallel: reading stacks pauses the program, for longer with every other test's goroutines.
func TestAnAbandonedHandlerIsNamedAndCountedOnce(t *testing.T) {
	for name, kind := range hangers {
		t.Run(name, func(t *testing.T) {
			s, b := alone(t)
			g, worker := newGate(t), make(chan stacks.ID, 1)
			hang := func(ctx context.Context, m *fxqueue.Message) error {
				worker <- stacks.Current()
				return hangInATest(g)(ctx, m)
			}
			// The log of the stacks is slow: it returns only once the next hook runs.
			slowLog := fx.Decorate(func(log *zap.Logger) *zap.Logger {
				return log.WithOptions(zap.Hooks(func(e zapcore.Entry) error {
					if strings.Contains(e.Message, "abandoned handlers") {
						<-g.opened
					}
					return nil
				}))
			})
			var a *app
			a = start(t, s.URL(), kind.option(hang, -1), deadline(100*time.Millisecond), slowLog, fx.Invoke(func(lc fx.Lifecycle, _ *fxqueue.Client) {
				// This runs after the workers were given up on, and before the report.
				lc.Append(fx.StopHook(func() {
					a.awaitLog("abandoned handlers")
					g.open()
					id := <-worker
					testkit.Until(t, "the worker has finished", func() bool { return stacks.Of(id).Equals(zap.Skip()) })
				}))
			}))
			kind.send(b, a, 1)
			testkit.Receive(t, g.entered)
			wantError(t, a.Stop(context.Background()), "did not finish in time")
			if got := a.report().Tallies["messages"]; got != (fxdrain.Tally{Abandoned: 1}) {
				t.Errorf("one message is reported as %+v", got)
			}
			wantStack(t, a.awaitLog("abandoned handlers"))
		})
	}
}

// denying is the configuration of a user who has every right but these.
func denying(subject string) string {
	return fmt.Sprintf(`authorization { users = [{user: admin, password: admin}, {user: app, password: app, permissions: {publish: {deny: [%q]}}}] }`, subject)
}

func TestAMissingRightFailsReadinessAndIsNamedOnce(t *testing.T) {
	t.Parallel()
	for _, right := range []string{everyAck, "$JS.API.CONSUMER.MSG.NEXT.ORDERS.billing"} {
		t.Run(right, func(t *testing.T) {
			t.Parallel()
			s := natstest.StartConfig(t, denying(right))
			b := newBroker(t, "nats://admin:admin@"+s.Addr(), orders)
			b.send(200)
			var l ledger
			var v violations
			c := billing(l.handle)
			c.Config.AckWait = time.Second
			a := start(t, "nats://app:app@"+s.Addr(), consume(c), options(v.count))
			if status := a.awaitState(fxqueue.StateFailing); !strings.Contains(status.Reason, right) {
				t.Errorf("%+v", status)
			}
			a.awaitReady(false)
			a.awaitLog("interrupted")

			// Nothing is tried again, not even while every message in hand runs out its AckWait.
			// The buffer is handed back once, and that is denied too, whenever the open pull ends.
			testkit.Until(t, "an AckWait passes with no denial", func() bool {
				before := v.Load()
				b.awaitAckWait(c.Config.AckWait)
				return v.Load() == before
			})
			a.wantLoggedOnce("interrupted")
			a.wantNoLog("NATS denied")

			s.Reload(denying("nothing"))
			ok(a.client.Conn().ForceReconnect()) // or else it takes a minute
			a.awaitReady(true)
			l.await(t, b.sent)
			b.awaitSettled()
			a.stop()
		})
	}
}

func TestADeniedSubscriptionFailsReadiness(t *testing.T) {
	url, _ := restrictedServer(t, &server.Permissions{Subscribe: &server.SubjectPermission{Allow: []string{"_INBOX.>"}}})
	a := start(t, url, subscribe(quotes(succeed)))
	wantError(t, fmt.Errorf("%v", a.awaitLog("gets no messages")["error"]), `subscribe to "quotes.*"`)
	a.awaitReady(false)
}

func TestSixConsumersStartWithTheLeastRights(t *testing.T) {
	url, b := restrictedServer(t, mayPublishOnly("$JS.API.CONSUMER.INFO.ORDERS.*", "$JS.API.CONSUMER.MSG.NEXT.ORDERS.*", everyAck, "DEAD_LETTERS.>"))
	b.send(20)
	handled := make([]ledger, 6)
	var all []fx.Option
	for i := range handled {
		c := billing(handled[i].handle)
		c.Name = fmt.Sprint("c", i)
		must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: c.Name}))
		all = append(all, consume(c))
	}
	a := start(t, url, all...)
	for i := range handled {
		handled[i].await(t, b.sent)
	}
	a.awaitReady(true)
	a.stop()

	// A durable that it may not make fails the start at once, and names the right.
	a = newApp(t, url, consume(billing(succeed)), options(new(violations).count))
	wantError(t, a.Start(t.Context()), `publish to "$JS.API.CONSUMER.CREATE.ORDERS.billing"`)
}
