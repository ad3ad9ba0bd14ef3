package fxqueue_test

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/internal/testbroker"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for timers, so more of them fit than there are cores.
	if err := flag.Set("test.parallel", "8"); err != nil {
		log.Fatal(err)
	}
	// An embedded server leaves these behind if it makes a stream just as it shuts down.
	const server = "github.com/nats-io/nats-server/v2/server"
	goleak.VerifyTestMain(m, goleak.IgnoreTopFunction(server+"/ats.Register.func1"), goleak.IgnoreTopFunction(server+".(*fileStore).flushStreamStateLoop"))
}

type handler = func(context.Context, *fxqueue.Message) error

var orders = jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}}

func billing(handle handler) fxqueue.Consumer {
	return fxqueue.Consumer{Stream: "ORDERS", Name: "billing", Handle: handle}
}

func consume(c fxqueue.Consumer) fx.Option {
	return fx.Provide(fxqueue.AsConsumer(func() fxqueue.Consumer { return c }))
}

func declare(s fxqueue.Stream) fx.Option {
	return fx.Provide(fxqueue.AsStream(func() fxqueue.Stream { return s }))
}

func subscribe(s fxqueue.Subscription) fx.Option {
	return fx.Provide(fxqueue.AsSubscription(func() fxqueue.Subscription { return s }))
}

func options(change func(*fxqueue.Options)) fx.Option {
	return fx.Decorate(func(o fxqueue.Options) fxqueue.Options { change(&o); return o })
}

// quickTimers shortens the waits that only pass time. Those that give up on an
// answer stay, since a busy machine can be that slow. The tests of real processes have the defaults.
func quickTimers() *fxqueue.Timers {
	t := fxqueue.DefaultTimers()
	t.Broker.WatchStreams = 200 * time.Millisecond
	t.Consume.Grace, t.Consume.Recheck, t.Consume.ReportDrops = 200*time.Millisecond, 50*time.Millisecond, 50*time.Millisecond
	t.Consume.Blame.Turn, t.Consume.Blame.Probation = 100*time.Millisecond, 100*time.Millisecond
	feed := &t.Consume.Feed
	feed.Watch, feed.Expiry, feed.Stalled = 200*time.Millisecond, 100*time.Millisecond, 500*time.Millisecond
	return &t
}

func timers(change func(*fxqueue.Timers)) fx.Option {
	return fx.Decorate(func(t *fxqueue.Timers) *fxqueue.Timers { change(t); return t })
}

// deadline puts the work deadline soon, and leaves a generous reserve.
func deadline(work time.Duration) fx.Option {
	const reserve = 10 * time.Second
	return fx.Decorate(func(fxdrain.Options) fxdrain.Options {
		return fxdrain.Options{Timeout: work + reserve, Reserve: reserve}
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func ok(err error) { must(0, err) }

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("want an error with %q, got %v", part, err)
		}
	}
}

type app struct {
	*fx.App
	t       *testing.T
	options fxqueue.Options
	client  *fxqueue.Client
	seq     *fxdrain.Sequence
	probes  *fxhealth.Probes
	logs    *observer.ObservedLogs
}

func newApp(t *testing.T, url string, opts ...fx.Option) *app {
	core, logs := observer.New(zap.InfoLevel)
	a := &app{t: t, logs: logs}
	a.App = fx.New(fx.NopLogger, fxdrain.Module, fxhealth.Module, fxqueue.Module, draintest.Option,
		fx.Supply(zap.New(core), testbroker.URL(url), quickTimers()),
		fx.Decorate(func(o fxhealth.Options) fxhealth.Options {
			o.Interval, o.Timeout, o.FailureThreshold = 20*time.Millisecond, 10*time.Second, 1
			return o
		}),
		fx.Populate(&a.options, &a.client, &a.seq, &a.probes), fx.Options(opts...))
	t.Cleanup(func() {
		if a.Err() == nil {
			_ = a.Stop(context.Background()) // tests that care have stopped it already
		}
		if t.Failed() {
			all := logs.All()
			for _, entry := range all[max(0, len(all)-20):] {
				t.Logf("%s %s %.500s", entry.Time.Format("05.000"), entry.Message, fmt.Sprint(entry.ContextMap()))
			}
		}
	})
	return a
}

