package pull

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/durable"
	"github.com/fxgrace/fxgrace/fxqueue/internal/ledger"
)

func TestTheBufferFollowsTheHandlersPace(t *testing.T) {
	for took, ahead := range map[time.Duration]int{time.Second: 0, 10 * time.Millisecond: 40, 0: MaxAhead} {
		var p pace
		for range 10 {
			p.add(took)
		}
		if got := p.ahead(4); got != ahead {
			t.Errorf("4 workers and %v a message: %d ahead, want %d", took, got, ahead)
		}
	}
}

func TestNoPullCanBringMoreThanItsShareAndAnIdleWorkerAlwaysGetsOne(t *testing.T) {
	random, terms := rand.New(rand.NewPCG(1, 2)), durable.NewTerms(Durable{}, jetstream.ConsumerConfig{})
	for range 10_000 {
		consumers := 1 + random.IntN(40)
		budget := NewBudget(consumers, 1<<(10+random.IntN(14)))
		if total := consumers*budget.share + cap(budget.turns)*budget.largest; total > 32<<20 {
			t.Fatalf("%d consumers may hold %d bytes", consumers, total)
		}
		w := window{budget: budget, workers: 1 + random.IntN(3), tooLarge: random.IntN(2) == 0, redeliveries: random.IntN(2) == 0}
		b := ledger.Backlog{Running: random.IntN(w.workers + 1), Waiting: random.IntN(3)}
		b.Bytes = b.Waiting * random.IntN(budget.share)
		request, needsTurn := w.plan(b, 1+random.IntN(700), terms)
		most := request.Batch * budget.largest
		if request.MaxBytes > 0 {
			most = request.MaxBytes
		}
		switch {
		case needsTurn && (request.Batch != 1 || b.Busy() >= w.workers), !needsTurn && request.Batch > 0 && b.Bytes+most > budget.share:
			t.Fatalf("%+v with %+v asks for too much: %+v", w, b, request)
		case request.Batch == 0 && b.Waiting == 0 && b.Running < w.workers:
			t.Fatalf("%+v with %+v asks for nothing", w, b)
		}
	}
}

func TestSettlingMessagesTakeBytesAndNoWorker(t *testing.T) {
	w := window{budget: NewBudget(20, 1<<20), workers: 1, tooLarge: true}
	for bytes, want := range map[int]int{100: 1, w.budget.share: 0} {
		if request, _ := w.plan(ledger.Backlog{Settling: 5, Bytes: bytes}, 1, durable.NewTerms(Durable{}, jetstream.ConsumerConfig{})); request.Batch != want {
			t.Errorf("with %d bytes settling it asks for %d messages, want %d", bytes, request.Batch, want)
		}
	}
}

func TestALargeMessageArrivesFromAServerThatIsSlowToLoadIt(t *testing.T) {
	limits := durable.NewTerms(Durable{}, jetstream.ConsumerConfig{})
	for _, loading := range []time.Duration{time.Millisecond, 300 * time.Millisecond, 3 * time.Second} {
		w := window{budget: NewBudget(20, 1<<20), workers: 1, expiry: DefaultTimers().Expiry}
		pull := func(size int, loading time.Duration) (pullRequest, bool) {
			request, _ := w.plan(ledger.Backlog{}, 1, limits)
			result := pullResult{took: loading}
			switch {
			case size == 0 || request.Expires < loading:
				result.took = max(loading, request.Expires)
			case request.MaxBytes > 0 && size > request.MaxBytes:
				result.overflowed = true
			default:
				result.messages, result.lastSize = 1, size
			}
			w.learn(request, result, limits)
			return request, result.messages > 0
		}
		pull(1<<20, time.Millisecond) // the server slows down after it has refused the message once
		for pulls, arrived := 0, false; !arrived; pulls++ {
			if _, arrived = pull(1<<20, loading); pulls == 4 {
				t.Fatalf("with %v to load it, every pull expired first", loading)
			}
		}
		pull(0, 0)
		if idle, _ := pull(0, 0); idle.Expires != w.expiry {
			t.Errorf("after %v, a stop on an idle stream would wait %v", loading, idle.Expires)
		}
	}
}
