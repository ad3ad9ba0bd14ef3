package durable

import (
	"math/rand/v2"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
)

// server plays a stream and its durable. Like a real one, it can be late in counting an arrival or a delivery.
type server struct {
	random                    *rand.Rand
	filter                    string
	redelivers                bool
	last, waiting, deliveries uint64
	removed, aged             int64 // unhandled, and after their acks

	lateArrivals, lateDeliveries uint64
}

// tick lets the counts catch up, and then has more happen if it is busy.
func (s *server) tick(busy bool) {
	s.lateArrivals, s.lateDeliveries = 0, 0
	if !busy {
		return
	}
	delivered := s.random.Uint64N(s.waiting + 1)
	removed := s.random.Uint64N(s.waiting-delivered+1) * s.random.Uint64N(2)
	arrived := s.random.Uint64N(50)
	s.last, s.waiting, s.deliveries = s.last+arrived, s.waiting+arrived-delivered-removed, s.deliveries+delivered
	s.removed, s.aged = s.removed+int64(removed), s.aged+int64(delivered)
	if s.filter != "" {
		s.last += s.random.Uint64N(50)
	}
	if s.redelivers {
		s.deliveries += s.random.Uint64N(10)
	}
	s.lateArrivals, s.lateDeliveries = s.random.Uint64N(arrived+1), s.random.Uint64N(delivered+1)
}

func (s *server) stream() *jetstream.StreamInfo {
	return &jetstream.StreamInfo{Config: jetstream.StreamConfig{Subjects: []string{"orders.*"}}, State: jetstream.StreamState{LastSeq: s.last, Msgs: s.last - uint64(s.removed+s.aged), NumDeleted: 1}}
}

func (s *server) consumer() *jetstream.ConsumerInfo {
	return &jetstream.ConsumerInfo{
		Config: jetstream.ConsumerConfig{FilterSubject: s.filter}, NumPending: s.waiting - s.lateArrivals,
		Delivered: jetstream.SequenceInfo{Consumer: s.deliveries - s.lateDeliveries},
	}
}

func (s *server) survey(r *removal, busy bool) int64 {
	before := s.stream()
	s.tick(busy)
	first := s.consumer()
	s.tick(busy)
	return r.draw(before, first, s.consumer(), s.stream())
}

func TestTheBalanceNeverCountsTooManyAndIsExactWithoutFilterOrRedelivery(t *testing.T) {
	for seed := range uint64(400) {
		s := &server{random: rand.New(rand.NewPCG(seed, 0)), filter: []string{"", "orders.new"}[seed%2], redelivers: seed%4 >= 2}
		var r removal
		counted := s.survey(&r, false)
		for range 30 {
			s.tick(true)
			if counted += s.survey(&r, s.random.IntN(2) == 0); counted > s.removed {
				t.Fatalf("seed %d: counted %d of %d", seed, counted, s.removed)
			}
		}
		if counted += s.survey(&r, false); seed%4 == 0 && counted != s.removed {
			t.Fatalf("seed %d: counted %d of %d in the end", seed, counted, s.removed)
		}
	}
}

func TestADriftOfTheServersCountIsNoRemoval(t *testing.T) {
	s := &server{last: 10, waiting: 10}
	var r removal
	s.survey(&r, false)
	s.waiting, s.removed = 6, 3
	if counted := s.survey(&r, false); counted != 3 {
		t.Errorf("counted %d of 3", counted)
	}
}
