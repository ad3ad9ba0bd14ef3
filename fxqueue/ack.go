package fxqueue

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/event"
)

// ackKind is what the server is told about a message that we keep in the ledger.
type ackKind uint8

const (
	ackProgress ackKind = iota // a heartbeat
	ackDone
	ackTerminate
)

var ackBodies = [...][]byte{ackProgress: []byte("+WPI"), ackDone: []byte("+ACK"), ackTerminate: []byte("+TERM")}

const (
	// resendAfter is how long an ack may go unconfirmed before it is sent again.
	resendAfter = 500 * time.Millisecond
	// maxHeartbeat does not depend on AckWait, which another replica may shorten at any moment.
	maxHeartbeat = 300 * time.Millisecond
	// busyTick is the number of acks in one tick from which they ask for no reply.
	busyTick = 200
)

// acker tells the server what becomes of each message in the ledger. It ignores
// the errors of its sends: run repeats acks and heartbeats, and AckWait stands
// in for a lost NAK.
//
// An ack is confirmed in one of two ways. Usually it asks for a reply. Replies
// cost a fast consumer a third of its speed, so at a high rate the acks ask for
// none, and the binding reads the durable's ack floor instead.
type acker struct {
	conn    *connection
	ledger  *ledger
	binding *binding
	inbox   string // prefix of the subjects that confirmations come to
	report  *fxdrain.Counter

	thisTick, lastTick atomic.Int64 // acks
	floorStuckFor      atomic.Int64 // ticks for which every ack asks for a reply

	denied atomic.Pointer[deniedError] // while the NATS user may not ack

	// sending keeps a heartbeat from following a NAK, whose delay it would replace.
	// It also keeps the stop from closing the connection on a NAK that is about to be sent.
	sending sync.Mutex
}

// ack settles a message that was handled. It does not wait for the confirmation.
func (a *acker) ack(m *delivery) { a.settle(m, ackDone) }

// terminate settles a message that has become a dead letter.
func (a *acker) terminate(m *delivery) { a.settle(m, ackTerminate) }

func (a *acker) settle(m *delivery, kind ackKind) {
	s := a.ledger.ack(m, kind)
	a.count(s)
	if !s.due || a.denial() != nil {
		return
	}
	busy := max(a.thisTick.Add(1), a.lastTick.Load()) >= busyTick
	if busy && a.floorStuckFor.Load() <= 0 && !event.Fired(a.conn.draining) {
		_ = a.conn.conn.Publish(s.reply, ackBodies[kind])
		a.binding.lookSoon()
	} else {
		a.send(s.notice)
	}
}

// retry has the server deliver a message again after delay.
func (a *acker) retry(m *delivery, delay time.Duration) {
	a.floorStuckFor.Store(int64(watchEvery / pause))
	a.sending.Lock()
	defer a.sending.Unlock()
	s := a.ledger.release(m)
	a.count(s)
	if s.due {
		_ = a.conn.conn.Publish(s.reply, nakBody(delay))
	}
}

// handBack returns a message without a delay. It goes together with those that
// wait behind it, in stream order, once no pull of ours could bring it back.
func (a *acker) handBack(m *delivery) {
	if late := a.ledger.putBack(m); late {
		a.nak(0, a.ledger.takeBack()...)
	}
}

// count adds a message to the stop's report.
func (a *acker) count(s settlement) {
	if !s.abandoned && event.Fired(a.conn.draining) {
		a.report.AddFinished(1)
	}
}

// send asks for a reply to anything but a heartbeat.
func (a *acker) send(n notice) {
	if n.kind == ackProgress {
		_ = a.conn.conn.Publish(n.reply, ackBodies[n.kind])
		return
	}
	var digits [20]byte
	_ = a.conn.conn.PublishRequest(n.reply, a.inbox+string(strconv.AppendUint(digits[:0], n.sequence, 10)), ackBodies[n.kind])
}

// confirmed takes the last token of a reply's subject.
func (a *acker) confirmed(token string) {
	if sequence, ok := parseDecimal(token); ok {
		a.ledger.confirm(sequence)
	}
}

// nak is sent only once: a second could reach the server after it has given the
// message to another replica.
func (a *acker) nak(delay time.Duration, back ...notice) {
	a.sending.Lock()
	defer a.sending.Unlock()
	for _, n := range back {
		_ = a.conn.conn.Publish(n.reply, nakBody(delay))
	}
}

func nakBody(delay time.Duration) []byte {
	if delay <= 0 {
		return []byte("-NAK")
	}
	return fmt.Appendf(nil, `-NAK {"delay":%d}`, delay)
}

// nakAndWait returns once the server has processed the NAKs, so that no later
// pull overtakes them. The server takes them in order, so one reply stands for all.
// That reply can queue behind thousands of NAKs and heartbeats, and cannot be asked for again.
func (a *acker) nakAndWait(ctx context.Context, back []notice) error {
	if len(back) == 0 {
		return nil
	}
	last := back[len(back)-1]
	a.nak(0, back[:len(back)-1]...)
	return a.conn.callWithin(ctx, maxLinkDelay, func(ctx context.Context) error {
		_, err := a.conn.conn.RequestWithContext(ctx, last.reply, nakBody(0))
		return err
	}, last.reply)
}

// run keeps the ledger's clock, and sends heartbeats and unconfirmed acks, until ctx ends.
func (a *acker) run(ctx context.Context) {
	for began := time.Now(); ; {
		a.ledger.tick(time.Since(began))
		a.lastTick.Store(a.thisTick.Swap(0))
		a.floorStuckFor.Add(-1)
		t := a.binding.terms()
		if a.conn.conn.IsConnected() && a.mayAck(ctx) {
			a.remind(t)
		}
		if !sleep(ctx, min(pause, t.heartbeat/2)) {
			return
		}
	}
}

// ackSubjects are the patterns of the two forms that an ack's subject can have.
func ackSubjects(c Consumer) []string {
	names := c.Stream + "." + c.Name + ".>"
	return []string{"$JS.ACK." + names, "$JS.ACK.*.*." + names}
}

// denial returns the right that we lack, or nil.
func (a *acker) denial() error {
	if denied := a.denied.Load(); denied != nil {
		return denied
	}
	return nil
}

// mayAck tries a denied right again with one heartbeat, once a minute and on each new link.
func (a *acker) mayAck(ctx context.Context) bool {
	denied := a.denied.Load()
	if denied == nil {
		return true
	}
	if a.conn.denials.recent("$JS.ACK.>") != nil {
		return false
	}
	err := a.conn.callOnce(ctx, func(ctx context.Context) error {
		_, err := a.conn.conn.RequestWithContext(ctx, denied.subject, ackBodies[ackProgress])
		return err
	}, denied.subject)
	return err == nil && a.denied.CompareAndSwap(denied, nil)
}

func (a *acker) remind(t *terms) {
	a.sending.Lock()
	defer a.sending.Unlock()
	for _, n := range a.ledger.reminders(t.heartbeat, t.resend) {
		if n.kind != ackProgress {
			// The ack was lost, or one slow message holds the floor down.
			a.floorStuckFor.Store(int64(watchEvery / pause))
		}
		a.send(n)
	}
}
