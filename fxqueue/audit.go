package fxqueue

import (
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
)

// finding is a warning about a durable's settings. It is comparable, so that each is logged once.
type finding struct {
	setting       string
	loss          string // how it can lose messages, or else
	has, declared string // how it differs from the code
}

// audit lists the settings on the server that can lose messages, or are not the code's.
func audit(c Consumer, has jetstream.ConsumerConfig) (found []finding) {
	risk := func(holds bool, setting, loss string) {
		if holds {
			found = append(found, finding{setting: setting, loss: loss})
		}
	}
	risk(has.AckPolicy == jetstream.AckNonePolicy, "AckPolicy", "a message is gone once delivered, so it gets one attempt and a crash loses it")
	risk(has.AckPolicy == jetstream.AckAllPolicy, "AckPolicy", "an ack also settles earlier messages that are running or waiting for a retry")
	risk(has.MaxDeliver > 0, "MaxDeliver", "a message whose last delivery is cut short gets no dead letter unless a replica is connected as the server gives up; set it to -1")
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
	if filter := filtersOf(declared); len(filter) > 0 || !c.MustExist || c.Update {
		found = append(found, difference("FilterSubject", fmt.Sprint(filtersOf(has)), fmt.Sprint(filter))...)
	}
	return found
}

// difference finds none if the code leaves the setting unset.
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
		warnOfLoss(log, f.setting, f.loss)
	case update:
		log.Warn("a setting of the consumer has been changed on the server; unless this is a rollout, check that no other app uses its name", fields...)
	default:
		log.Warn("the consumer exists with another setting, and keeps it; set Consumer.Update to change it", fields...)
	}
}

// auditStream warns of a stream that can lose messages, or that the durable's filter misses.
func auditStream(log *zap.Logger, s jetstream.StreamConfig, durable jetstream.ConsumerConfig) {
	if s.Storage == jetstream.MemoryStorage {
		warnOfLoss(log, "Storage", "the stream does not outlive its servers")
	}
	if s.Discard == jetstream.DiscardOld && (s.MaxMsgs > 0 || s.MaxBytes > 0) {
		warnOfLoss(log, "Discard", "a full stream drops its oldest messages, handled or not")
	}
	for _, filter := range filtersOf(durable) {
		if !canMatch(s, filter) {
			log.Warn("a filter matches none of the stream's subjects: check the consumer's FilterSubject",
				zap.String("filter", filter), zap.Strings("subjects", s.Subjects))
		}
	}
}

func warnOfLoss(log *zap.Logger, setting, effect string) {
	log.Warn("a setting on the server can lose messages", zap.String("setting", setting), zap.String("effect", effect))
}
