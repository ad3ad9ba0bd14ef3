package broker

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// Config describes a Link. Only Domain, Streams and Optional may be left empty.
type Config struct {
	// NATS is what to dial with. Its callbacks run after the link's own.
	NATS nats.Options
	// Hosts names the servers in errors, and so must hold no secret.
	Hosts string
	// Domain is the JetStream domain.
	Domain string
	// Streams are made when they are missing, at the start and later.
	Streams []Stream
	// Optional lets the start go on without the broker. See [Step].
	Optional bool

	// ConnectTimeout bounds each step of the start, and PublishTimeout the retries of a publish.
	ConnectTimeout, PublishTimeout time.Duration
	// MaxPendingPublishes is how many asynchronous publishes may be unconfirmed at once.
	MaxPendingPublishes int
	// TraceSend starts the span of a publish, and returns the function that ends it.
	TraceSend func(context.Context, *nats.Msg) (context.Context, func(error))

	// Stopping is closed when the app's stop begins, and Fail begins one.
	Stopping <-chan struct{}
	Fail     func(error)
	Log      *zap.Logger
	Timers   Timers
}

// Timers are the link's fixed waits. Only tests change them.
type Timers struct {
	Reply         time.Duration // for the server's answer to one try of a call
	BetweenTries  time.Duration // from a failed try to the next
	FindServer    time.Duration // between tries to reach a server other than a lame duck
	WatchStreams  time.Duration // between checks that the declared streams still exist, and of which overlap a subscription
	WatchReplicas time.Duration // between checks that the side streams have enough replicas
}

// DefaultTimers returns the timers of a real app.
func DefaultTimers() Timers {
	return Timers{
		Reply: 2 * time.Second, BetweenTries: 100 * time.Millisecond, FindServer: 500 * time.Millisecond,
		WatchStreams: 5 * time.Second, WatchReplicas: 30 * time.Second,
	}
}

// Link is a connection to NATS that reconnects until it is closed. It dials on
// first use, because a constructor may ask for the connection before the start.
// It is safe for concurrent use, and cannot be opened again once closed.
type Link struct {
	config Config
	log    *zap.Logger

	dial    func() error // sets conn, js and async, once
	dialled atomic.Bool
	conn    *nats.Conn
	js      jetstream.JetStream // shared with the app
	async   jetstream.JetStream // for PublishAsync alone, whose failures are retried before they are reported

	ctx        context.Context // ends when the link closes
	cancel     context.CancelFunc
	background sync.WaitGroup

	lastStep   atomic.Pointer[Step] // these three are set only with Config.Optional
	late       atomic.Bool          // a start hook has returned before its step
	unprepared atomic.Bool          // Open is not done, so a publish could be dropped or refused

	denials            denials
	sides              sides
	subscribing        sync.Mutex    // one Subscribe at a time, so that a refusal has one cause
	lameDuck           chan struct{} // tells moveOffLameDucks that the server has asked us to go
	dialErr, streamErr atomic.Pointer[error]
	serverVersion      atomic.Pointer[string] // nil until Open has connected
	moving             atomic.Bool            // off a server in lame-duck mode
	openPulls          atomic.Int64

	asyncSlots    chan struct{} // holds a value for each pending PublishAsync
	closing       atomic.Bool   // refuses new publishes
	publishing    atomic.Int64  // calls of Publish and PublishAsync that have no outcome yet
	publishFailed atomic.Int64
	lostInStop    atomic.Int64 // asynchronous publishes that failed during the stop
}

// New returns a link that has dialled nothing yet.
func New(config Config) *Link {
	l := &Link{config: config, log: config.Log, asyncSlots: make(chan struct{}, config.MaxPendingPublishes)}
	l.sides.names, l.sides.found, l.lameDuck = map[string]bool{}, make(chan struct{}, 1), make(chan struct{}, 1)
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.dial = sync.OnceValue(l.connect)
	return l
}

// connect does not wait for the server: nats.go goes on dialling in the background.
func (l *Link) connect() (err error) {
	l.dialled.Store(true)
	if l.conn, err = l.withCallbacks(l.config.NATS).Connect(); err != nil {
		return fmt.Errorf("connecting to NATS at %s: %w", l.config.Hosts, err)
	}
	if l.ctx.Err() != nil {
		l.conn.Close() // the first use came after Disconnect, so nothing else would close it
	}
	l.js, err = l.newJetStream(jetstream.WithPublishAsyncTimeout(l.config.PublishTimeout),
		jetstream.WithPublishAsyncErrHandler(func(_ jetstream.JetStream, m *nats.Msg, err error) { l.reportLostPublish(l.ctx, m, err) }))
	if err != nil {
		return err
	}
	l.async, err = l.newJetStream(jetstream.WithPublishAsyncTimeout(l.config.Timers.Reply), jetstream.WithPublishAsyncMaxPending(l.config.MaxPendingPublishes))
	return err
}

