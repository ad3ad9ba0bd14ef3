package durable

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// maxMarks bounds a timeline. It is over an hour of traffic behind one message that is stuck.
const maxMarks = 4096

// timeline dates the durable's oldest unhandled message, which is the first above
// its ack floor. The server reports the floor but not that message's time, and to read
// it at each look would take a right to the whole stream. So the timeline collects marks from
// what we see anyway. The lowest mark above the floor gives an age that is never too high,
// and is exact on the replica that the message was delivered to.
type timeline struct {
	mu    sync.Mutex
	marks []mark // rising in both fields
}

// mark says that the durable's messages up to a sequence were stored by a Unix second of the server's clock.
type mark struct {
	sequence uint64
	second   int64
}

// add keeps a mark unless another says as much, and drops those that it makes needless.
func (t *timeline) add(sequence uint64, stored time.Time) {
	m := mark{sequence, stored.Unix()}
	t.mu.Lock()
	defer t.mu.Unlock()
	to, same := slices.BinarySearchFunc(t.marks, sequence, func(m mark, s uint64) int { return cmp.Compare(m.sequence, s) })
	if to < len(t.marks) && t.marks[to].second <= m.second {
		return
	}
	from := to
	for from > 0 && t.marks[from-1].second >= m.second {
		from--
	}
	if same {
		to++
	}
	if t.marks = slices.Replace(t.marks, from, to, m); len(t.marks) > maxMarks {
		for i := range maxMarks/2 + 1 {
			t.marks[i] = t.marks[2*i]
		}
		t.marks = t.marks[:maxMarks/2+1]
	}
}

// dropThrough forgets the marks up to a sequence, and returns the next, if there is one.
func (t *timeline) dropThrough(sequence uint64) (_ mark, found bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.marks = slices.DeleteFunc(t.marks, func(m mark) bool { return m.sequence <= sequence })
	if len(t.marks) == 0 {
		return mark{}, false
	}
	return t.marks[0], true
}

func (t *timeline) clear() { t.dropThrough(^uint64(0)) }

// age takes in a look, and returns the age of the oldest unhandled message at that moment.
func (t *timeline) age(info *jetstream.ConsumerInfo) time.Duration {
	if idle(info) {
		t.clear()
		return 0
	}
	t.add(info.Delivered.Stream, *cmp.Or(info.Delivered.Last, &info.TimeStamp))
	if info.NumPending > 0 {
		t.add(info.Delivered.Stream+1, info.TimeStamp) // stands for the next message, wherever the filter finds it
	}
	oldest, found := t.dropThrough(ackFloor(info))
	if !found {
		return 0
	}
	return time.Duration(max(info.TimeStamp.Unix()-oldest.second, 0)) * time.Second
}

func idle(info *jetstream.ConsumerInfo) bool { return info.NumPending == 0 && info.NumAckPending == 0 }

// Delivered takes the sequence and the time, in Unix nanoseconds, of a message that has come to this replica.
func (d *Durable) Delivered(sequence, stored uint64) {
	d.timeline.add(sequence, time.Unix(0, int64(stored)))
}

// dateBacklog reads the oldest unhandled message, which a process that has just started may not
// be sent for a long time. It returns false if it should be tried again. The right to it is optional.
func (d *Durable) dateBacklog(ctx context.Context) (done bool) {
	api, info := d.link.API(broker.Policy{}), d.State().Info
	if info == nil || idle(info) {
		return true
	}
	stream, err := api.Stream(ctx, d.spec.Stream)
	if err != nil {
		return !broker.Transient(err)
	}
	for _, pattern := range subject.FilterOf(info.Config).Patterns() {
		switch m, err := api.GetMsg(ctx, stream, ackFloor(info)+1, jetstream.WithGetMsgSubject(pattern)); {
		case errors.Is(err, jetstream.ErrMsgNotFound):
		case err != nil:
			return !broker.Transient(err)
		// Until its first ack a durable's floor can be below where it started, among messages that it does not owe.
		case info.Config.DeliverPolicy == jetstream.DeliverAllPolicy, m.Time.After(info.Created),
			info.Config.DeliverPolicy != jetstream.DeliverLastPerSubjectPolicy && (info.AckFloor.Consumer > 0 || info.NumAckPending == 0):
			d.timeline.add(m.Sequence, m.Time)
		}
	}
	return true
}
