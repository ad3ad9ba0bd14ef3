package pull

import (
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// unknownShare stands for a doubt that no count of deliveries can settle.
const unknownShare = math.MinInt64

// doubts knows whether the server may take messages to be with us that are not.
// Those would be stranded: nobody gets them until their AckWait has passed.
//
// A doubt is raised by a pull that ends with no account of what it sent, as in an
// election or on a broken link, and by a hand-back that is not confirmed. The server cannot
// say who holds a message, but a later look settles the doubt if it shows one of these:
//
//   - we have received every delivery that was made since the pull was sent;
//   - no message is waiting for an ack;
//   - all that had been delivered when the pull was over has been acked.
//
// A doubt also lapses after AckWait. Several doubts merge into one, and the zero value has none.
type doubts struct {
	mu     sync.Mutex
	cause  error     // nil if there is no doubt
	over   time.Time // from when the server can have sent no more
	lapses time.Time
	others int64  // deliveries that had gone to other replicas before the doubt, or unknownShare
	mark   uint64 // the last sequence delivered by then, or MaxUint64 until a look has shown it
	looked bool   // a look since then has failed to settle it
}

// raise records a doubt about the deliveries until over. others is as in the field.
func (d *doubts) raise(cause error, others int64, over time.Time, ackWait time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.holds() {
		others = min(others, d.others)
	}
	d.cause, d.others, d.over, d.lapses, d.mark, d.looked = cause, others, over, over.Add(ackWait), math.MaxUint64, false
}

// holds says whether there is a doubt. The caller holds mu.
func (d *doubts) holds() bool { return d.cause != nil && time.Now().Before(d.lapses) }

// review takes a look that began at a time when we had received so many deliveries.
func (d *doubts) review(began time.Time, received int64, info *jetstream.ConsumerInfo) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.holds() || began.Before(d.over) {
		return
	}
	d.mark, d.looked = min(d.mark, info.Delivered.Stream), true
	if int64(info.Delivered.Consumer)-received <= d.others || info.NumAckPending == 0 || info.AckFloor.Stream >= d.mark {
		d.cause = nil
	}
}

// drop is for a durable that has been deleted, and holds nothing any more.
func (d *doubts) drop() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cause = nil
}

// err describes the doubt, or is nil if there is none.
func (d *doubts) err() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case !d.holds():
		return nil
	case d.looked:
		return fmt.Errorf("%w, and the server still waits for acks of messages that it delivered by then: any that were ours wait for AckWait", d.cause)
	default:
		return fmt.Errorf("%w, and the server could not be asked what it holds: any messages that were ours wait for AckWait", d.cause)
	}
}
