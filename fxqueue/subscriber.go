package fxqueue

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

const maxPendingBytes = 64 << 20

// subscriber runs a Subscription.
type subscriber struct {
	Subscription
	name   string // for errors
	conn   *connection
	seq    *fxdrain.Sequence
	report *fxdrain.Counter
	log    *zap.Logger

	logAbandoned func(*workerPool)

	handler *handler
	workers *workerPool
	sub     *nats.Subscription
	queue   chan *nats.Msg // closed once sub has delivered its last message

	unsubscribe sync.Once
	denied      atomic.Pointer[deniedSubscription]

	pendingBytes, dropped, unreported atomic.Int64

	mu         sync.Mutex
	unfinished int  // messages that are waiting or running
	abandoned  bool // the stop has given up on those, and counted them
}

// deniedSubscription holds for one link. nats.go subscribes again on the next.
type deniedSubscription struct {
	err        error
	reconnects uint64
}

func newSubscriber(set *consumerSet, s Subscription) *subscriber {
	log := set.conn.log.With(zap.String("subscription", s.Subject), zap.String("queue", s.Queue))
	h := set.handlers.forSubscription(s)
	return &subscriber{
		Subscription: s, name: fmt.Sprintf("subscription to %q in queue %q", s.Subject, s.Queue),
		conn: set.conn, seq: set.seq, report: set.report, log: log, logAbandoned: set.logAbandoned,
		handler: h, workers: newWorkerPool(h, s.Workers, s.Timeout, log),
	}
}

// open returns once the server knows of the subscription.
func (s *subscriber) open(ctx context.Context) (err error) {
	s.queue = make(chan *nats.Msg, s.MaxPending)
	s.conn.denials.onSubscribe(s.Subject, s.deny)
	if s.sub, err = s.conn.conn.QueueSubscribe(s.Subject, s.Queue, s.receive); err != nil {
		return err
	}
	s.sub.SetClosedHandler(func(string) { close(s.queue) })
	// nats.go would drop in silence, so receive keeps the limits.
	if err := s.sub.SetPendingLimits(-1, -1); err != nil {
		return err
	}
	if err := s.conn.callWithRetry(ctx, s.conn.ping); err != nil {
		return err
	}
	// This refusal names no subject, and comes before the ping's answer.
	if err := s.conn.conn.LastError(); errors.Is(err, nats.ErrMaxSubscriptionsExceeded) {
		return fmt.Errorf("%w: raise max_subscriptions of the server or the account, or the user's limit", err)
	}
	return nil
}

func (s *subscriber) start() {
	s.log.Info("subscribed", zap.Int("workers", s.Workers))
	s.workers.start(s.handleNext)
	ctx, background := s.conn.ctx, &s.conn.background
	background.Go(func() { s.workers.watch(ctx, func() { reportHung(s.conn, s.name) }) })
	background.Go(func() { s.watch(ctx) })
	background.Go(func() {
		select {
		case <-s.conn.draining:
			s.leave() // now, and not when the Readiness hooks are done
		case <-ctx.Done():
		}
	})
}

// watch logs dropped messages and a missing right, until ctx ends.
func (s *subscriber) watch(ctx context.Context) {
	for logged := false; sleep(ctx, time.Second); {
		s.reportDropped()
		if denied := s.denied.Load(); denied != nil && !logged {
			logged = true
			s.log.Error("the subscription gets no messages", zap.Error(denied.err))
		}
	}
}

func (s *subscriber) deny(e *deniedError) {
	s.denied.Store(&deniedSubscription{e, s.conn.conn.Stats().Reconnects})
}

// fault says why this replica cannot handle the subscription's messages, or is nil.
func (s *subscriber) fault() error {
	if denied := s.denied.Load(); denied != nil && denied.reconnects == s.conn.conn.Stats().Reconnects {
		return denied.err
	}
	return s.workers.fault()
}

func (s *subscriber) receive(msg *nats.Msg) {
	size := int64(msg.Size())
	if len(s.queue) == cap(s.queue) || s.pendingBytes.Load()+size > maxPendingBytes {
		s.dropped.Add(1)
		s.unreported.Add(1)
		return
	}
	s.mu.Lock()
	s.unfinished++
	s.mu.Unlock()
	s.pendingBytes.Add(size)
	s.queue <- msg
}

func (s *subscriber) reportDropped() {
	if n := s.unreported.Swap(0); n > 0 {
		s.log.Error("dropped messages that the workers could not keep up with; raise Subscription.Workers or MaxPending", zap.Int64("dropped", n))
	}
}

func (s *subscriber) handleNext(w *worker) bool {
	msg, ok := <-s.queue
	if !ok || s.workers.ctx.Err() != nil {
		return false
	}
	s.pendingBytes.Add(-int64(msg.Size()))
	w.run(s.workers.ctx, subscriptionMessage(msg), func(ctx context.Context, err error) {
		if err == nil || s.workers.ctx.Err() == nil {
			s.finished()
		}
		if err == nil {
			return
		}
		if msg.Reply != "" {
			// The headers of NATS's service API. If this fails too, the requester times out.
			_ = msg.RespondMsg(&nats.Msg{Header: nats.Header{"Nats-Service-Error": {"internal error"}, "Nats-Service-Error-Code": {"500"}}})
		}
		s.log.Error("a message failed and will not be retried", zap.String("subject", msg.Subject), zap.Error(redact.Error(err)), usercode.Stack(err), fxdrain.LogContext(ctx))
	})
	return true
}

func (s *subscriber) finished() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unfinished--
	if !s.abandoned && event.Fired(s.conn.draining) {
		s.report.AddFinished(1)
	}
}

// leave has the server send new messages elsewhere. Those on their way still arrive.
func (s *subscriber) leave() {
	s.unsubscribe.Do(func() {
		// Both fail only if the connection is closed, which ends the subscription too.
		if s.conn.conn.IsConnected() {
			_ = s.sub.Drain()
		} else {
			_ = s.sub.Unsubscribe() // Drain would wait for the server
		}
	})
}

func (s *subscriber) drain(ctx context.Context) error {
	s.leave()
	select {
	case <-s.workers.gone:
	case <-ctx.Done():
	}
	unwind, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.seq.Unwind())
	defer cancel()
	s.workers.stop(unwind)
	s.reportDropped()
	s.mu.Lock()
	lost := s.unfinished
	s.abandoned = true
	s.mu.Unlock()
	if lost == 0 {
		return nil
	}
	s.dropped.Add(int64(lost))
	s.report.AddAbandoned(lost)
	s.logAbandoned(s.workers)
	return fmt.Errorf("fxqueue: %s did not finish in time: %d messages were dropped", s.name, lost)
}
