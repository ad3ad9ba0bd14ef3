package durable

import (
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// refuseUnsafe returns an error for a durable on which we could not keep our
// promise that a message is handled or becomes a dead letter. The code may ask for
// some such settings, and then knows what it gets.
func refuseUnsafe(spec Spec, has jetstream.ConsumerConfig) error {
	const unasked = "the durable has %s, so %s: %s, or accept that by setting Consumer.Config.%[1]s"
	const unset = "unset it on the server or with Consumer.Update"
	switch {
	case has.AckPolicy != jetstream.AckExplicitPolicy:
		return fmt.Errorf("the durable's AckPolicy is %v, which loses messages that fail, and cannot be changed: "+
			"delete the durable and make it again with explicit acks, or use another Consumer.Name", has.AckPolicy)
	case has.MaxDeliver > 0:
		return fmt.Errorf("the durable's MaxDeliver is %d, after which the server drops a message with no dead letter: "+
			"set it to -1 on the server or with Consumer.Update, and use Consumer.MaxAttempts", has.MaxDeliver)
	case has.HeadersOnly && !spec.Config.HeadersOnly:
		return fmt.Errorf(unasked, "HeadersOnly", "handlers and dead letters get no data", unset)
	case has.InactiveThreshold > 0 && spec.Config.InactiveThreshold == 0:
		return fmt.Errorf(unasked, "InactiveThreshold", "it is deleted with its position when no replica runs for "+has.InactiveThreshold.String(),
			unset+" (a stream's ConsumerLimits can impose it)")
	case has.MemoryStorage && !spec.Config.MemoryStorage:
		return fmt.Errorf(unasked, "MemoryStorage", "its position does not outlive its servers", "delete the durable and make it again without")
	}
	return nil
}

// updatable is false for an unsafe durable that no update can mend, so that the error is ours, with its fix.
func updatable(spec Spec, has jetstream.ConsumerConfig) bool {
	return has.AckPolicy == jetstream.AckExplicitPolicy && (!has.MemoryStorage || spec.Config.MemoryStorage)
}

// refuseFilter returns an error for a durable that passes other subjects than the code asks for.
func refuseFilter(spec Spec, has jetstream.ConsumerConfig, stream *jetstream.StreamConfig) error {
	if sameFilter(spec, has, stream) {
		return nil
	}
	return fmt.Errorf("the durable's filter is %q, and the code's is %q: set Consumer.Update to change the durable, "+
		"or Consumer.Config.FilterSubjects to what it has", subject.FilterOf(has).Patterns(), spec.Filter().Patterns())
}

func sameFilter(spec Spec, has jetstream.ConsumerConfig, stream *jetstream.StreamConfig) bool {
	theirs, ours := subject.FilterOf(has).Within(stream), spec.Filter().Within(stream)
	return spec.leavesFilterOpen() || theirs.Covers(ours) && ours.Covers(theirs)
}

// finding is a setting that differs from the code. It is comparable, so that each is logged once.
type finding struct{ setting, has, declared string }

// audit lists the settings on the server that are not the code's. The stream may be nil.
func audit(spec Spec, has jetstream.ConsumerConfig, stream *jetstream.StreamConfig) []finding {
	// Where a durable starts matters only as it is made, and its description never.
	declared := spec.Config
	found := slices.Concat(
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
	if !sameFilter(spec, has, stream) {
		found = append(found, finding{"FilterSubject", fmt.Sprint(subject.FilterOf(has)), fmt.Sprint(spec.Filter())})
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
	if update || f.setting == "FilterSubject" { // which was the code's at the start
		log.Warn("a setting of the consumer has been changed on the server; unless this is a rollout, check that no other app uses its name", fields...)
	} else {
		log.Warn("the consumer exists with another setting, and keeps it; set Consumer.Update to change it", fields...)
	}
}

// auditStream warns of a stream that can lose messages, or that the durable's filter misses.
func auditStream(log *zap.Logger, s jetstream.StreamConfig, durable jetstream.ConsumerConfig) {
	if s.Storage == jetstream.MemoryStorage {
		log.Warn("the stream can lose messages: it is in memory, and does not outlive its servers")
	}
	if s.Discard == jetstream.DiscardOld && (s.MaxMsgs > 0 || s.MaxBytes > 0) {
		log.Warn("the stream can lose messages: when full it drops its oldest, handled or not, unless Discard is new")
	}
	for _, filter := range subject.FilterOf(durable) {
		if !subject.CanMatch(s, filter) {
			log.Warn("a filter matches none of the stream's subjects: check the consumer's FilterSubject",
				zap.String("filter", filter), zap.Strings("subjects", s.Subjects))
		}
	}
}