func start(t *testing.T, url string, opts ...fx.Option) *app {
	t.Helper()
	a := newApp(t, url, opts...)
	if err := a.Start(context.Background()); err != nil {
		t.Fatal(err)
	}
	return a
}

// stop wants a clean stop.
func (a *app) stop() fxdrain.Report {
	a.t.Helper()
	if err := a.Stop(context.Background()); err != nil {
		a.t.Fatal(err)
	}
	return a.report()
}

func (a *app) report() fxdrain.Report {
	report, _ := a.seq.Report()
	return report
}

func (a *app) probe(name string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	a.probes.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/health/"+name, nil))
	return w
}

func (a *app) awaitReady(want bool) {
	a.t.Helper()
	testkit.Until(a.t, fmt.Sprint("readiness is ", want), func() bool { return (a.probe("ready").Code == http.StatusOK) == want })
}

func (a *app) awaitLog(text string) map[string]any {
	a.t.Helper()
	testkit.Until(a.t, "the log has "+text, func() bool { return a.logs.FilterMessageSnippet(text).Len() > 0 })
	return a.logs.FilterMessageSnippet(text).All()[0].ContextMap()
}

// broker is the test's own view of the stream ORDERS.
type broker struct {
	jetstream.JetStream
	t    *testing.T
	sent int
}

// setup starts a parallel test with one server that has the stream.
func setup(t *testing.T) (*natstest.Server, *broker) {
	t.Parallel()
	return alone(t)
}

// alone is setup for a test that is not parallel. One that moves megabytes must not
// be: under the race detector it takes all the CPU that the process has.
func alone(t *testing.T) (*natstest.Server, *broker) {
	s := natstest.Start(t)
	return s, newBroker(t, s.URL(), orders)
}

func newBroker(t *testing.T, url string, stream jetstream.StreamConfig) *broker {
	b := &broker{JetStream: natstest.Connect(t, url), t: t}
	b.eventually("the stream is made", func(ctx context.Context) error {
		_, err := b.CreateStream(ctx, stream)
		return err
	})
	return b
}

// eventually repeats a call that a restart or an election can fail.
func (b *broker) eventually(what string, call func(context.Context) error) {
	b.t.Helper()
	testkit.Until(b.t, what, func() bool {
		ctx, cancel := context.WithTimeout(b.t.Context(), 2*time.Second)
		defer cancel()
		return call(ctx) == nil
	})
}

// send stores n messages whose data are the next numbers.
func (b *broker) send(n int) {
	b.t.Helper()
	acks := make([]jetstream.PubAckFuture, n)
	for i := range acks {
		id := strconv.Itoa(b.sent + i)
		acks[i] = must(b.PublishAsync("orders.new", []byte(id), jetstream.WithMsgID(id), jetstream.WithStallWait(testkit.Patience)))
	}
	for _, ack := range acks {
		select {
		case <-ack.Ok():
			continue
		case err := <-ack.Err():
			b.t.Log("sending again after", err)
		case <-time.After(5 * time.Second):
		}
		b.eventually("a message is stored", func(ctx context.Context) error {
			_, err := b.PublishMsg(ctx, ack.Msg())
			return err
		})
	}
	b.sent += n
}

func (b *broker) info() (info *jetstream.ConsumerInfo) {
	b.t.Helper()
	b.eventually("the consumer answers", func(ctx context.Context) error {
		c, err := b.Consumer(ctx, "ORDERS", "billing")
		if err == nil {
			info = c.CachedInfo()
		}
		return err
	})
	return info
}

