package pull

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/ledger"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
	"github.com/fxgrace/fxgrace/internal/event"
)

var (
	ackBodies = [...][]byte{ledger.InProgress: []byte("+WPI"), ledger.Done: []byte("+ACK"), ledger.Terminated: []byte("+TERM")}
	plainNak  = []byte("-NAK")
)

const (
	// resendAfter is how long an ack may go unconfirmed before it is sent again.
	resendAfter = 500 * time.Millisecond
	// maxHeartbeat does not depend on AckWait, which another replica may shorten at any moment.
	maxHeartbeat = 300 * time.Millisecond
	// busyTick is the number of acks in one tick from which they ask for no reply.
	busyTick = 200
	// floorStuckTicks is how long acks go back to asking for replies after a sign that the ack floor is not moving.
	floorStuckTicks = 50
	// floorAge is how old our sight of the ack floor may get while we ack. A deleted durable resumes from there.
	floorAge = time.Second
	// storedDelay is how soon a hand-back comes due if the server forgets it: see sendNak. Should the two
	// NAKs reach the server further apart than this, the second could take the message from another replica.
	storedDelay = 2 * time.Second
)

// acker tells the server what becomes of each message in the ledger. It ignores
// the errors of its sends: run repeats acks and heartbeats, and AckWait stands
// in for a lost NAK.
//
// An ack is confirmed in one of two ways. Usually it asks for a reply. Replies
// cost a fast consumer a third of its speed, so at a high rate the acks ask for
// none, and the binding reads the durable's ack floor instead.
type acker struct {
	link    *broker.Link
	config  *Config
	ledger  *ledger.Ledger[Message]
	binding *binding
	inbox   string // prefix of the subjects that confirmations come to

	thisTick, lastTick atomic.Int64 // acks
	floorStuckFor      atomic.Int64 // ticks for which every ack asks for a reply

	denied atomic.Pointer[broker.DeniedError] // while the NATS user may not ack

	// sending keeps a heartbeat from following a NAK, whose delay it would replace.
	// It also keeps the stop from closing the connection on a NAK that is about to be sent.
	sending sync.Mutex
}

// settle acks a message, and does not wait for the confirmation.
func (a *acker) settle(m *ledger.Entry[Message], kind ledger.Kind) {
	s := a.ledger.Ack(m, kind)
	a.count(s)
	if !s.Due || a.denial() != nil {
		return
	}
	busy := max(a.thisTick.Add(1), a.lastTick.Load()) >= busyTick
	if busy && a.floorStuckFor.Load() <= 0 && !event.Fired(a.config.Stopping) {
		_ = a.link.Conn().Publish(s.Reply, ackBodies[kind])
		a.binding.lookSoon()
	} else {
		a.send(s.Notice)
	}
}

// retry has the server deliver a message again after delay.
func (a *acker) retry(m *ledger.Entry[Message], delay time.Duration) {
	a.floorStuckFor.Store(floorStuckTicks)
	a.sending.Lock()
	defer a.sending.Unlock()
	s := a.ledger.Release(m)
	a.count(s)
	if s.Due {
		a.sendNak(s.Reply, delay)
	}
}

// handBack returns a message without a delay. It goes together with those that
// wait behind it, in stream order, once no pull of ours could bring it back.
func (a *acker) handBack(m *ledger.Entry[Message]) {
	if late := a.ledger.PutBack(m); late {
		a.nak(0, a.ledger.TakeBack()...)
	}
}

// count adds a message to the stop's report.
func (a *acker) count(s ledger.Settlement) {
	if !s.Abandoned && event.Fired(a.config.Stopping) {
		a.config.FinishedInStop(1)
	}
}

// send tells the server about a message. It asks for a reply to anything but a heartbeat.
func (a *acker) send(n ledger.Notice) {
	if n.Kind == ledger.InProgress {
		_ = a.link.Conn().Publish(n.Reply, ackBodies[n.Kind])
		return
	}
	var digits [20]byte
	_ = a.link.Conn().PublishRequest(n.Reply, a.inbox+string(strconv.AppendUint(digits[:0], n.Sequence, 10)), ackBodies[n.Kind])
}

