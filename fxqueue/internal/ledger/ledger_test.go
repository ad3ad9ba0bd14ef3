package ledger

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// ledgerModel drives a ledger as the other parts do, and plays the server.
type ledgerModel struct {
	t      *testing.T
	random *rand.Rand
	ledger *Ledger[uint64]
	now    time.Duration
	swept  bool

	messages []modelMessage   // by sequence, from 1
	started  []*Entry[uint64] // not yet settled
	replies  []uint64         // confirmations on their way
}

type modelMessage struct {
	deliveries int
	reply      string // of the latest delivery
	inHand     bool   // delivered, and neither NAKed nor confirmed
	started    bool   // since it came into hand
	settled    int    // results that were acks
	acked      bool   // on the server
}

func (s *ledgerModel) pick() (uint64, *modelMessage) {
	sequence := 1 + s.random.IntN(len(s.messages)-1)
	return uint64(sequence), &s.messages[sequence]
}

// deliver also repeats messages in hand, as a server does that has missed our heartbeats or our ack.
func (s *ledgerModel) deliver() {
	sequence, m := s.pick()
	if m.acked {
		return
	}
	m.deliveries++
	m.reply = fmt.Sprint(sequence, ".", m.deliveries)
	d := Arrival{Sequence: sequence, Stored: 7, Reply: m.reply, Size: 10}
	if repeat := s.ledger.Repeat(d); repeat != m.inHand {
		s.t.Fatalf("message %d: taken for a repeat: %v, in hand: %v", sequence, repeat, m.inHand)
	}
	if !m.inHand {
		m.inHand, m.started = s.ledger.Add(d, sequence), false
		if m.inHand && s.swept {
			s.t.Fatalf("message %d was taken after the stop", sequence)
		}
	}
}

func (s *ledgerModel) start() {
	sequence, d := s.ledger.Start()
	if d == nil {
		return
	}
	m := &s.messages[sequence]
	if m.started || !m.inHand || m.settled > 0 || s.swept {
		s.t.Fatalf("message %d started as %+v; after the stop: %v", d.arrival.Sequence, m, s.swept)
	}
	m.started = true
	s.started = append(s.started, d)
}

func (s *ledgerModel) settle() {
	if len(s.started) == 0 {
		return
	}
	i := s.random.IntN(len(s.started))
	d := s.started[i]
	if s.random.IntN(3) == 0 {
		s.ledger.LeftWorker(d) // and it is settled later
		return
	}
	s.started = slices.Delete(s.started, i, i+1)
	switch s.random.IntN(5) {
	case 0:
		s.nak(s.due(s.ledger.Release(d)))
	case 1:
		if late := s.ledger.PutBack(d); late != s.swept {
			s.t.Fatalf("late is %v", late)
		} else if late {
			s.nak(s.ledger.TakeBack()...)
		}
	default:
		s.messages[d.arrival.Sequence].settled++
		s.tell(s.due(s.ledger.Ack(d, Done)), s.random.IntN(3) == 0)
	}
	s.ledger.LeftWorker(d)
}

func (s *ledgerModel) due(result Settlement) Notice {
	if !result.Due || result.Abandoned != s.swept {
		s.t.Fatalf("settled as %+v; after the stop: %v", result, s.swept)
	}
	return result.Notice
}

func (s *ledgerModel) nak(back ...Notice) {
	if !slices.IsSortedFunc(back, func(a, b Notice) int { return cmp.Compare(a.Sequence, b.Sequence) }) {
		s.t.Fatalf("handed back out of order: %v", back)
	}
	for _, n := range back {
		m := &s.messages[n.Sequence]
		running := slices.ContainsFunc(s.started, func(d *Entry[uint64]) bool { return d.arrival.Sequence == n.Sequence })
		if !m.inHand || m.settled > 0 || n.Reply != m.reply || running {
			s.t.Fatalf("NAK %+v for %+v; running: %v", n, m, running)
		}
		m.inHand = false
	}
}

func (s *ledgerModel) tell(n Notice, lost bool) {
	m := &s.messages[n.Sequence]
	if !m.inHand || n.Reply != m.reply || (n.Kind == Done) != (m.settled == 1) {
		s.t.Fatalf("notice %+v for %+v", n, m)
	}
	if n.Kind == Done && !lost {
		m.acked = true
		s.replies = append(s.replies, n.Sequence)
	}
}

func (s *ledgerModel) confirm(lost bool) {
	for _, sequence := range s.replies {
		if !lost {
			s.ledger.Confirm(sequence)
			s.messages[sequence].inHand = false
		}
	}
	s.replies = nil
}

func (s *ledgerModel) confirmByFloor() {
	floor := 0
	for floor+1 < len(s.messages) && s.messages[floor+1].acked {
		floor++
		s.messages[floor].inHand = false
	}
	s.ledger.ConfirmUpTo(uint64(floor))
}

func (s *ledgerModel) tick(lossy bool) {
	s.now += time.Second
	s.ledger.Tick(s.now)
	due, inHand := s.ledger.Reminders(time.Second, time.Second), 0
	for _, m := range s.messages {
		if m.inHand {
			inHand++
		}
	}
	if len(due) != inHand {
		s.t.Fatalf("%d reminders for %d messages in hand", len(due), inHand)
	}
	for _, n := range due {
		s.tell(n, lossy && s.random.IntN(2) == 0)
	}
}

func (s *ledgerModel) stop() {
	back, taken, unsettled := s.ledger.Sweep()
	if taken != len(back) || unsettled != len(s.started) {
		s.t.Fatalf("the sweep counts %d taken and %d unsettled, want %d and %d", taken, unsettled, len(back), len(s.started))
	}
	s.nak(back...)
	s.swept = true
}

func TestTheLedgerSettlesEachMessageOnce(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := &ledgerModel{t: t, random: random, ledger: New[uint64](6), messages: make([]modelMessage, 13)}
		steps := []func(){
			s.deliver, s.deliver, s.deliver, s.start, s.start, s.settle, s.settle, s.confirmByFloor,
			func() { s.confirm(random.IntN(2) == 0) },
			func() { s.tick(true) },
			func() { s.ledger.Suspend(random.IntN(4) == 0) },
			func() { s.nak(s.ledger.TakeBack()...) },
		}
		func() {
			defer func() {
				if t.Failed() {
					t.Logf("seed %d", seed)
				}
			}()
			for range random.IntN(300) {
				steps[random.IntN(len(steps))]()
			}
			s.stop()
			for len(s.started) > 0 || random.IntN(10) > 0 {
				steps[random.IntN(len(steps))]()
			}
			s.tick(false) // the link has healed
			s.confirm(false)
			for sequence, m := range s.messages {
				if m.inHand || m.settled > 1 || m.acked != (m.settled == 1) {
					t.Fatalf("message %d ended as %+v", sequence, m)
				}
			}
			if b := s.ledger.Backlog(); b != (Backlog{}) || s.ledger.Unconfirmed() != 0 {
				t.Fatalf("the ledger ended with %+v", b)
			}
		}()
	}
}