func (b *broker) stream(name string) (info *jetstream.StreamInfo) {
	b.t.Helper()
	b.eventually("the stream answers", func(ctx context.Context) error {
		s, err := b.Stream(ctx, name)
		if err == nil {
			info = s.CachedInfo()
		}
		return err
	})
	return info
}

// awaitSettled waits until the server has nothing left to deliver or to wait for.
// NumPending alone will not do: the server raises it after it acks a publish.
// It gives up on an ack floor that has come to a halt, and not on one that is slow.
func (b *broker) awaitSettled() {
	b.t.Helper()
	last := b.stream("ORDERS").State.LastSeq
	for settled, floor := false, uint64(0); !settled; {
		testkit.Until(b.t, "every message is acked", func() bool {
			info, was := b.info(), floor
			floor = max(floor, info.AckFloor.Stream)
			settled = info.Delivered.Stream >= last && info.NumPending == 0 && info.NumAckPending == 0
			return settled || floor > was
		})
		if !settled {
			time.Sleep(5 * time.Millisecond) // as Until does between its own tries
		}
	}
}

// awaitAckWait returns once a message that gets no heartbeats has run out such an AckWait.
func (b *broker) awaitAckWait(ackWait time.Duration) {
	b.t.Helper()
	silent := must(b.CreateConsumer(b.t.Context(), "ORDERS", jetstream.ConsumerConfig{AckWait: ackWait, MaxAckPending: 1, InactiveThreshold: time.Hour}))
	for range 2 {
		must(silent.Next(jetstream.FetchMaxWait(testkit.Patience)))
	}
}

// ledger records what was handled.
type ledger struct {
	mu          sync.Mutex
	times       map[string]int
	order       []string
	redelivered int
}

func (l *ledger) taking(d time.Duration) handler {
	return func(ctx context.Context, m *fxqueue.Message) error {
		time.Sleep(d)
		return l.handle(ctx, m)
	}
}

func (l *ledger) handle(_ context.Context, m *fxqueue.Message) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.times == nil {
		l.times = map[string]int{}
	}
	l.times[string(m.Data)]++
	l.order = append(l.order, string(m.Data))
	if m.Deliveries > 1 {
		l.redelivered++
	}
	return nil
}

func (l *ledger) count() (distinct, repeats int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.times), len(l.order) - len(l.times)
}

// await gives up on a consumer that has come to a halt, and not on one that is slow.
func (l *ledger) await(t *testing.T, n int) {
	t.Helper()
	for was, _ := l.count(); was < n; was, _ = l.count() {
		testkit.Until(t, fmt.Sprintf("more than %d of %d messages are handled", was, n), func() bool { distinct, _ := l.count(); return distinct > was })
	}
}

func (l *ledger) awaitMore(t *testing.T, n int) {
	t.Helper()
	distinct, _ := l.count()
	l.await(t, distinct+n)
}

// wantOnce waits for all that b sent, and fails on a repeat.
func (l *ledger) wantOnce(t *testing.T, b *broker) {
	t.Helper()
	l.await(t, b.sent)
	b.awaitSettled()
	if distinct, repeats := l.count(); distinct != b.sent || repeats != 0 {
		t.Errorf("sent %d, handled %d, repeated %d", b.sent, distinct, repeats)
	}
}

// gate holds handlers until it opens.
type gate struct {
	entered chan *fxqueue.Message
	opened  chan struct{}
	open    func()
}

func newGate(t *testing.T) *gate {
	g := &gate{entered: make(chan *fxqueue.Message, 2000), opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	context.AfterFunc(t.Context(), g.open)
	return g
}

func (g *gate) then(next handler) handler {
	return func(ctx context.Context, m *fxqueue.Message) error {
		g.entered <- m
		<-g.opened
		return next(ctx, m)
	}
}

func succeed(context.Context, *fxqueue.Message) error { return nil }

// stopping begins a stop, and returns once it has begun.
func (a *app) stopping() <-chan error {
	result := usercode.Go(func() error { return a.Stop(context.Background()) })
	testkit.Receive(a.t, a.seq.Draining())
	return result
}
