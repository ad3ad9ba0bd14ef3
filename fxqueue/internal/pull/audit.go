package pull

import (
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// refuseUnsafe returns an error for a durable on which we could not keep our
// promise that a message is handled or becomes a dead letter.
func refuseUnsafe(has jetstream.ConsumerConfig) error {
	switch {
	case has.AckPolicy != jetstream.AckExplicitPolicy:
		return fmt.Errorf("the durable's AckPolicy is %v, which loses messages that fail, and cannot be changed: "+
			"delete the durable and make it again with explicit acks, or use another Consumer.Name", has.AckPolicy)
	case has.MaxDeliver > 0:
		return fmt.Errorf("the durable's MaxDeliver is %d, after which the server drops a message with no dead letter: "+
			"set it to -1 on the server or with Consumer.Update, and use Consumer.MaxAttempts", has.MaxDeliver)
	}
	return nil
}

// finding is a warning about a durable's settings. It is comparable, so that each is logged once.
type finding struct {
	setting       string
	loss          string // how it can lose messages, or else
	has, declared string // how it differs from the code
}

// audit lists the settings on the server that can lose messages, or are not the code's.
func audit(c Durable, has jetstream.ConsumerConfig) (found []finding) {
	risk := func(holds bool, setting, loss string) {
		if holds {
			found = append(found, finding{setting: setting, loss: loss})
		}
	}
	risk(has.InactiveThreshold > 0, "InactiveThreshold", "the consumer and its position are deleted when no replica runs for that long")
	risk(has.HeadersOnly, "HeadersOnly", "handlers and dead letters get no data")

	// Where a durable starts matters only as it is made, and its description never.
	declared := c.Config
	found = slices.Concat(found,
		difference("AckWait", has.AckWait, declared.AckWait),
		difference("MaxAckPending", has.MaxAckPending, declared.MaxAckPending),
		difference("MaxWaiting", has.MaxWaiting, declared.MaxWaiting),
		difference("MaxRequestBatch", has.MaxRequestBatch, declared.MaxRequestBatch),
		difference("MaxRequestExpires", has.MaxRequestExpires, declared.MaxRequestExpires),
		difference("MaxRequestMaxBytes", has.MaxRequestMaxBytes, declared.MaxRequestMaxBytes),
		difference("InactiveThreshold", has.InactiveThreshold, declared.InactiveThreshold),
		difference("HeadersOnly", has.HeadersOnly, declared.HeadersOnly),
		difference("ReplayPolicy", has.ReplayPolicy, declared.ReplayPolicy),
		difference("Replicas", has.Replicas, declared.Replicas),
		difference("MemoryStorage", has.MemoryStorage, declared.MemoryStorage),
		difference("PriorityPolicy", has.PriorityPolicy, declared.PriorityPolicy),
		difference("PinnedTTL", has.PinnedTTL, declared.PinnedTTL),
	)
	if len(declared.PriorityGroups) > 0 {
		found = append(found, difference("PriorityGroups", fmt.Sprint(has.PriorityGroups), fmt.Sprint(declared.PriorityGroups))...)
	}
	// No filter means every subject, unless an operator makes the durable.
	if filter := subject.FilterOf(declared); len(filter) > 0 || !c.MustExist || c.Update {
		found = append(found, difference("FilterSubject", fmt.Sprint(subject.FilterOf(has)), fmt.Sprint(filter))...)
	}
	return found
}

// difference compares one setting. It finds nothing if the code leaves the setting unset.
func difference[T comparable](setting string, has, declared T) []finding {
	var unset T
	if declared == unset || declared == has {
		return nil
	}
	return []finding{{setting: setting, has: fmt.Sprint(has), declared: fmt.Sprint(declared)}}
}

func (f finding) log(log *zap.Logger, update bool) {
	fields := []zap.Field{zap.String("setting", f.setting), zap.String("has", f.has), zap.String("declared", f.declared)}
	switch {
	case f.loss != "":
		broker.WarnOfLoss(log, f.setting, f.loss)
	case update:
		log.Warn("a setting of the consumer has been changed on the server; unless this is a rollout, check that no other app uses its name", fields...)
	default:
		log.Warn("the consumer exists with another setting, and keeps it; set Consumer.Update to change it", fields...)
	}
}

// auditStream warns of a stream that can lose messages, or that the durable's filter misses.
func auditStream(log *zap.Logger, s jetstream.StreamConfig, durable jetstream.ConsumerConfig) {
	if s.Storage == jetstream.MemoryStorage {
		broker.WarnOfLoss(log, "Storage", "the stream does not outlive its servers")
	}
	if s.Discard == jetstream.DiscardOld && (s.MaxMsgs > 0 || s.MaxBytes > 0) {
		broker.WarnOfLoss(log, "Discard", "a full stream drops its oldest messages, handled or not")
	}
	for _, filter := range subject.FilterOf(durable) {
		if !subject.CanMatch(s, filter) {
			log.Warn("a filter matches none of the stream's subjects: check the consumer's FilterSubject",
				zap.String("filter", filter), zap.Strings("subjects", s.Subjects))
		}
	}
}
