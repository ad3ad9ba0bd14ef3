package fxqueue

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// outcomes holds what the outcomes of an app's consumers share.
type outcomes struct {
	conn        *connection
	letters     *letterStore
	history     *history
	openHistory sync.Once
	recent      recentRecords
	isolation   *isolation
	tasks       atomic.Int64 // goroutines that close waits for
}

func newOutcomes(conn *connection, letters *letterStore) *outcomes {
	return &outcomes{conn: conn, letters: letters, history: newHistory(conn), isolation: newIsolation()}
}

// spawn runs a task that calls the server, and so ends with the connection at the latest.
func (s *outcomes) spawn(task func()) {
	s.tasks.Add(1)
	go func() {
		defer s.tasks.Add(-1)
		task()
	}()
}

// close is called once every consumer has drained, with the connection still
// open. The tasks that are left have settled their messages, and only log or
// tidy the history, so they get a moment and cannot fail the stop. The exception
// is a dropWatcher's copies, which its finish waits for.
func (s *outcomes) close(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, replyTimeout)
	defer cancel()
	if !until(ctx, func() bool { return s.tasks.Load() == 0 }) {
		s.conn.log.Debug("stopped waiting for the history and the log", zap.Int64("tasks", s.tasks.Load()))
	}
	return nil
}

// outcome decides how a message is run, and what the handler's result means for
// it: an ack, a retry or a dead letter. A worker only waits for the server when
// its message has been delivered before.
type outcome struct {
	*outcomes
	consumer Consumer
	acks     *acker
	pace     *pace
	excused  excuseFunc
	log      *zap.Logger
	slots    chan struct{} // one for each task that a worker has left behind

	lastLetter chan struct{} // closed when the latest task of laterInOrder ends; used only by a single worker

	retried, deadLettered atomic.Int64
}

// excuseFunc says whether a handler that began at the given time failed while
// something that its consumer needs was failing. It may wait for a check to run.
type excuseFunc func(ctx context.Context, began time.Time) bool

func (s *outcomes) forConsumer(c Consumer, acks *acker, pace *pace, excused excuseFunc, log *zap.Logger) *outcome {
	return &outcome{outcomes: s, consumer: c, acks: acks, pace: pace, excused: excused, log: log, slots: make(chan struct{}, max(c.Workers, 0)+maxAhead)}
}

// open is called at the start, once the durable is bound. Consumers open side by side.
func (o *outcome) open(ctx context.Context) error {
	o.letters.prepare(ctx, o.consumer.Stream)
	// Second, so that in an account with room for one more stream, the dead letters get it.
	if !o.conn.options.DisableHistory {
		o.openHistory.Do(func() {
			o.conn.background.Go(func() { o.history.maintain(o.conn.ctx, o.consumer.Stream) })
			o.spawn(func() { <-o.history.opened }) // so that an early stop lets the stream be made
		})
	}
	return nil
}

// expect sees each new message before any worker can. It must not block.
func (o *outcome) expect(m *delivery) {
	if m.count <= 1 || o.conn.options.DisableHistory {
		return
	}
	subject, past := o.recordSubject(m), &lookup{done: make(chan struct{})}
	m.past = past
	if past.found, past.ok = o.recent.take(subject, m.count); past.ok {
		close(past.done)
		return
	}
	o.spawn(func() {
		defer close(past.done)
		past.found, past.ok = o.history.read(o.conn.ctx, subject)
	})
}

// process takes m through its handler, on the calling worker. It settles m exactly
// once, through o.acks, before it returns or later. ctx ends at the stop's work deadline.
func (o *outcome) process(ctx context.Context, m *delivery, w *worker) {
	a, how := o.newAttempt(ctx, m)
	if how == quarantine {
		o.laterInOrder(func() { o.quarantine(ctx, a) })
		return
	}
	if !o.begin(ctx, a, how) {
		o.postpone(ctx, m)
		return
	}
	msg := consumerMessage(m)
	began := msg.began
	w.run(ctx, msg, func(handlerCtx context.Context, err error) {
		o.pace.add(time.Since(began))
		o.end(ctx, a)
		if err == nil {
			o.succeed(a)
			return
		}
		fields := o.describe(m, zap.Error(redact.Error(err)), usercode.Stack(err), fxdrain.LogContext(handlerCtx))
		if ctx.Err() != nil {
			o.interrupt(ctx, a, fields) // on the worker, which the stop waits for
			return
		}
		later := o.later
		if o.final(m, a.Failures+1, err) {
			later = o.laterInOrder
		}
		later(func() { o.fail(ctx, a, began, err, fields) })
	})
}

func (o *outcome) succeed(a *attempt) {
	o.acks.ack(a.delivery)
	if a.sequence != 0 {
		o.later(func() { o.forget(a) })
	} else {
		a.recycle()
	}
}

