package fxqueue_test

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

const megabyte = 1_000_000

// sendLarge is send, with each number padded to size bytes.
func (b *broker) sendLarge(n, size int) {
	for range n {
		data := make([]byte, size)
		copy(data, strconv.Itoa(b.sent))
		ctx, cancel := context.WithTimeout(b.t.Context(), testkit.Patience)
		must(b.Publish(ctx, "orders.new", data))
		cancel()
		b.sent++
	}
}

// unpadded hands on the number that sendLarge padded.
func unpadded(next handler) handler {
	return func(ctx context.Context, m *fxqueue.Message) error {
		m.Data = []byte(strings.TrimRight(string(m.Data[:min(len(m.Data), 10)]), "\x00"))
		return next(ctx, m)
	}
}

func (a *app) wantNoLog(text string) {
	a.t.Helper()
	if logged := a.logs.FilterMessageSnippet(text).All(); len(logged) > 0 {
		a.t.Errorf("logged %d times: %s %v", len(logged), logged[0].Message, logged[0].ContextMap())
	}
}

// longPulls is for an app that must get handed-back messages in order. If a pull expires while the
// server loads one, the server puts it behind the others, and quickTimers make that likely on a busy machine.
func longPulls() fx.Option {
	return timers(func(t *fxqueue.Timers) { t.Consume.Feed.Expiry = 4 * time.Second })
}

func (l *ledger) wantInOrder(t *testing.T) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if !slices.IsSortedFunc(l.order, func(a, b string) int { return must(strconv.Atoi(a)) - must(strconv.Atoi(b)) }) {
		t.Errorf("handled in the order %v", l.order)
	}
}

func TestLargeMessagesDoNotOverfillTheLink(t *testing.T) {
	for name, tt := range map[string]struct{ consumers, workers, messages int }{
		"200 workers": {1, 200, 150}, "20 consumers": {20, 4, 2},
	} {
		t.Run(name, func(t *testing.T) {
			s, b := alone(t)
			if testkit.Soak() {
				tt.messages *= 2
			}
			b.sendLarge(tt.messages, megabyte)
			handled := make([]ledger, tt.consumers)
			var all []fx.Option
			for i := range handled {
				c := billing(unpadded(handled[i].handle))
				c.Name, c.Workers, c.Config.AckWait = fmt.Sprint("c", i), tt.workers, time.Hour
				all = append(all, consume(c))
			}
			a := start(t, s.URL(), all...)
			// Moving this much takes minutes on a starved machine, so only a standstill fails.
			for want := range tt.consumers * b.sent {
				testkit.Until(t, "one more is handled", func() bool {
					if a.wantNoLog("disconnected"); t.Failed() {
						t.FailNow()
					}
					total := 0
					for i := range handled {
						distinct, _ := handled[i].count()
						total += distinct
					}
					return total > want
				})
			}
			a.stop()
		})
	}
}

func TestLargeMessagesAfterSmallOnesDoNotPileUp(t *testing.T) {
	s, b := alone(t)
	b.send(1100)
	b.sendLarge(60, megabyte)
	var l ledger
	g := newGate(t)
	c := billing(unpadded(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence == 1101 {
			return g.then(l.handle)(ctx, m)
		}
		return l.handle(ctx, m)
	}))
	a := start(t, s.URL(), consume(c))
	testkit.Receive(t, g.entered)
	stopped := a.stopping()
	testkit.Until(t, "no pull is open", func() bool { return b.info().NumWaiting == 0 })
	if buffered := b.info().Delivered.Stream - 1101; buffered > 32 {
		t.Errorf("%d MB wait for one worker", buffered)
	}
	g.open()
	ok(testkit.Receive(t, stopped))
	start(t, s.URL(), consume(c), longPulls())
	l.wantOnce(t, b)
	l.wantInOrder(t)
}

// The server says nothing when a pull's bytes are used up exactly.
func TestAPullThatIsFilledToTheByteHasEnded(t *testing.T) {
	t.Parallel()
	for _, pinned := range []bool{false, true} {
		t.Run(fmt.Sprint("pinned ", pinned), func(t *testing.T) {
			s, b := setup(t)
			b.sendLarge(9, 100) // so every number in a reply subject has one digit
			must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "measure"}))
			size := must(b.Conn().Request("$JS.API.CONSUMER.MSG.NEXT.ORDERS.measure", nil, testkit.Patience)).Size()

			var l ledger
			c := billing(unpadded(l.handle))
			c.Workers, c.Config.MaxRequestMaxBytes = 4, 2*size
			if pinned {
				b.needsVersion(2, 11)
				c.Config.PriorityPolicy, c.Config.PriorityGroups = jetstream.PriorityPolicyPinned, []string{"jobs"}
			}
			a := start(t, s.URL(), consume(c))
			l.wantOnce(t, b)
			a.stop()
			a.wantNoLog("interrupted")
		})
	}
}