func (l *Link) newJetStream(options ...jetstream.JetStreamOpt) (jetstream.JetStream, error) {
	if l.config.Domain == "" {
		return jetstream.New(l.conn, options...)
	}
	return jetstream.NewWithDomain(l.conn, l.config.Domain, options...)
}

// Conn returns the connection, for what is not a request.
func (l *Link) Conn() *nats.Conn {
	_ = l.dial() // Open reports it
	return l.conn
}

// JetStream is for the app's own calls. Ours go through [Link.API].
func (l *Link) JetStream() jetstream.JetStream {
	_ = l.dial() // Open reports it
	return l.js
}

// Context ends when the link closes.
func (l *Link) Context() context.Context { return l.ctx }

// Go runs a task that must return once ctx ends. Closing the link waits for it.
func (l *Link) Go(task func(ctx context.Context)) { l.background.Go(func() { task(l.ctx) }) }

// Check says why the link is of no use, or returns nil. It makes a round trip,
// because a link that loses every packet still reads as connected.
func (l *Link) Check(ctx context.Context) error {
	if err := l.API(Policy{}).Ping(ctx); err != nil {
		return fmt.Errorf("NATS at %s: %w", l.config.Hosts, err)
	}
	return errors.Join(l.starting(), load(&l.streamErr), l.denials.inboxError())
}

// CountPulls adds to the number of open pulls. The link neither closes nor
// moves to another server while there is one, since messages may be on their way.
func (l *Link) CountPulls(delta int64) { l.openPulls.Add(delta) }

// Moving says that the link is about to leave its server, so no pull should be opened.
func (l *Link) Moving() bool { return l.moving.Load() }

// Close refuses new publishes, and waits until the server has confirmed the others
// and every ack, and no pull is open. It then flushes and disconnects. If ctx ends first it still
// disconnects, and the error counts what was never confirmed.
func (l *Link) Close(ctx context.Context, unconfirmedAcks func() int) error {
	l.closing.Store(true)
	pending := func() int { return int(l.publishing.Load()) + l.js.PublishAsyncPending() }
	wait.Until(ctx, func() bool { return unconfirmedAcks()+pending() == 0 && l.openPulls.Load() == 0 })
	// In this order, a publish that is failing just now is counted at least once.
	acks, publishes := unconfirmedAcks(), pending()
	publishes += int(l.lostInStop.Load())

	// nats.go blocks every call while it dials or writes to a dead link.
	closed := usercode.Go(func() error {
		defer l.Disconnect()
		return l.flush(ctx)
	})
	var err error
	select {
	case err = <-closed:
	case <-ctx.Done():
		err = ctx.Err()
	}
	// Calls on the app's own JetStream cannot be refused, so some may have come during the flush.
	publishes = max(publishes, l.js.PublishAsyncPending()+int(l.lostInStop.Load()))
	switch {
	case acks+publishes > 0:
		return fmt.Errorf("NATS at %s did not confirm %d acks, whose messages will be delivered again, and %d publishes, which may be lost",
			l.config.Hosts, acks, publishes)
	case err != nil:
		return fmt.Errorf("the last writes may not have reached NATS at %s: %w", l.config.Hosts, err)
	}
	return nil
}

// flush sends what has no confirmation of its own: replies, hand-backs and the
// app's core publishes.
func (l *Link) flush(ctx context.Context) error {
	// The health check's ping can be buffered just as the link breaks. Any publish is longer.
	if buffered, _ := l.conn.Buffered(); buffered <= len("PING\r\n") && !l.conn.IsConnected() {
		return nil
	}
	wait.Until(ctx, func() bool { return l.conn.IsConnected() || l.conn.IsClosed() })
	// One try: a link that breaks takes the writes with it, and a retry on the next would hide that.
	return l.conn.FlushWithContext(ctx)
}

// Disconnect closes the link without waiting for the server. It is for a link
// that was never opened, and may be called more than once.
func (l *Link) Disconnect() {
	l.cancel()
	if l.dialled.Load() {
		l.Conn().Close()
	}
	l.background.Wait()
}

func load(p *atomic.Pointer[error]) error {
	if err := p.Load(); err != nil {
		return *err
	}
	return nil
}
