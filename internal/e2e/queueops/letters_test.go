package queueops_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestALetterInPartsIsCountedOnce(t *testing.T) {
	t.Parallel()
	m := newMeters()
	s := start(t, m.option(), consume(billing(func(context.Context, *fxqueue.Message) error { return fxqueue.Permanent(errDeclined) })))
	const labels = "{consumer=billing,stream=ORDERS}"
	var given int64
	fail := func(sizes ...int) {
		for _, size := range sizes {
			_, err := s.client.Publish(t.Context(), fxqueue.Outgoing{Subject: "orders.new", Data: make([]byte, size)})
			s.check(err)
		}
		given += int64(len(sizes))
		testkit.Until(t, "the letters are stored", func() bool { return m.read(t)["fxgrace.queue.dead_lettered"+labels] == given })
	}
	awaitGauge := func(want int64) {
		t.Helper()
		testkit.Until(t, fmt.Sprint("the gauge says ", want), func() bool { return m.read(t)["fxgrace.queue.dead_letters.stored"+labels] == want })
	}
	const twoParts = 600_000
	fail(twoParts, twoParts, twoParts, 10)
	awaitGauge(4)

	letters := s.client.DeadLetters()
	page, err := letters.List(t.Context(), fxqueue.LetterFilter{}, "", 0)
	s.check(err)
	for i, at := range []int{1, 0} { // from the middle of the stream, and then from its head
		s.check(letters.Discard(t.Context(), page.Letters[at].ID))
		awaitGauge(int64(3 - i))
	}

	s.check(s.client.JetStream().DeleteStream(t.Context(), "DEAD_LETTERS"))
	fail(10, 10, 10, twoParts, 10, 10)
	awaitGauge(6)
}
