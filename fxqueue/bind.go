package fxqueue

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
)

// deletedAfter is how long a durable must be missing before its messages are given up.
// A server that is starting or stopping can answer "not found" for one that it has.
const deletedAfter = 5 * time.Second

// binding follows the durable on the server, and makes it when it is missing.
type binding struct {
	conn     *connection
	consumer Consumer
	ledger   *ledger
	log      *zap.Logger

	current atomic.Pointer[terms] // set by open
	wanted  chan struct{}         // asks watch for a look

	// Only open, and then watch, use these.
	known        *jetstream.ConsumerInfo // the durable that the ledger's messages came from
	missingSince time.Time               // zero unless every look since has found it missing

	mu     sync.Mutex
	info   *jetstream.ConsumerInfo // nil while the durable is missing
	fault  error                   // why the last look failed, unless that will pass
	looked chan struct{}           // closed at the end of the next look to begin
}

func newBinding(conn *connection, c Consumer, l *ledger, log *zap.Logger) *binding {
	return &binding{conn: conn, consumer: c, ledger: l, log: log, wanted: make(chan struct{}, 1), looked: make(chan struct{})}
}

func (b *binding) terms() *terms { return b.current.Load() }

// state returns what the last look found.
func (b *binding) state() (info *jetstream.ConsumerInfo, fault error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.info, b.fault
}

func (b *binding) open(ctx context.Context) error {
	return explain(b.conn.callWithRetry(ctx, func(ctx context.Context) error { return b.bind(ctx, b.consumer.Update) }))
}

// reserve makes a missing durable now if it would miss what is published before
// it exists: its stream keeps only what a consumer waits for, or it takes only new messages.
func (b *binding) reserve(ctx context.Context) error {
	c := b.consumer
	if c.MustExist {
		return nil
	}
	return explain(b.conn.callWithRetry(ctx, func(ctx context.Context) error {
		_, err := b.find(ctx)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			return nil // an OnStart hook may yet make it
		} else if !errors.Is(err, jetstream.ErrConsumerNotFound) {
			return err
		}
		if c.Config.DeliverPolicy != jetstream.DeliverNewPolicy {
			stream, err := b.stream(ctx)
			if err == nil && stream.Retention != jetstream.InterestPolicy { // if we may not look, assume that it is
				return nil
			}
		}
		_, err = b.create(ctx)
		return err
	}))
}

// bind finds the durable, or makes it, and adopts its terms.
func (b *binding) bind(ctx context.Context, update bool) error {
	js, c := b.conn.js, b.consumer
	found, err := b.find(ctx)
	switch {
	case errors.Is(err, jetstream.ErrConsumerNotFound), errors.Is(err, jetstream.ErrStreamNotFound):
		b.setInfo(nil)
		if !c.MustExist && !event.Fired(b.conn.draining) {
			found, err = b.create(ctx)
		}
	case err == nil && update:
		found, err = b.write(ctx, js.UpdateConsumer)
	}
	if err == nil {
		b.adopt(found.CachedInfo())
	}
	return err
}

// adopt takes the terms of the durable.
func (b *binding) adopt(info *jetstream.ConsumerInfo) {
	if b.known != nil && replaces(info, b.known) {
		b.disown(uint64(info.Created.UnixNano()))
	}
	b.known = info
	b.current.Store(newTerms(info.Config, b.consumer.ownFilter()))
	b.ledger.confirmUpTo(info.AckFloor.Stream)
	b.setInfo(info)
}

func (b *binding) setInfo(info *jetstream.ConsumerInfo) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.info = info
}

// noteMissing takes a look's result, and gives up on a durable that stays missing.
// Until then it looks often, so that a successor is noticed before an ack can reach it.
func (b *binding) noteMissing(err error) {
	if info, _ := b.state(); info != nil || b.known == nil || transient(err) {
		b.missingSince = time.Time{}
		return
	}
	if b.missingSince.IsZero() {
		b.missingSince = time.Now()
	}
	if time.Since(b.missingSince) < deletedAfter {
		b.lookSoon()
		return
	}
	b.disown(math.MaxUint64)
}

func (b *binding) disown(successorMade uint64) {
	b.ledger.disown(successorMade)
	b.log.Warn("the consumer was deleted on the server, and has lost its position", zap.Uint64("ackFloor", b.known.AckFloor.Stream))
	b.known = nil
}

// replaces says whether the durable was deleted and made again between two looks.
// A changed Created is not enough: up to 2.12.1, a restart of the server shifts it a little.
func replaces(info, was *jetstream.ConsumerInfo) bool {
	return !info.Created.Equal(was.Created) && info.Created.After(was.TimeStamp)
}

// lookSoon has watch look at the server.
func (b *binding) lookSoon() { signal(b.wanted) }

// look is lookSoon, with a channel that is closed once a look that began after the call has ended.
func (b *binding) look() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lookSoon()
	return b.looked
}

// watch looks at the server when asked to, and now and then, until ctx ends. It calls report after each look.
func (b *binding) watch(ctx context.Context, report func()) {
	for sleep(ctx, pause) {
		select {
		case <-b.wanted:
		case <-time.After(watchEvery):
		case <-ctx.Done():
			return
		}
		b.mu.Lock()
		looked := b.looked
		b.looked = make(chan struct{})
		b.mu.Unlock()

		err := b.conn.callOnce(ctx, func(ctx context.Context) error { return b.bind(ctx, false) })
		if ctx.Err() != nil {
			return
		}
		b.noteMissing(err)
		if !transient(err) {
			b.mu.Lock()
			b.fault = explain(err)
			b.mu.Unlock()
		}
		report()
		close(looked)
	}
}
