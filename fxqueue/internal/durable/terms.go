package durable

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// Terms is what the durable's settings on the server demand of whoever pulls from it.
type Terms struct {
	// MinAckWait and MaxAckWait bound how long the server waits for word of a delivery. They differ only with BackOff.
	MinAckWait, MaxAckWait time.Duration

	// These limit one pull.
	MaxExpiry          time.Duration
	MaxBatch, MaxBytes int

	Group    string // the priority group to pull in, if there are any
	Pinned   bool
	Unusable bool // it would lose work, or passes nothing that the app may handle
}

// NewTerms reads the settings that a durable has on the server.
func NewTerms(spec Spec, has jetstream.ConsumerConfig) *Terms {
	ackWaits := append([]time.Duration{cmp.Or(has.AckWait, time.Minute)}, has.BackOff...)
	t := &Terms{
		MinAckWait: slices.Min(ackWaits),
		MaxAckWait: slices.Max(ackWaits),
		MaxExpiry:  cmp.Or(has.MaxRequestExpires, math.MaxInt64),
		MaxBatch:   cmp.Or(has.MaxRequestBatch, math.MaxInt),
		MaxBytes:   cmp.Or(has.MaxRequestMaxBytes, math.MaxInt),
		Pinned:     has.PriorityPolicy == jetstream.PriorityPolicyPinned,
		Unusable:   !spec.Filter().Overlaps(subject.FilterOf(has)) || refuseUnsafe(spec, has) != nil,
	}
	if len(has.PriorityGroups) > 0 {
		t.Group = has.PriorityGroups[0]
	}
	return t
}
