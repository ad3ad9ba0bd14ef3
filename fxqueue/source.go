package fxqueue

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
)

// source decides when to pull messages into the ledger, and hands back those
// that should not wait here. It knows nothing of handlers.
type source struct {
	conn    *connection
	binding *binding
	ledger  *ledger
	acks    *acker
	puller  *puller
	pace    *pace
	pauses  *pauses
	workers int
	log     *zap.Logger

	stopped chan struct{} // closed when run returns

	// Only run's goroutine uses these.
	window      window
	askedOthers time.Time

	// unconfirmed counts the messages of the hand-back in progress, and of those that failed during the stop.
	unconfirmed atomic.Int64

	mu    sync.Mutex
	fault error // why the last pull failed
}

// run pulls until the stop begins, and returns once every message in hand is
// settled, or when ctx ends. It hands messages back only between pulls, since an
// open pull would bring them straight back.
func (s *source) run(ctx context.Context, budget byteBudget) {
	defer close(s.stopped)
	s.window = window{budget: budget, workers: s.workers, redeliveries: true}
	for draining := s.conn.draining; ctx.Err() == nil; {
		worked, done := s.step(ctx, event.Fired(s.conn.draining))
		if done {
			return
		}
		if worked {
			continue
		}
		select {
		case <-s.ledger.room:
		case <-s.pauses.changed:
		case <-time.After(pause):
		case <-draining:
			draining = nil
		case <-ctx.Done():
		}
	}
}

// step does the next thing that is due, if any.
func (s *source) step(ctx context.Context, stopping bool) (worked, done bool) {
	if stopping && s.ledger.backlog().longest > maxWait {
		s.pauses.set(pausedByStop, "the rest of the buffer would hold up the stop")
	}
	if s.acks.denial() == nil {
		s.pauses.set(pausedByDenial, "")
	} else {
		s.pauses.set(pausedByDenial, "the NATS user may not ack")
	}
	paused := s.pauses.reason() != ""
	ahead := s.pace.ahead(s.workers)
	// Waiting until half of the buffer is free makes for fewer, larger pulls.
	refillAt := s.workers + ahead - ahead/2 - 1
	if stopping || paused {
		s.ledger.notifyAt(math.MaxInt)
	} else {
		s.ledger.notifyAt(refillAt)
	}

	b := s.ledger.backlog() // after notifyAt, so that no change is missed
	switch {
	case s.mustHandBack(ctx, b, paused):
		return s.handBack(ctx), false
	case stopping || paused:
		if b.busy() == 0 {
			s.unpin(ctx)
		}
		return false, stopping && b.busy() == 0
	case b.busy() > refillAt, b.unwanted > 0, b.longest > maxWait, b.held >= maxHeld, s.conn.moving.Load():
		return false, false
	}
	return s.pull(ctx, b, s.workers+ahead-b.busy()), false
}

// pull says whether it sent a pull, and returns when that has ended.
func (s *source) pull(ctx context.Context, b backlog, room int) (sent bool) {
	t := s.binding.terms()
	request, needsTurn := s.window.plan(b, room, t)
	if request.Batch == 0 || t.foreign || isDenied(s.pullFault()) && s.conn.denials.recent(s.puller.right) != nil {
		return false
	}
	if needsTurn {
		select {
		case s.window.budget.turns <- struct{}{}:
		case <-s.pauses.changed:
			return true // to think again
		case <-s.conn.draining:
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
		case <-s.conn.draining:
			return
		case <-ctx.Done():
			return
		}
	}
}

// mustHandBack holds a single worker's buffer while its handler runs: should
// that message be handed back too, it must go first. But no order is promised
// among several replicas, so one that is waiting for messages always gets them.
func (s *source) mustHandBack(ctx context.Context, b backlog, paused bool) bool {
	unwanted := b.unwanted > 0 || paused && b.returnable
	if unwanted && (s.workers > 1 || b.running == 0) {
		return true
	}
	return (unwanted || b.longest > maxWait) && s.othersWaiting(ctx)
}

// othersWaiting says whether another replica has a pull open. It asks the server at most twice in maxWait.
func (s *source) othersWaiting(ctx context.Context) bool {
	if time.Since(s.askedOthers) < maxWait/2 || s.binding.terms().pinned {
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

// handBack says whether it could.
func (s *source) handBack(ctx context.Context) bool {
	if !s.conn.conn.IsConnected() {
		return false
	}
	back := s.ledger.takeBack()
	s.pace.forget()
	s.window.redeliveries = true
	s.unconfirmed.Add(int64(len(back))) // first, since a stop that is past its deadline does not wait for us
	err := s.acks.nakAndWait(ctx, back)
	if err != nil && event.Fired(s.conn.draining) {
		return true
	}
	s.unconfirmed.Add(-int64(len(back)))
	if err != nil && !isDenied(err) {
		s.log.Warn("the server did not confirm a hand-back, so the messages may wait for AckWait", zap.Int("messages", len(back)), zap.Error(err))
	}
	return true
}

func (s *source) unpin(ctx context.Context) {
	if pin := s.puller.dropPin(); pin != "" {
		if err := s.binding.unpin(ctx, pin); err != nil {
			s.log.Warn("could not unpin the consumer, so other replicas wait for its PinnedTTL", zap.Error(err))
		}
	}
}

// pullFault says why the last pull failed. A source that does not pull has none, since nothing could clear it.
func (s *source) pullFault() error {
	if t := s.binding.terms(); s.pauses.reason() != "" || t != nil && t.foreign {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.fault
}

// signal wakes the receiver of a channel with room for one value, now or when it next waits.
func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
