package consume

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/fxqueue/internal/history"
	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
	"github.com/fxgrace/fxgrace/fxqueue/internal/pull"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// processor takes a durable's deliveries through its handler, and settles each exactly once:
//
//	the history says quarantine       a dead letter, unrun
//	its turn does not come            put off, at no cost
//	the handler returns nil           acked
//	it fails after the work deadline  handed back, at no cost
//	it fails while a need is down     handed back, at no cost
//	it fails for the last time        a dead letter, or retried if that cannot be stored
//	it fails otherwise                retried after a delay
//
// A worker waits for the server only if its message has been delivered before.
// Whatever else calls the server runs as a task. Each path logs last, since the logger may block.
type processor struct {
	shared  *shared
	config  DurableConfig
	feed    *pull.Feed
	tracker *history.Tracker
	needs   *needs
	log     *zap.Logger

	slots      chan struct{} // holds a value for each task that a worker has left behind
	lastLetter chan struct{} // closed when the latest task of laterInOrder ends; used only by a single worker

	retried, deadLettered atomic.Int64
}

// job is one delivery on its way to being settled. One goroutine has it at a time.
type job struct {
	delivery pull.Delivery
	attempt  history.Attempt
	original []byte // what was published, for a dead letter, since the handler may change the message
}

// spareJobs saves a message that succeeds at once from allocating a job and its copy.
var spareJobs = sync.Pool{New: func() any { return new(job) }}

func historyMessage(m pull.Message) history.Message {
	return history.Message{Sequence: m.Sequence, Stored: m.Stored, Deliveries: m.Deliveries}
}

// process runs a delivery on the calling worker. It is settled before process
// returns, or later by a task. ctx ends at the stop's work deadline.
func (p *processor) process(ctx context.Context, d pull.Delivery, w *handle.Worker) {
	j := spareJobs.Get().(*job)
	j.delivery, j.original = d, letters.AppendOriginal(j.original, d.Msg)
	j.attempt = p.tracker.Begin(ctx, historyMessage(d.Message))
	if j.attempt.Verdict == history.Quarantine {
		p.laterInOrder(func() { p.quarantine(ctx, j) })
		return
	}
	if j.attempt.Verdict == history.RunAlone {
		p.log.Warn("a message may have crashed the process, and will run alone", j.fields(p.trace(ctx, j), zap.Int("crashes", j.attempt.Crashes()))...)
	}
	if !j.attempt.Enter(ctx) {
		p.postpone(ctx, j)
		return
	}
	m := &handle.Message{Subject: d.Msg.Subject, Data: d.Msg.Data, Header: d.Msg.Header, Attempt: d.Deliveries, Sequence: d.Sequence}
	w.Run(handle.Input{Message: m, Published: int64(d.Stored)}, func(result handle.Result) {
		p.feed.RecordPace(time.Since(result.Began))
		j.attempt.Leave(ctx)
		if result.Err == nil {
			p.succeed(j)
		} else {
			p.fail(ctx, j, result)
		}
	})
}

func (p *processor) succeed(j *job) {
	j.delivery.Ack()
	if j.attempt.HasRecord() {
		p.later(j.attempt.Forget)
		return
	}
	*j = job{original: j.original[:0]}
	spareJobs.Put(j)
}

// fail is the worker's part of a failure.
func (p *processor) fail(ctx context.Context, j *job, result handle.Result) {
	fields := j.fields(result.Context, zap.Error(redact.Error(result.Err)), usercode.Stack(result.Err))
	settle := func() { p.settleFailure(ctx, j, result, fields) }
	switch {
	case ctx.Err() != nil:
		p.interrupt(ctx, j, fields) // on the worker, which the stop waits for
	case p.config.Retry.givesUp(j.attempt.Failures()+1, result.Err):
		p.laterInOrder(settle)
	default:
		p.later(settle)
	}
}

// settleFailure retries a message that has failed, or makes it a dead letter.
func (p *processor) settleFailure(ctx context.Context, j *job, result handle.Result, fields []zap.Field) {
	if p.needs.failedSince(ctx, result.Began) {
		j.attempt.Unmark(ctx)
		j.delivery.HandBack()
		p.log.Warn("a message failed while something that it needs was down, which costs it no attempt", fields...)
		return
	}
	j.attempt.CountFailure()
	failures := j.attempt.Failures()
	fields = append(fields, zap.Int("failures", failures))
	var copyErr error
	if p.config.Retry.givesUp(failures, result.Err) {
		if copyErr = p.deadLetter(ctx, j, result.Err); copyErr == nil {
			p.log.Error("a message failed for good and is now a dead letter", fields...)
			j.attempt.Forget()
			return
		}
	}
	j.attempt.Save(ctx)
	p.retry(ctx, j, p.config.Retry.delayAfter(failures, result.Err), copyErr, fields)
}