// fastMessages is how many a hoarder gets through before the slow ones.
const fastMessages = 100

// hoarder starts one worker that gets through the fast messages, buffers the
// slow ones, and then takes one of those each time that step has a value.
func hoarder(t *testing.T, url string, b *broker, l *ledger, opts ...fx.Option) (a *app, step chan struct{}) {
	b.send(fastMessages + 300)
	step, running := make(chan struct{}), make(chan struct{})
	began := sync.OnceFunc(func() { close(running) })
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence > fastMessages {
			began()
			select {
			case <-step:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return l.handle(ctx, m)
	})
	c.MaxAttempts, c.Timeout, c.Config.AckWait = 1, -1, time.Hour
	a = start(t, url, consume(c), deadline(testkit.Patience), fx.Options(opts...))
	t.Cleanup(func() { close(step) })
	testkit.Receive(t, running)
	testkit.Until(t, "the fast messages are acked, and slow ones are buffered", func() bool {
		a.client.AssumeFastHandlers()
		info := b.info()
		return info.AckFloor.Stream >= fastMessages && info.NumAckPending > 10
	})
	return a, step
}

func TestWhatCannotStartSoonGoesToAnotherReplica(t *testing.T) {
	s, b := setup(t)
	var l ledger
	a, step := hoarder(t, s.URL(), b, &l)
	var failures atomic.Int64
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Deliveries == 2 && failures.Add(1) == 1 {
			return errDeclined // the hand-back must have left it both attempts
		}
		return l.handle(ctx, m)
	})
	c.Workers, c.MaxAttempts, c.RetryDelay = 64, 2, time.Millisecond
	start(t, s.URL(), consume(c))
	l.await(t, b.sent-1)
	step <- struct{}{}
	l.wantOnce(t, b)
	a.stop()
}

func TestAStopHandsBackWhatCannotStartSoon(t *testing.T) {
	s, b := setup(t)
	var l ledger
	a, step := hoarder(t, s.URL(), b, &l)
	stopped := a.stopping()
	for tick, done := time.Tick(500*time.Millisecond), false; !done; {
		select {
		case <-tick: // each slow message takes this long
			select {
			case step <- struct{}{}:
			default:
			}
		case err := <-stopped:
			ok(err)
			done = true
		}
	}
	if distinct, _ := l.count(); distinct > fastMessages+10 || a.report().Tallies["messages"].Abandoned > 0 {
		t.Errorf("the stop waited for %d slow messages, and reports %+v", distinct-fastMessages, a.report().Tallies["messages"])
	}
	start(t, s.URL(), consume(billing(l.handle)), longPulls())
	l.wantOnce(t, b)
	l.wantInOrder(t)
}

func TestAHandBackThatTheServerMissedFailsTheStop(t *testing.T) {
	s, b := setup(t)
	a, step := hoarder(t, s.URL(), b, &ledger{}, timers(func(t *fxqueue.Timers) {
		t.Consume.Feed.SlowLink, t.Consume.Feed.Account = time.Second, 300*time.Millisecond
	}))
	s.Reload(dropAcks)
	ok(a.client.Conn().ForceReconnect()) // only a new connection learns of the mapping
	a.awaitLog("reconnected")
	stopped := a.stopping()
	ok(a.client.Pause("ORDERS", "billing"))
	naks := must(b.Conn().SubscribeSync("void.>"))
	ok(b.Conn().Flush())
	step <- struct{}{}
	for last := false; !last; {
		m := must(naks.NextMsg(testkit.Patience))
		last = string(m.Data) == "-NAK" && m.Reply != ""
	}
	s.Reload(passAcks) // so that the ack of the running message gets through
	wantError(t, testkit.Receive(t, stopped), "did not confirm that", "were handed back")
}

func TestAPullThatWasNeverAnsweredFailsTheStop(t *testing.T) {
	s, b := setup(t)
	proxy := natstest.NewProxy(t, s.Addr())
	c := billing(succeed)
	c.Workers, c.Config.AckWait = 4, time.Hour
	// The link is replaced at once, so only the pull shows that something was lost.
	a := start(t, proxy.URL(), consume(c), briefAccount, options(func(o *fxqueue.Options) {
		o.Connect = []nats.Option{nats.ReconnectWait(time.Millisecond), nats.ReconnectJitter(0, 0)}
	}))
	testkit.Until(t, "a pull is open", func() bool { return b.info().NumWaiting > 0 })
	proxy.LoseReplies()
	testkit.Until(t, "a message is lost on the way", func() bool { b.send(1); return b.info().NumAckPending > 0 })
	stopped := a.stopping()
	proxy.Heal()
	proxy.Cut()
	wantError(t, testkit.Receive(t, stopped), `consumer "billing"`, "answer to a pull did not arrive")
}

