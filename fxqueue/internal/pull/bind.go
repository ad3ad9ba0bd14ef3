package pull

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/ledger"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
	"github.com/fxgrace/fxgrace/internal/event"
)

// defaultMaxAckPending is for a Durable that sets none. A message that waits for
// a retry counts as pending, so at the server's default of 1,000 a few failures in
// a hundred would soon hold up all the rest.
const defaultMaxAckPending = 100_000

// binding follows the durable on the server, and makes it when it is missing.
// A look is one request for the durable's state. It brings the settings that the other
// parts must obey, the ack floor that confirms fast acks, and any sign of a deletion.
type binding struct {
	link   *broker.Link
	config *Config
	ledger *ledger.Ledger[Message]

	current atomic.Pointer[terms] // nil until the first look
	wanted  chan struct{}         // asks watch for a look

	// Only Feed.Open, and then watch, use these.
	known        *jetstream.ConsumerInfo // the durable that the ledger's messages came from
	missingSince time.Time               // zero unless every look since has found it missing

	mu     sync.Mutex
	info   *jetstream.ConsumerInfo // nil while the durable is missing
	fault  error                   // why the last look failed, unless that will pass
	looked chan struct{}           // closed at the end of the next look to begin
}

func (b *binding) terms() *terms { return b.current.Load() }

// state returns what the last look found.
func (b *binding) state() (info *jetstream.ConsumerInfo, fault error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.info, b.fault
}

// reserve is Feed.Reserve.
func (b *binding) reserve(ctx context.Context) error {
	api, d := b.link.StartAPI(), b.config.Durable
	if d.MustExist {
		return nil
	}
	if _, err := api.Consumer(ctx, d.Stream, d.Name); errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil // an OnStart hook may yet make it
	} else if !errors.Is(err, jetstream.ErrConsumerNotFound) {
		return err
	}
	if d.Config.DeliverPolicy != jetstream.DeliverNewPolicy {
		// If we may not look, assume the worse case.
		if stream, err := api.Stream(ctx, d.Stream); err == nil && stream.CachedInfo().Config.Retention != jetstream.InterestPolicy {
			return nil
		}
	}
	_, err := b.create(ctx, api)
	return err
}

// bind is one look. It finds the durable, or makes it, and adopts its terms.
func (b *binding) bind(ctx context.Context, api broker.API, update bool) error {
	d := b.config.Durable
	info, err := api.Consumer(ctx, d.Stream, d.Name)
	switch {
	case errors.Is(err, jetstream.ErrConsumerNotFound), errors.Is(err, jetstream.ErrStreamNotFound):
		b.setInfo(nil)
		if !d.MustExist && !event.Fired(b.config.Stopping) {
			info, err = b.create(ctx, api)
		}
	case err == nil && update && info.Config.AckPolicy == jetstream.AckExplicitPolicy: // no update can change that policy
		info, err = b.write(ctx, api, true)
	}
	if err != nil {
		return err
	}
	b.adopt(info)
	return refuseUnsafe(info.Config)
}

// create makes the durable, and first its stream if the app has declared that.
func (b *binding) create(ctx context.Context, api broker.API) (*jetstream.ConsumerInfo, error) {
	d := b.config.Durable
	if err := api.EnsureDeclared(ctx, d.Stream); err != nil {
		return nil, err
	}
	made, err := b.write(ctx, api, false)
	if errors.Is(err, jetstream.ErrConsumerExists) {
		return api.Consumer(ctx, d.Stream, d.Name) // another replica was faster
	}
	if err == nil {
		b.config.Log.Info("made a missing consumer")
	}
	return made, err
}

// write creates or updates the durable, with as high a MaxAckPending as it can have if the code names none.
func (b *binding) write(ctx context.Context, api broker.API, update bool) (*jetstream.ConsumerInfo, error) {
	d := b.config.Durable
	config := d.Config
	config.Durable, config.MaxAckPending = d.Name, cmp.Or(config.MaxAckPending, defaultMaxAckPending)
	info, err := api.WriteConsumer(ctx, d.Stream, config, update)
	if limit, exceeded := broker.AckPendingLimit(err); exceeded && d.Config.MaxAckPending == 0 {
		config.MaxAckPending = limit
		return api.WriteConsumer(ctx, d.Stream, config, update)
	}
	return info, err
}

// unpin lets another replica take over a pinned consumer, which the server would do only after PinnedTTL.
func (b *binding) unpin(ctx context.Context, pin string) error {
	api, d := b.link.API(broker.Policy{}), b.config.Durable
	info, err := api.Consumer(ctx, d.Stream, d.Name)
	if err != nil {
		return err
	}
	for _, group := range info.PriorityGroups {
		if group.PinnedClientID == pin {
			return api.Unpin(ctx, d.Stream, d.Name, group.Group)
		}
	}
	return nil // the pin has moved on already
}

// adopt takes what a look has found: the terms, the ack floor, and whether this is still the same durable.
func (b *binding) adopt(info *jetstream.ConsumerInfo) {
	if b.known != nil && replaces(info, b.known) {
		b.disown(uint64(info.Created.UnixNano()))
	}
	b.known = info
	b.current.Store(newTerms(info.Config, b.config.Durable.ownFilter()))
	b.ledger.ConfirmUpTo(info.AckFloor.Stream)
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
	if info, _ := b.state(); info != nil || b.known == nil || broker.Transient(err) {
		b.missingSince = time.Time{}
		return
	}
	if b.missingSince.IsZero() {
		b.missingSince = time.Now()
	}
	if time.Since(b.missingSince) < b.config.Timers.Deleted {
		b.lookSoon()
		return
	}
	b.disown(math.MaxUint64)
}

// disown gives up the messages of a durable that has been deleted. See ledger.Ledger.Disown.
func (b *binding) disown(successorMade uint64) {
	b.ledger.Disown(successorMade)
	b.config.Log.Warn("the consumer was deleted on the server, and has lost its position", zap.Uint64("ackFloor", b.known.AckFloor.Stream))
	b.known = nil
}

// replaces says whether the durable was deleted and made again between two looks.
// A changed Created is not enough: up to 2.12.1, a restart of the server shifts it a little.
func replaces(info, was *jetstream.ConsumerInfo) bool {
	return !info.Created.Equal(was.Created) && info.Created.After(was.TimeStamp)
}

// lookSoon has watch look at the server.
func (b *binding) lookSoon() { wait.Signal(b.wanted) }

// look is lookSoon, with a channel that is closed once a look that began after the call has ended.
func (b *binding) look() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lookSoon()
	return b.looked
}

// watch looks at the server when asked to, and now and then, until ctx ends. It calls report after each look.
func (b *binding) watch(ctx context.Context, report func()) {
	for wait.Sleep(ctx, b.config.Timers.Tick) {
		select {
		case <-b.wanted:
		case <-time.After(b.config.Timers.Watch):
		case <-ctx.Done():
			return
		}
		b.mu.Lock()
		looked := b.looked
		b.looked = make(chan struct{})
		b.mu.Unlock()

		err := b.bind(ctx, b.link.API(broker.Policy{}), false)
		if ctx.Err() != nil {
			return
		}
		b.noteMissing(err)
		if !broker.Transient(err) {
			b.mu.Lock()
			b.fault = broker.Explain(err)
			b.mu.Unlock()
		}
		report()
		close(looked)
	}
}
