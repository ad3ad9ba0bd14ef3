package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// These tests run at a tenth of real time or less, with an AckWait of a second or two.
func TestCrashesThatAreNoMessagesFault(t *testing.T) {
	t.Parallel()
	bin := testkit.Build(t, "./testdata/replica")
	send := func(b *broker, n, milliseconds int) {
		for i := range n {
			b.instruct("orders.billing.new", fmt.Sprint("m", i), "ok", milliseconds)
		}
	}
	// finish has a healthy replica work off the backlog.
	finish := func(d *deployment, b *broker, messages int) {
		d.restartUntil(0, func() bool { return b.finished("billing") })
		if handled, letters := len(d.tally("handled")), len(b.deadLetterErrors()); handled != messages || letters > 0 {
			d.t.Errorf("%d of %d messages were handled, and %d are dead letters", handled, messages, letters)
		}
	}

	t.Run("a version that crashes on every message", func(t *testing.T) {
		s, b := setup(t)
		d := newDeployment(t, bin, s.URL(), "WORKERS=4", "ACK_WAIT=300ms")
		send(b, 3, 0)
		broken := *d
		broken.env = append(slices.Clone(d.env), "BROKEN=true")
		// Taken at face value, six crashes would quarantine one of them.
		for crashes := 0; crashes < 9 && !b.finished("billing"); crashes++ {
			replica := broken.start()
			testkit.Until(t, "the replica crashes", func() bool { return replica.Exited() || b.finished("billing") })
		}
		finish(d, b, 3)
	})

	t.Run("a loop of SIGKILLs", func(t *testing.T) {
		s, b := setup(t)
		d := newDeployment(t, bin, s.URL(), "WORKERS=4", "ACK_WAIT=300ms")
		send(b, 4, 600)
		random := rand.New(rand.NewPCG(1, 0))
		for range 10 {
			replica := d.start()
			replica.Await(replicaStarted)
			time.Sleep(time.Duration(400+random.IntN(150)) * time.Millisecond)
			replica.Signal(os.Kill)
			replica.Wait()
		}
		finish(d, b, 4)
	})

	t.Run("SIGKILLs that follow a SIGTERM", func(t *testing.T) {
		s, b := setup(t)
		d := newDeployment(t, bin, s.URL())
		b.makeHistory(func(*jetstream.StreamConfig) {})
		send(b, 1, 3_600_000)
		for run := 1; run <= 6; run++ {
			replica := d.start()
			testkit.Until(t, "the handler runs", func() bool { b.wantLetters(0); return d.tally("began")["m0"] >= run })
			replica.Signal(syscall.SIGTERM)
			testkit.Until(t, "no record says that it runs", func() bool {
				record, err := must(b.Stream(t.Context(), historyStream)).GetLastMsgForSubject(t.Context(), b.recordSubject(1))
				return errors.Is(err, jetstream.ErrMsgNotFound) || strings.Contains(string(must(record, err).Data), "ended")
			})
			replica.Signal(os.Kill)
			replica.Wait()
		}
		b.dropFilter()
		wantFailures(t, s.URL(), b, 3)
	})
}

func TestBystandersOfACrashHoldUpNoOtherWork(t *testing.T) {
	s, b := setup(t)
	const bystanders = 4
	b.suspects(bystanders)
	g := newGate(t)
	c := billing(func(ctx context.Context, m *fxqueue.Message) error {
		if m.Sequence > bystanders {
			return nil
		}
		return g.then(succeed)(ctx, m)
	})
	c.Workers = 2 * bystanders
	var l ledger
	other := billing(l.handle)
	other.Name = "mail"
	start(t, s.URL(), consume(c), consume(other))
	for range bystanders { // none has to end for the next to begin
		testkit.Receive(t, g.entered)
		b.send(1)
		l.await(t, b.sent)
	}
	g.open()
	b.awaitSettled()
	b.wantLetters(0)
}