// stallable dials links whose reads wait while it is locked.
type stallable struct{ sync.RWMutex }

func (s *stallable) Dial(network, addr string) (net.Conn, error) {
	conn, err := net.Dial(network, addr)
	return stallableConn{conn, s}, err
}

type stallableConn struct {
	net.Conn
	link *stallable
}

func (c stallableConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.link.RLock()
	defer c.link.RUnlock()
	return n, err
}

func TestAPullWhoseAnswerIsOnlySlowDoesNotFailTheStop(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	var link stallable
	a := start(t, s.URL(), consume(billing(succeed)), options(func(o *fxqueue.Options) { o.Connect = []nats.Option{nats.SetCustomDialer(&link)} }))
	b.awaitSettled()
	testkit.Until(t, "a pull is open", func() bool { return b.info().NumWaiting > 0 })
	link.Lock()
	stopped := a.stopping()
	b.awaitAckWait(3 * time.Second) // longer than any other answer is waited for
	link.Unlock()
	if err := testkit.Receive(t, stopped); err != nil {
		t.Error(err)
	}
}

// cloggedLink holds back its first pull, and all that is written after it, until unclog.
type cloggedLink struct {
	net.Conn
	clogged chan struct{}

	mu        sync.Mutex
	held      []byte
	unclogged bool
}

func (l *cloggedLink) Dial(network, addr string) (_ net.Conn, err error) {
	l.Conn, err = net.Dial(network, addr)
	return l, err
}

func (l *cloggedLink) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unclogged || l.held == nil && !bytes.Contains(p, []byte("CONSUMER.MSG.NEXT")) {
		return l.Conn.Write(p)
	}
	if l.held == nil {
		close(l.clogged)
	}
	l.held = append(l.held, p...)
	return len(p), nil
}

func (l *cloggedLink) unclog() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unclogged = true
	must(l.Conn.Write(l.held))
}

func TestAPullThatIsSlowToReachTheServerDoesNotFailTheStop(t *testing.T) {
	s, b := setup(t)
	link := &cloggedLink{clogged: make(chan struct{})}
	a := start(t, s.URL(), consume(billing(succeed)), options(func(o *fxqueue.Options) { o.Connect = []nats.Option{nats.SetCustomDialer(link)} }))
	testkit.Receive(t, link.clogged)
	stopped := a.stopping()
	b.send(1)
	b.awaitAckWait(5 * time.Second)                              // longer than any other answer is waited for
	ok(must(b.Stream(t.Context(), "ORDERS")).Purge(t.Context())) // so that the pull has to expire
	link.unclog()
	if err := testkit.Receive(t, stopped); err != nil {
		t.Error(err)
	}
}

func TestAHandBackWhoseAnswerIsOnlySlowDoesNotFailTheStop(t *testing.T) {
	s, b := setup(t)
	var link stallable
	a, step := hoarder(t, s.URL(), b, &ledger{}, options(func(o *fxqueue.Options) { o.Connect = []nats.Option{nats.SetCustomDialer(&link)} }))
	naks := must(b.Conn().SubscribeSync("$JS.EVENT.ADVISORY.CONSUMER.MSG_NAKED.>"))
	ok(a.client.Pause("ORDERS", "billing"))
	stopped := a.stopping()
	b.awaitAckWait(2 * time.Second) // for the last pull to end
	link.Lock()
	unlock := sync.OnceFunc(link.Unlock)
	defer unlock()
	step <- struct{}{}
	must(naks.NextMsg(testkit.Patience))
	b.awaitAckWait(3 * time.Second) // longer than any other answer is waited for
	unlock()
	if err := testkit.Receive(t, stopped); err != nil {
		t.Error(err)
	}
}

func TestFailuresDoNotHoldUpHealthyMessages(t *testing.T) {
	s, b := setup(t)
	const messages, failing = 4400, 1100 // more than the server's default of pending acks
	b.send(messages)
	var l ledger
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence%4 == 1 {
			return errDeclined
		}
		return l.handle(ctx, m)
	})
	c.Workers, c.RetryDelay = 4, time.Hour
	start(t, s.URL(), consume(c))
	l.await(t, messages-failing)
}

func TestADurableIsMadeWithinTheServersLimitOfPendingAcks(t *testing.T) {
	t.Parallel()
	s := natstest.Start(t)
	limited := orders
	limited.ConsumerLimits.MaxAckPending = 5000
	b := newBroker(t, s.URL(), limited)
	start(t, s.URL(), consume(billing(succeed)))
	if got := b.info().Config.MaxAckPending; got != 5000 {
		t.Errorf("MaxAckPending is %d", got)
	}
}
