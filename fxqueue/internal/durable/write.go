package durable

import (
	"cmp"
	"context"
	"errors"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// defaultMaxAckPending is for a Spec that sets none. A message that waits for
// a retry counts as pending, so at the server's default of 1,000 a few failures in
// a hundred would soon hold up all the rest.
const defaultMaxAckPending = 100_000

// create makes the durable, and first its stream if the app has declared that.
func (d *Durable) create(ctx context.Context, api broker.API) (*jetstream.ConsumerInfo, error) {
	if err := api.EnsureDeclared(ctx, d.spec.Stream); err != nil {
		return nil, err
	}
	config := d.spec.Config
	if d.last != nil {
		config.PauseUntil = d.last.Config.PauseUntil
		// Without the right to look, we cannot know that the old position means anything.
		if stream, err := streamInfo(ctx, api, d.spec.Stream); err == nil {
			config = resume(config, d.last, stream)
		} else if !broker.IsDenied(err) {
			return nil, err
		}
	}
	made, err := d.write(ctx, api, config, false)
	if errors.Is(err, jetstream.ErrConsumerExists) {
		return api.Consumer(ctx, d.spec.Stream, d.spec.Name) // another replica was faster
	}
	if err == nil {
		d.config.Log.Info("made a missing consumer", zap.Stringer("deliverPolicy", config.DeliverPolicy), zap.Uint64("startSequence", config.OptStartSeq))
	}
	return made, err
}

// resume has the successor of a deleted durable start where that had got to.
func resume(config jetstream.ConsumerConfig, last *jetstream.ConsumerInfo, stream *jetstream.StreamInfo) jetstream.ConsumerConfig {
	switch floor := ackFloor(last); {
	case stream.Config.Retention == jetstream.WorkQueuePolicy:
		return config // it holds only what is not acked, and allows no other start
	case stream.Created.After(last.TimeStamp), stream.State.LastSeq < floor:
		return config // another stream of that name, whose sequences have started over
	case floor > 0:
		return startingAs(config, jetstream.ConsumerConfig{DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: floor + 1})
	case last.Config.DeliverPolicy == jetstream.DeliverNewPolicy:
		return startingAs(config, jetstream.ConsumerConfig{DeliverPolicy: jetstream.DeliverByStartTimePolicy, OptStartTime: &last.Created})
	default:
		return startingAs(config, last.Config)
	}
}

// ackFloor is the sequence up to which the durable owes nothing.
func ackFloor(info *jetstream.ConsumerInfo) uint64 {
	if info.NumAckPending == 0 {
		return info.Delivered.Stream // the server's floor may stay at zero until the first ack
	}
	return info.AckFloor.Stream
}

// startingAs returns config with the starting point of another.
func startingAs(config, other jetstream.ConsumerConfig) jetstream.ConsumerConfig {
	config.DeliverPolicy, config.OptStartSeq, config.OptStartTime = other.DeliverPolicy, other.OptStartSeq, other.OptStartTime
	return config
}

// update applies the code's settings, and reports what a wider filter comes too late
// for. stream is from just before the call, or nil if we may not look at it.
func (d *Durable) update(ctx context.Context, api broker.API, was *jetstream.ConsumerInfo, stream *jetstream.StreamInfo) (*jetstream.ConsumerInfo, error) {
	old := subject.FilterOf(was.Config).Within(d.stream.Load())
	widens := !old.Covers(d.spec.Filter())
	if widens {
		// Again, so that all that it has gained since is within what the stream has.
		var err error
		if was, err = api.Consumer(ctx, d.spec.Stream, d.spec.Name); err != nil {
			return nil, err
		}
	}
	// The server refuses to change where a durable started, which for one that has resumed is not what the code says.
	info, err := d.write(ctx, api, startingAs(d.spec.Config, was.Config), true)
	if err != nil || !widens {
		return info, err
	}
	log := d.config.Log.With(zap.Strings("was", old), zap.Strings("filter", d.spec.Filter()))
	const fix = "to handle them, add a consumer of the new subjects under another Name"
	switch skipped, through, err := d.countSkipped(ctx, old, stream, int64(info.NumPending)-int64(was.NumPending)); {
	case err != nil:
		log.Error("the consumer's filter was widened, and skips any stored messages of the new subjects that it has passed; "+fix, zap.NamedError("notCounted", err))
	case skipped > 0:
		d.lost.Add(skipped)
		log.Error("the consumer's filter was widened, and skips stored messages that it has passed; "+fix, zap.Int64("messages", skipped), zap.Uint64("throughSequence", through))
	}
	return info, nil
}

// countSkipped counts the stored messages that only the new filter passes, less those
// that the durable gained by the update. Its position would not do: that is reported as of
// the last delivery, though the server has searched on from there. Traffic during the
// update can make the count too high, and never too low.
func (d *Durable) countSkipped(ctx context.Context, old subject.Filter, before *jetstream.StreamInfo, gained int64) (skipped int64, through uint64, _ error) {
	after, err := d.lookAtStream(ctx)
	if err != nil {
		return 0, 0, err
	}
	for _, pattern := range d.spec.Filter().Patterns() {
		if old.Covers(subject.Filter{pattern}) {
			continue
		}
		_, contents, err := d.link.API(broker.Policy{}).Contents(ctx, d.spec.Stream, pattern, false)
		if err != nil {
			return 0, 0, err
		}
		for name, n := range contents.State.Subjects {
			if !old.Passes(name) {
				skipped += int64(n)
			}
		}
	}
	if before != nil {
		skipped -= max(gained-int64(after.State.LastSeq-before.State.LastSeq), 0)
	}
	return skipped, after.State.LastSeq, nil
}

// write creates or updates the durable, with as high a MaxAckPending as it can have if the code names none.
func (d *Durable) write(ctx context.Context, api broker.API, config jetstream.ConsumerConfig, update bool) (*jetstream.ConsumerInfo, error) {
	config.Durable, config.MaxAckPending = d.spec.Name, cmp.Or(config.MaxAckPending, defaultMaxAckPending)
	info, err := api.WriteConsumer(ctx, d.spec.Stream, config, update)
	if limit, exceeded := broker.AckPendingLimit(err); exceeded && d.spec.Config.MaxAckPending == 0 {
		config.MaxAckPending = limit
		return api.WriteConsumer(ctx, d.spec.Stream, config, update)
	}
	return info, err
}

// Unpin lets another replica take over a pinned consumer, which the server would do only after PinnedTTL.
func (d *Durable) Unpin(ctx context.Context, pin string) error {
	api := d.link.API(broker.Policy{})
	info, err := api.Consumer(ctx, d.spec.Stream, d.spec.Name)
	if err != nil {
		return err
	}
	if len(info.Config.PriorityGroups) == 0 {
		return errors.New("the durable has lost its priority groups, and the server unpins only a group")
	}
	for _, group := range info.PriorityGroups {
		if group.PinnedClientID == pin {
			return api.Unpin(ctx, d.spec.Stream, d.spec.Name, group.Group)
		}
	}
	return nil // the pin has moved on already
}