// later frees the worker from a task that waits for the server. It blocks only
// if tasks pile up, as they do behind a logger that blocks.
func (o *outcome) later(task func()) {
	o.slots <- struct{}{}
	o.spawn(func() {
		defer func() { <-o.slots }()
		task()
	})
}

// laterInOrder is later for a task that stores a dead letter. Those of a single
// worker keep its order, which is then the order of their replay.
func (o *outcome) laterInOrder(task func()) {
	if o.consumer.Workers > 1 {
		o.later(task)
		return
	}
	previous, done := o.lastLetter, make(chan struct{})
	o.lastLetter = done
	o.later(func() {
		defer close(done)
		if previous != nil {
			<-previous
		}
		task()
	})
}

// final says whether a failure makes a dead letter.
func (o *outcome) final(m *delivery, failures int, err error) bool {
	return m.last || o.consumer.hopeless(failures, err)
}

func (*outcome) describe(m *delivery, more ...zap.Field) []zap.Field {
	return append([]zap.Field{zap.String("subject", m.msg.Subject), zap.Uint64("sequence", m.sequence), zap.Int("attempt", m.count)}, more...)
}

// fail retries a message, or makes it a dead letter. Like the methods below, it
// logs last, since the logger may block.
func (o *outcome) fail(ctx context.Context, a *attempt, began time.Time, err error, fields []zap.Field) {
	m := a.delivery
	if !m.last && o.excused(ctx, began) {
		o.unmark(ctx, a)
		o.acks.handBack(m)
		o.log.Warn("a message failed while something that it needs was down, which costs it no attempt", fields...)
		return
	}
	a.Failures++
	fields = append(fields, zap.Int("failures", a.Failures))
	var copyErr error
	if o.final(m, a.Failures, err) {
		if copyErr = o.deadLetter(ctx, a, err); copyErr == nil {
			o.log.Error("a message failed for good and is now a dead letter", fields...)
			o.forget(a)
			return
		}
	}
	// Before the NAK, so that whichever replica gets the message next finds the failure.
	if o.remember(ctx, a, stateEnded) {
		o.recent.put(o.recordSubject(m), a.storedRecord)
	}
	if ctx.Err() != nil {
		o.interrupt(ctx, a, fields)
		return
	}
	o.retry(m, o.consumer.delay(a.Failures, err), copyErr, fields)
}

// quarantine makes a dead letter of a message without running it.
func (o *outcome) quarantine(ctx context.Context, a *attempt) {
	m := a.delivery
	cause := fmt.Errorf("%s: the process crashed while handling this message alone (crashes: %d)", quarantinedError, a.Crashes)
	fields := o.describe(m, zap.Error(cause), fxdrain.LogContext(o.conn.tracing.extract(ctx, m.msg.Header)))
	switch copyErr := o.deadLetter(ctx, a, cause); {
	case copyErr == nil:
		o.log.Error("a message keeps crashing the process and is now a dead letter", fields...)
		o.forget(a)
	case ctx.Err() != nil:
		o.interrupt(ctx, a, fields)
	default: // its record is unchanged, so the next delivery comes here too
		o.retry(m, o.consumer.delay(m.count, cause), copyErr, fields)
	}
}

// deadLetter settles the message, unless its copy could not be stored.
func (o *outcome) deadLetter(ctx context.Context, a *attempt, cause error) error {
	m := a.delivery
	err := o.letters.put(ctx, letters.Message{
		Stream: o.consumer.Stream, Consumer: o.consumer.Name, Subject: m.msg.Subject,
		Sequence: m.sequence, Stored: m.stored, Attempts: m.count, Original: a.original, Cause: cause,
	})
	if err == nil {
		o.deadLettered.Add(1)
		o.acks.terminate(m)
	}
	return err
}

func (o *outcome) retry(m *delivery, delay time.Duration, copyErr error, fields []zap.Field) {
	o.retried.Add(1)
	o.acks.retry(m, delay)
	fields = append(fields, zap.Duration("delay", delay))
	if copyErr != nil {
		o.log.Error("could not store a dead letter, so the message stays in its stream", append(fields, zap.NamedError("copyError", copyErr))...)
	} else {
		o.log.Warn("a message failed and will be retried", fields...)
	}
}

// postpone returns a message whose turn did not come.
func (o *outcome) postpone(ctx context.Context, m *delivery) {
	if ctx.Err() != nil || event.Fired(o.conn.draining) {
		o.acks.handBack(m)
	} else {
		o.acks.retry(m, isolationLimit) // another suspect is still running
	}
}

func (o *outcome) interrupt(ctx context.Context, a *attempt, fields []zap.Field) {
	o.unmark(ctx, a)
	o.acks.handBack(a.delivery)
	o.log.Warn("the stop's deadline interrupted a message", fields...)
}
