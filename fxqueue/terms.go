package fxqueue

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// terms is what the durable's settings on the server demand of us.
type terms struct {
	heartbeat  time.Duration
	resend     time.Duration
	maxExpiry  time.Duration
	maxBatch   int
	maxBytes   int
	maxDeliver int
	policy     ackPolicy
	group      string
	pinned     bool
	foreign    bool // the durable's filters pass nothing that we may handle
}

func newTerms(c jetstream.ConsumerConfig, own subjectFilter) *terms {
	ackWait := slices.Min(append([]time.Duration{cmp.Or(c.AckWait, time.Minute)}, c.BackOff...))
	third := max(ackWait/3, 2*time.Millisecond)
	t := &terms{
		heartbeat:  min(third, maxHeartbeat),
		resend:     min(third, resendAfter),
		maxExpiry:  cmp.Or(c.MaxRequestExpires, math.MaxInt64),
		maxBatch:   cmp.Or(c.MaxRequestBatch, math.MaxInt),
		maxBytes:   cmp.Or(c.MaxRequestMaxBytes, math.MaxInt),
		foreign:    !own.overlaps(filtersOf(c)),
		maxDeliver: c.MaxDeliver,
		pinned:     c.PriorityPolicy == jetstream.PriorityPolicyPinned,
	}
	if c.AckPolicy == jetstream.AckNonePolicy {
		t.policy = unacknowledged
	} else if c.MaxDeliver > 0 {
		t.policy = limitedDeliveries
	}
	if len(c.PriorityGroups) > 0 {
		t.group = c.PriorityGroups[0]
	}
	return t
}

// lastDelivery says whether the server would never deliver a message again.
func (t *terms) lastDelivery(deliveries int) bool {
	return t.policy == unacknowledged || t.maxDeliver > 0 && deliveries >= t.maxDeliver
}