// quarantine makes a dead letter of a message without running it.
func (p *processor) quarantine(ctx context.Context, j *job) {
	cause := fmt.Errorf("%s: the process crashed while handling this message alone (crashes: %d)", letters.Quarantined, j.attempt.Crashes())
	fields := j.fields(p.trace(ctx, j), zap.Error(cause))
	if copyErr := p.deadLetter(ctx, j, cause); copyErr != nil {
		// Its record is unchanged, so the next delivery comes here too.
		p.retry(ctx, j, p.config.Retry.delayAfter(j.delivery.Deliveries, cause), copyErr, fields)
		return
	}
	p.log.Error("a message keeps crashing the process and is now a dead letter", fields...)
	j.attempt.Forget()
}

// deadLetter settles the message, unless its copy could not be stored.
func (p *processor) deadLetter(ctx context.Context, j *job, cause error) error {
	d := j.delivery
	err := p.shared.Letters.Put(ctx, letters.Message{
		Stream: p.config.Durable.Stream, Consumer: p.config.Durable.Name, Subject: d.Msg.Subject,
		Sequence: d.Sequence, Stored: d.Stored, Attempts: d.Deliveries, Original: j.original, Cause: cause,
	})
	if err == nil {
		p.deadLettered.Add(1)
		d.Terminate()
	}
	return err
}

// retry has the message come back after delay. copyErr is why it is not a dead letter, if it should have been.
func (p *processor) retry(ctx context.Context, j *job, delay time.Duration, copyErr error, fields []zap.Field) {
	if ctx.Err() != nil {
		p.interrupt(ctx, j, fields)
		return
	}
	p.retried.Add(1)
	j.delivery.Retry(delay)
	fields = append(fields, zap.Duration("delay", delay))
	if copyErr != nil {
		p.log.Error("could not store a dead letter, so the message stays in its stream", append(fields, zap.NamedError("copyError", copyErr))...)
	} else {
		p.log.Warn("a message failed and will be retried", fields...)
	}
}

// postpone returns a message whose turn did not come.
func (p *processor) postpone(ctx context.Context, j *job) {
	if ctx.Err() != nil || event.Fired(p.shared.Stop.Draining()) {
		j.delivery.HandBack()
	} else {
		j.delivery.Retry(p.shared.Timers.Postpone) // another suspect is still running
	}
}

// interrupt hands back a message that the work deadline has overtaken.
func (p *processor) interrupt(ctx context.Context, j *job, fields []zap.Field) {
	j.attempt.Unmark(ctx)
	j.delivery.HandBack()
	p.log.Warn("the stop's deadline interrupted a message", fields...)
}

// later frees the worker from a task that waits for the server. It blocks only
// if tasks pile up, as they do behind a logger that blocks.
func (p *processor) later(task func()) {
	p.slots <- struct{}{}
	p.shared.tasks.Go(func() {
		defer func() { <-p.slots }()
		task()
	})
}

// laterInOrder is later for a task that stores a dead letter. Those of a single
// worker keep its order, which is then the order of their replay.
func (p *processor) laterInOrder(task func()) {
	if p.config.Workers > 1 {
		p.later(task)
		return
	}
	previous, done := p.lastLetter, make(chan struct{})
	p.lastLetter = done
	p.later(func() {
		defer close(done)
		if previous != nil {
			<-previous
		}
		task()
	})
}

// trace returns the context to log with about a message that has not run.
func (p *processor) trace(ctx context.Context, j *job) context.Context {
	return p.config.Handler.Trace(ctx, j.delivery.Msg.Header)
}

// fields names the message in a log record, with the trace and the app's own fields from ctx.
func (j *job) fields(ctx context.Context, more ...zap.Field) []zap.Field {
	d := j.delivery
	return append([]zap.Field{zap.String("subject", d.Msg.Subject), zap.Uint64("sequence", d.Sequence), zap.Int("attempt", d.Deliveries), fxdrain.LogContext(ctx)}, more...)
}
