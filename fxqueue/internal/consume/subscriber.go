package consume

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/fxqueue/internal/pull"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// maxPendingBytes bounds the messages that wait for one subscriber's workers.
const maxPendingBytes = 64 << 20

// SubscriberConfig describes a Subscriber. fxqueue.Subscription documents the fields.
type SubscriberConfig struct {
	Subject, Queue      string
	Handler             *handle.Handler
	Workers, MaxPending int
}

// Subscriber runs one core NATS subscription. Messages wait for its workers in a
// bounded queue. The server keeps no copy, so one that does not fit, fails, or is
// overtaken by the work deadline is lost: it is counted and logged, and never retried.
type Subscriber struct {
	SubscriberConfig

	shared  *shared
	link    *broker.Link
	log     *zap.Logger
	workers workers
	sub     *nats.Subscription
	overlap *broker.Overlap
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

// AddSubscriber adds a subscription to a group that has not started.
func (g *Group) AddSubscriber(config SubscriberConfig) *Subscriber {
	log := g.shared.Log.With(zap.String("subscription", config.Subject), zap.String("queue", config.Queue))
	s := &Subscriber{SubscriberConfig: config, shared: g.shared, link: g.shared.Link, log: log, workers: newWorkers(g.shared, config.Handler, config.Workers, log)}
	g.consumers, g.subscribers = append(g.consumers, s), append(g.subscribers, s)
	return s
}

// String names the subscription in errors.
func (s *Subscriber) String() string {
	return fmt.Sprintf("subscription to %q in queue %q", s.Subject, s.Queue)
}

// Dropped counts the messages that were received and never handled.
func (s *Subscriber) Dropped() int64 { return s.dropped.Load() }

// open returns once the server knows of the subscription.
func (s *Subscriber) open(ctx context.Context) (err error) {
	s.queue = make(chan *nats.Msg, s.MaxPending)
	s.link.OnDeniedSubscribe(s.Subject, s.deny)
	s.overlap = s.link.WatchOverlap(ctx, s.Subject)
	if s.sub, err = s.link.Subscribe(ctx, s.Subject, s.Queue, s.receive); err != nil {
		return err
	}
	s.sub.SetClosedHandler(func(string) { close(s.queue) })
	// nats.go would drop in silence, so receive keeps the limits.
	return s.sub.SetPendingLimits(-1, -1)
}

func (s *Subscriber) start(pull.Budget) {
	s.log.Info("subscribed", zap.Int("workers", s.Workers))
	s.workers.start(s, s.handleNext)
	s.link.Go(s.watch)
	s.link.Go(func(ctx context.Context) {
		if wait.For(ctx, s.shared.Stop.Draining()) {
			s.leave() // now, and not when the Readiness hooks are done
		}
	})
}

// watch logs dropped messages and a missing right, until ctx ends.
func (s *Subscriber) watch(ctx context.Context) {
	for logged := false; wait.Sleep(ctx, s.shared.Timers.ReportDrops); {
		s.reportDropped()
		if denied := s.denied.Load(); denied != nil && !logged {
			logged = true
			s.log.Error("the subscription gets no messages", zap.Error(denied.err))
		}
	}
}

func (s *Subscriber) deny(e *broker.DeniedError) {
	s.denied.Store(&deniedSubscription{e, s.link.Conn().Stats().Reconnects})
}

// fault says why this replica cannot handle the subscription's messages, or is nil.
func (s *Subscriber) fault() error {
	if denied := s.denied.Load(); denied != nil && denied.reconnects == s.link.Conn().Stats().Reconnects {
		return denied.err
	}
	return s.workers.pool.Fault()
}

// receive queues a message for the workers, or drops it. It runs on a goroutine of nats.go.
func (s *Subscriber) receive(msg *nats.Msg) {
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

func (s *Subscriber) reportDropped() {
	if n := s.unreported.Swap(0); n > 0 {
		s.log.Error("dropped messages that the workers could not keep up with; raise Subscription.Workers or MaxPending", zap.Int64("dropped", n))
	}
}

func (s *Subscriber) handleNext(ctx context.Context, w *handle.Worker) (more bool) {
	msg, ok := <-s.queue
	if !ok || ctx.Err() != nil {
		return false
	}
	s.pendingBytes.Add(-int64(msg.Size()))
	in := handle.Input{Message: &handle.Message{Subject: msg.Subject, Data: msg.Data, Header: msg.Header, Attempt: 1, Deliveries: 1}}
	if msg.Reply != "" && !s.overlap.StreamAnswers(ctx, msg) {
		in.Request = msg
	}
	w.Run(in, func(result handle.Result) {
		if result.Err == nil || ctx.Err() == nil {
			s.countFinished()
		}
		if result.Err == nil {
			return
		}
		if in.Request != nil {
			// The headers of NATS's service API. If this fails too, the requester times out.
			_ = msg.RespondMsg(&nats.Msg{Header: nats.Header{"Nats-Service-Error": {"internal error"}, "Nats-Service-Error-Code": {"500"}}})
		}
		s.log.Error("a message failed and will not be retried",
			zap.String("subject", msg.Subject), zap.Error(redact.Error(result.Err)), usercode.Stack(result.Err), fxdrain.LogContext(result.Context))
	})
	return true
}

func (s *Subscriber) countFinished() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unfinished--
	if !s.abandoned && event.Fired(s.shared.Stop.Draining()) {
		s.shared.Report.AddFinished(1)
	}
}

// leave has the server send new messages elsewhere. Those on their way still arrive.
func (s *Subscriber) leave() {
	s.unsubscribe.Do(func() {
		// Both fail only if the connection is closed, which ends the subscription too.
		if s.link.Conn().IsConnected() {
			_ = s.sub.Drain()
		} else {
			_ = s.sub.Unsubscribe() // Drain would wait for the server
		}
	})
}

func (s *Subscriber) drain(ctx context.Context) error {
	s.leave()
	wait.For(ctx, s.workers.pool.Gone())
	lost := s.workers.stop(ctx, func(context.Context) int {
		s.reportDropped()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.abandoned = true
		return s.unfinished
	})
	if s.dropped.Add(int64(lost)); lost > 0 {
		return fmt.Errorf("%d messages were dropped", lost)
	}
	return nil
}
