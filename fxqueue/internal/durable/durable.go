package durable

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/internal/event"
)

// Durable follows one consumer on the server. [Durable.State], [Durable.Stall] and
// [Durable.Lost] do not wait for the server, and may be called from any goroutine.
type Durable struct {
	link   *broker.Link
	config Config
	spec   Spec

	state    atomic.Pointer[State]
	stream   atomic.Pointer[jetstream.StreamConfig] // nil unless we may look at the stream
	lost     atomic.Int64
	monitor  monitor
	removal  removal
	timeline timeline

	// Only Open, and then Look, use these.
	last         *jetstream.ConsumerInfo // the latest sight of a durable, kept when that is deleted
	deleted      bool                    // last's durable has been reported as deleted
	missingSince time.Time               // zero unless every look since has found it missing
}

// State is what the last look found. Nobody may change it.
type State struct {
	Info  *jetstream.ConsumerInfo // nil while the durable is missing
	Terms *Terms                  // nil until it has been found once
	Fault error                   // why it cannot be consumed, unless that will pass
	// Age is that of the oldest message which is not acked, in whole seconds, or zero.
	Age time.Duration
}

// New returns a Durable that has not yet spoken to the server.
func New(link *broker.Link, config Config) *Durable {
	d := &Durable{link: link, config: config, spec: config.Spec}
	d.monitor.config = config
	d.removal.link, d.removal.config, d.removal.lost = link, config, &d.lost
	d.state.Store(&State{})
	return d
}

// State returns what the last look found.
func (d *Durable) State() State { return *d.state.Load() }

// Lost counts the messages that this replica has seen the durable miss for good.
func (d *Durable) Lost() int64 { return d.lost.Load() }

// Reserve makes a missing durable now if it would miss what is published before it
// exists: its stream keeps only what a consumer waits for, or it takes only new messages.
func (d *Durable) Reserve(ctx context.Context) error {
	api, s := d.link.StartAPI(), d.spec
	if s.MustExist {
		return nil
	}
	if _, err := api.Consumer(ctx, s.Stream, s.Name); errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil // an OnStart hook may yet make it
	} else if !errors.Is(err, jetstream.ErrConsumerNotFound) {
		return broker.Explain(err)
	}
	if s.Config.DeliverPolicy != jetstream.DeliverNewPolicy {
		// If we may not look, assume the worse case.
		if stream, err := api.Stream(ctx, s.Stream); err == nil && stream.CachedInfo().Config.Retention != jetstream.InterestPolicy {
			return nil
		}
	}
	_, err := d.create(ctx, api)
	return broker.Explain(err)
}

// Open finds, makes or updates the durable. Its error names the fix for one that
// would lose work, or that has another filter than the code.
func (d *Durable) Open(ctx context.Context) error {
	api := d.link.StartAPI()
	found, err := d.findOrMake(ctx, api)
	if err != nil {
		return broker.Explain(err)
	}
	info := found
	stream, _ := d.lookAtStream(ctx) // the app may lack the right
	if d.spec.Update && updatable(d.spec, found.Config) {
		if info, err = d.update(ctx, api, found, stream); err != nil {
			return broker.Explain(err)
		}
	}
	if err := errors.Join(refuseUnsafe(d.spec, info.Config), refuseFilter(d.spec, info.Config, d.stream.Load())); err != nil {
		return err
	}
	d.last = info
	d.state.Store(&State{Info: info, Terms: NewTerms(d.spec, info.Config), Age: d.timeline.age(info)})
	if stream != nil {
		auditStream(d.config.Log, stream.Config, info.Config)
		d.removal.open(stream, found)
	}
	return nil
}

// Look brings State up to date, and makes the durable again if it has vanished. If
// deletedBefore is not zero, the durable that we knew is gone, and with it every
// delivery of a message that was stored before that time, in Unix nanoseconds.
func (d *Durable) Look(ctx context.Context) (deletedBefore uint64) {
	info, err := d.findOrMake(ctx, d.link.API(broker.Policy{}))
	state := d.State()
	switch {
	case ctx.Err() != nil, broker.Transient(err):
		d.missingSince = time.Time{}
		return 0
	case err == nil:
		if replaces(info, d.last) {
			deletedBefore = uint64(info.Created.UnixNano())
			d.logDeletion()
			d.timeline.clear() // its stream may be new too
		}
		d.last, d.deleted, d.missingSince = info, false, time.Time{}
		state.Info, state.Terms, state.Fault = info, NewTerms(d.spec, info.Config), refuseUnsafe(d.spec, info.Config)
		if Led(info) {
			state.Age = d.timeline.age(info)
		}
	case d.missingSince.IsZero():
		state.Fault = broker.Explain(err)
	default:
		state.Info, state.Fault = nil, broker.Explain(err)
		if time.Since(d.missingSince) >= d.config.Timers.Deleted {
			deletedBefore = math.MaxUint64
			d.logDeletion()
		}
	}
	d.state.Store(&state)
	return deletedBefore
}

func (d *Durable) logDeletion() {
	if !d.deleted {
		d.deleted = true
		d.config.Log.Warn("the consumer was deleted on the server", zap.Uint64("ackFloor", ackFloor(d.last)))
	}
}

// replaces says whether the durable was deleted and made again between two looks.
// A changed Created is not enough: up to 2.12.1, a restart of the server shifts it a little.
func replaces(info, was *jetstream.ConsumerInfo) bool {
	return !info.Created.Equal(was.Created) && info.Created.After(was.TimeStamp)
}

func (d *Durable) findOrMake(ctx context.Context, api broker.API) (*jetstream.ConsumerInfo, error) {
	info, err := api.Consumer(ctx, d.spec.Stream, d.spec.Name)
	if !errors.Is(err, jetstream.ErrConsumerNotFound) && !errors.Is(err, jetstream.ErrStreamNotFound) {
		return info, err
	}
	if d.missingSince.IsZero() {
		d.missingSince = time.Now()
	}
	if d.spec.MustExist || event.Fired(d.config.Stopping) {
		return nil, err
	}
	if info, err = d.create(ctx, api); err == nil {
		d.missingSince = time.Time{}
	}
	return info, err
}

// lookAtStream makes one try, and keeps the stream's settings for the comparison of filters.
func (d *Durable) lookAtStream(ctx context.Context) (*jetstream.StreamInfo, error) {
	info, err := streamInfo(ctx, d.link.API(broker.Policy{}), d.spec.Stream)
	if err == nil {
		d.stream.Store(&info.Config)
	}
	return info, err
}

func streamInfo(ctx context.Context, api broker.API, name string) (*jetstream.StreamInfo, error) {
	stream, err := api.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
	return stream.CachedInfo(), nil
}

// Led says whether a consumer's leader gave this answer. Without one, a follower may answer with stale counts.
func Led(info *jetstream.ConsumerInfo) bool { return info.Cluster == nil || info.Cluster.Leader != "" }