// confirmed takes the server's reply to an ack. The last token of its subject is the message's sequence.
func (a *acker) confirmed(token string) {
	if sequence, ok := parseDecimal(token); ok {
		a.ledger.Confirm(sequence)
	}
}

// nak returns messages to the server. It is never repeated: by then the server may have
// given them to another replica.
func (a *acker) nak(delay time.Duration, back ...ledger.Notice) {
	a.sending.Lock()
	defer a.sending.Unlock()
	for _, n := range back {
		a.sendNak(n.Reply, delay)
	}
}

// sendNak has the server deliver a message again after delay. The caller holds sending.
//
// To get it back at once takes two NAKs. The server stores one that has a delay, but acts on it
// from a timer, and later messages overtake it meanwhile. A plain one keeps the message's place
// in line, but only in memory, so after a restart or an election it would wait for AckWait.
func (a *acker) sendNak(reply string, delay time.Duration) {
	if delay <= 0 {
		a.sendNak(reply, storedDelay)
		_ = a.link.Conn().Publish(reply, plainNak)
		return
	}
	_ = a.link.Conn().Publish(reply, fmt.Appendf(nil, `-NAK {"delay":%d}`, delay))
}

// nakAndWait returns once the server has processed the NAKs, so that no later
// pull overtakes them. The server takes them in order, so one reply stands for all.
// That reply can queue behind thousands of NAKs and heartbeats, and cannot be asked for again.
func (a *acker) nakAndWait(ctx context.Context, back []ledger.Notice) error {
	if len(back) == 0 {
		return nil
	}
	last := back[len(back)-1]
	a.nak(0, back[:len(back)-1]...)
	a.nak(storedDelay, last) // and then its plain NAK, which asks for the reply
	return a.link.API(broker.Policy{Wait: a.config.Timers.SlowLink, Insist: true}).Request(ctx, last.Reply, plainNak)
}

// run keeps the ledger's clock, and sends heartbeats and unconfirmed acks, until ctx ends.
func (a *acker) run(ctx context.Context) {
	var askedFloor time.Time
	for began, acked := time.Now(), false; ; {
		a.ledger.Tick(time.Since(began))
		a.lastTick.Store(a.thisTick.Swap(0))
		a.floorStuckFor.Add(-1)
		if acked = acked || a.lastTick.Load() > 0; acked && time.Since(askedFloor) >= floorAge {
			a.binding.lookSoon()
			askedFloor, acked = time.Now(), false
		}
		third := max(a.binding.terms().MinAckWait/3, 2*time.Millisecond)
		heartbeat := min(third, maxHeartbeat)
		if a.link.Conn().IsConnected() && a.mayAck(ctx) {
			a.remind(heartbeat, min(third, resendAfter))
		}
		if !wait.Sleep(ctx, min(a.config.Timers.Tick, heartbeat/2)) {
			return
		}
	}
}

// denial returns the right that we lack, or nil.
func (a *acker) denial() error {
	if denied := a.denied.Load(); denied != nil {
		return denied
	}
	return nil
}

// mayAck says whether the NATS user has the right to ack. After a denial it tries
// again with one heartbeat, once a minute and on each new link.
func (a *acker) mayAck(ctx context.Context) bool {
	denied := a.denied.Load()
	if denied == nil {
		return true
	}
	if a.link.RecentDenial("$JS.ACK.>") != nil {
		return false
	}
	err := a.link.API(broker.Policy{}).Request(ctx, denied.Subject, ackBodies[ledger.InProgress])
	return err == nil && a.denied.CompareAndSwap(denied, nil)
}

// remind sends the heartbeats and the repeated acks that are due.
func (a *acker) remind(heartbeat, resend time.Duration) {
	a.sending.Lock()
	defer a.sending.Unlock()
	for _, n := range a.ledger.Reminders(heartbeat, resend) {
		if n.Kind != ledger.InProgress {
			// The ack was lost, or one slow message holds the floor down.
			a.floorStuckFor.Store(floorStuckTicks)
		}
		a.send(n)
	}
}
