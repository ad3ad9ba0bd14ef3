package pull

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/ledger"
	"github.com/fxgrace/fxgrace/internal/event"
)

// source decides when to pull messages into the ledger, and hands back those
// that should not wait here. It knows nothing of handlers.
type source struct {
	link    *broker.Link
	config  *Config
	binding *binding
	ledger  *ledger.Ledger[Message]
	acks    *acker
	puller  *puller
	pace    pace
	pauses  *pauses
	doubts  *doubts

	stopped chan struct{} // closed when run returns

	// Only run's goroutine uses these.
	window      window
	askedOthers time.Time

	mu    sync.Mutex
	fault error // why the last pull failed
}

// run pulls until the stop begins, and returns once every message in hand is
// settled, or when ctx ends. It hands messages back only between pulls, since an
// open pull would bring them straight back.
func (s *source) run(ctx context.Context, budget Budget) {
	defer close(s.stopped)
	s.window = window{budget: budget, workers: s.config.Workers, expiry: s.config.Timers.Expiry, redeliveries: true}
	for stopping := s.config.Stopping; ctx.Err() == nil; {
		worked, done := s.step(ctx, event.Fired(s.config.Stopping))
		if done {
			return
		}
		if worked {
			continue
		}
		select {
		case <-s.ledger.Room():
		case <-s.pauses.changed:
		case <-time.After(s.config.Timers.Tick):
		case <-stopping:
			stopping = nil
		case <-ctx.Done():
		}
	}
}

// step does the next thing that is due: a hand-back or a pull. worked says that there
// was one, and done that the stop has nothing left to wait for.
func (s *source) step(ctx context.Context, stopping bool) (worked, done bool) {
	if stopping && s.ledger.Backlog().Longest > s.config.Timers.MaxWait {
		s.pauses.set(pausedByStop, "the rest of the buffer would hold up the stop")
	}
	if s.acks.denial() == nil {
		s.pauses.set(pausedByDenial, "")
	} else {
		s.pauses.set(pausedByDenial, "the NATS user may not ack")
	}
	paused := s.pauses.reason() != ""
	ahead := s.pace.ahead(s.config.Workers)
	// Waiting until half of the buffer is free makes for fewer, larger pulls.
	refillAt := s.config.Workers + ahead - ahead/2 - 1
	if stopping || paused {
		s.ledger.NotifyAt(math.MaxInt)
	} else {
		s.ledger.NotifyAt(refillAt)
	}

	b := s.ledger.Backlog() // after NotifyAt, so that no change is missed
	switch {
	case s.mustHandBack(ctx, b, paused):
		return s.handBack(ctx), false
	case stopping || paused:
		if b.Busy() == 0 {
			s.unpin(ctx)
		}
		return false, stopping && b.Busy() == 0
	case b.Active() > refillAt, b.Unwanted > 0, b.Longest > s.config.Timers.MaxWait, b.Held >= maxHeld, s.link.Moving():
		return false, false
	}
	return s.pull(ctx, b, s.config.Workers+ahead-b.Active()), false
}

// pull asks for up to room messages, and returns when that request has ended. It
// returns false if nothing may be asked for just now.
func (s *source) pull(ctx context.Context, b ledger.Backlog, room int) (sent bool) {
	t := s.binding.terms()
	if !t.Pinned {
		s.unpin(ctx) // if the durable has lost its pinning, it refuses a pull with our pin, and serves none without
	}
	request, needsTurn := s.window.plan(b, room, t)
	if request.Batch == 0 || t.Unusable || broker.IsDenied(s.pullFault()) && s.link.RecentDenial(s.puller.right) != nil {
		return false
	}
	if needsTurn {
		select {
		case s.window.budget.turns <- struct{}{}:
		case <-s.pauses.changed:
			return true // to think again
		case <-s.config.Stopping:
			return false
		case <-ctx.Done():
			return false
		}
	}
	var result pullResult
	select {
	case result = <-s.puller.send(request):
	case <-ctx.Done():
	}
	if needsTurn {
		<-s.window.budget.turns
	}
	s.window.learn(request, result, t)
	s.mu.Lock()
	s.fault = result.err
	s.mu.Unlock()
	if result.err != nil {
		s.awaitRecovery(ctx, result.err)
	}
	return true
}

// awaitRecovery waits, after a failed pull, for a fresh look at the durable.
func (s *source) awaitRecovery(ctx context.Context, err error) {
	var rest time.Duration
	if errors.Is(err, errServerShutdown) {
		rest = time.Second // it takes requests for a moment longer, and answers none
	}
	rested := time.After(rest)
	for looked := s.binding.look(); looked != nil || rested != nil; {
		select {
		case <-looked:
			looked = nil
		case <-rested:
			rested = nil
		case <-s.config.Stopping:
			return
		case <-ctx.Done():
			return
		}
	}
}

// mustHandBack says whether the buffer should go back to the server now.
//
// It holds a single worker's buffer while its handler runs: should
// that message be handed back too, it must go first. But no order is promised
// among several replicas, so one that is waiting for messages always gets them.
func (s *source) mustHandBack(ctx context.Context, b ledger.Backlog, paused bool) bool {
	unwanted := b.Unwanted > 0 || paused && b.Waiting > 0
	if unwanted && (s.config.Workers > 1 || b.Running == 0) {
		return true
	}
	return (unwanted || b.Longest > s.config.Timers.MaxWait) && s.othersWaiting(ctx)
}

// othersWaiting says whether another replica has a pull open. It asks the server at most twice in Timers.MaxWait.
func (s *source) othersWaiting(ctx context.Context) bool {
	if time.Since(s.askedOthers) < s.config.Timers.MaxWait/2 || s.binding.terms().Pinned {
		return false
	}
	s.askedOthers = time.Now()
	select {
	case <-s.binding.look():
	case <-ctx.Done():
		return false
	}
	info, _ := s.binding.state()
	return info != nil && info.NumWaiting > 0
}

// handBack returns every message that no worker has to the server, in stream order, and
// waits for its word. While the link is down it keeps them, and returns false.
func (s *source) handBack(ctx context.Context) bool {
	if !s.link.Conn().IsConnected() {
		return false
	}
	back := s.ledger.TakeBack()
	s.pace.forget()
	s.window.redeliveries = true
	err := s.acks.nakAndWait(ctx, back)
	if err != nil {
		s.doubts.raise(fmt.Errorf("the server did not confirm that %d messages were handed back", len(back)), unknownShare, time.Now(), s.binding.terms().MaxAckWait)
	}
	if err != nil && !broker.IsDenied(err) && !event.Fired(s.config.Stopping) {
		s.config.Log.Warn("the server did not confirm a hand-back, so the messages may wait for AckWait", zap.Int("messages", len(back)), zap.Error(err))
	}
	return true
}

// unpin gives up our pin on the durable, if we hold one.
func (s *source) unpin(ctx context.Context) {
	if pin := s.puller.dropPin(); pin != "" {
		if err := s.binding.durable.Unpin(ctx, pin); err != nil {
			s.config.Log.Warn("could not unpin the consumer, so the server delivers nothing until its PinnedTTL has passed", zap.Error(err))
		}
	}
}

// pullFault says why the last pull failed. A source that does not pull has none, since nothing could clear it.
func (s *source) pullFault() error {
	if t := s.binding.terms(); s.pauses.reason() != "" || t != nil && t.Unusable {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.fault
}
