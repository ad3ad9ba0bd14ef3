package pull

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// terms is what the durable's settings on the server demand of us.
type terms struct {
	heartbeat time.Duration // how often the server must hear of a message in hand
	resend    time.Duration // how soon an unconfirmed ack is sent again
	maxExpiry time.Duration // this and the next two limit a pull
	maxBatch  int
	maxBytes  int
	group     string // the priority group to pull in, if there are any
	pinned    bool
	unusable  bool // its filters pass nothing that we may handle, or refuseUnsafe objects to it
}

func newTerms(c jetstream.ConsumerConfig, own subject.Filter) *terms {
	ackWait := slices.Min(append([]time.Duration{cmp.Or(c.AckWait, time.Minute)}, c.BackOff...))
	third := max(ackWait/3, 2*time.Millisecond)
	t := &terms{
		heartbeat: min(third, maxHeartbeat),
		resend:    min(third, resendAfter),
		maxExpiry: cmp.Or(c.MaxRequestExpires, math.MaxInt64),
		maxBatch:  cmp.Or(c.MaxRequestBatch, math.MaxInt),
		maxBytes:  cmp.Or(c.MaxRequestMaxBytes, math.MaxInt),
		unusable:  !own.Overlaps(subject.FilterOf(c)) || refuseUnsafe(c) != nil,
		pinned:    c.PriorityPolicy == jetstream.PriorityPolicyPinned,
	}
	if len(c.PriorityGroups) > 0 {
		t.group = c.PriorityGroups[0]
	}
	return t
}
