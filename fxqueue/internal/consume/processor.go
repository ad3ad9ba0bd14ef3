package consume

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/blame"
	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/fxqueue/internal/history"
	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
	"github.com/fxgrace/fxgrace/fxqueue/internal/pull"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// processor takes a durable's deliveries through its handler, and settles each exactly once:
//
//	the judge quarantines it          a dead letter, unrun
//	its turn has not come             put off, at no cost
//	the handler returns nil           acked
//	a checkpoint found it lost        left to the replica that has it
//	it snoozes                        retried after its delay, at no cost
//	it fails once a stop has begun    handed back, at no cost
//	it fails while a need is down     handed back, at no cost
//	its last failure counts           a dead letter, or retried if that cannot be stored
//	it fails otherwise                retried after a delay; the judge says at what cost
//
// A worker waits for the server only if its message has been delivered before.
// Whatever else calls the server runs as a task. Each path logs last, since the logger may block.
type processor struct {
	shared  *shared
	config  DurableConfig
	feed    *pull.Feed
	tracker *history.Tracker
	judge   *blame.Judge
	needs   *needs
	letters letterbox
	log     *zap.Logger

	slots      chan struct{} // holds a value for each task that a worker has left behind
	lastLetter chan struct{} // closed when the latest task of laterInOrder ends; used only by a single worker

	retried atomic.Int64
}

// process runs a delivery on the calling worker. It is settled before process
// returns, or later by a task. ctx ends at the stop's work deadline.
func (p *processor) process(ctx context.Context, d pull.Delivery, w *handle.Worker) {
	j := spareJobs.Get().(*job)
	j.processor, j.delivery = p, d
	if j.admit(ctx); j.run.Step == blame.PutOff {
		p.putOff(j)
		return
	}
	j.original = letters.AppendOriginal(j.original, d.Msg)
	if j.run.Step == blame.Quarantine {
		p.laterInOrder(func() { p.quarantine(ctx, j) })
		return
	}
	progress, err := j.entry.Progress(ctx)
	if err != nil {
		p.judge.End(&j.run, blame.Void, 0, time.Now())
		fields := j.fields(p.trace(ctx, j), zap.Error(err))
		p.putOff(j)
		p.log.Warn("a message is put off, since its progress cannot be read", fields...)
		return
	}
	if j.run.Suspected() {
		p.log.Warn("a message may have crashed the process, and runs as a suspect",
			j.fields(p.trace(ctx, j), zap.Int("crashes", j.run.Crashes), zap.Bool("alone", j.run.Step == blame.Alone))...)
	}
	if !j.enter(ctx, w) {
		p.handBack(ctx, j)
		return
	}
	m := &handle.Message{
		Subject: d.Msg.Subject, Data: d.Msg.Data, Header: d.Msg.Header, Attempt: j.attempt, Deliveries: d.Deliveries, Sequence: d.Sequence, Progress: progress,
	}
	w.Run(handle.Input{Message: m, Published: int64(d.Stored), Keeper: j}, func(result handle.Result) {
		took := time.Since(result.Began)
		p.feed.RecordPace(took)
		j.leave(ctx, evidence(result.Err), took, result.Began.Add(took))
		if result.Err == nil {
			p.succeed(j)
		} else {
			p.fail(ctx, j, result)
		}
	})
}

// evidence says what a handler's result shows of its health.
func evidence(err error) blame.Result {
	switch {
	case err == nil:
		return blame.Succeeded
	case handle.IsSnooze(err), handle.IsPermanent(err):
		return blame.Void
	}
	return blame.Failed
}

// durable returns what the judge needs to know of the durable, as of the last look.
func (p *processor) durable() blame.Durable {
	d := blame.Durable{Busy: p.config.Handler.Stats().Running > 0}
	if info := p.feed.Info(); info != nil {
		d.Unacked, d.Redelivered, d.AckWait = info.NumAckPending, info.NumRedelivered, info.Config.AckWait
		limit := info.Config.MaxAckPending
		d.NewWaiting = info.NumPending > 0 && (limit <= 0 || info.NumAckPending < limit)
	}
	return d
}

// durableNow is durable after a new look. If that fails, any number of messages may be failing.
func (p *processor) durableNow(ctx context.Context) blame.Durable {
	was := p.feed.Info()
	wait.For(ctx, p.feed.Look())
	d := p.durable()
	if now := p.feed.Info(); now == nil || now == was {
		d.Unacked, d.Redelivered = math.MaxInt32, math.MaxInt32
	}
	return d
}

func (p *processor) succeed(j *job) {
	j.delivery.Ack()
	if j.entry.Stored() {
		p.later(j.entry.Forget)
		return
	}
	*j = job{original: j.original[:0]}
	spareJobs.Put(j)
}

// fail is the worker's part of a failure.
func (p *processor) fail(ctx context.Context, j *job, result handle.Result) {
	fields := j.fields(result.Context, zap.Error(redact.Error(result.Err)), usercode.Stack(result.Err))
	settle := func() { p.settleFailure(ctx, j, result, fields) }
	snooze, snoozed := handle.SnoozeOf(result.Err)
	// A handler that hangs may be why the app is stopping, and must not get to do that for ever.
	hung := result.Hung && p.shared.ExitWhenHung
	stopped := event.Fired(p.shared.Stop.Draining()) && !handle.IsPermanent(result.Err) && !hung
	switch {
	case j.lost:
		j.delivery.Drop()
		p.log.Warn("a message has gone to another replica, and is left to it", fields...)
	case ctx.Err() != nil:
		p.interrupt(ctx, j, fields) // on the worker, which the stop waits for
	case snoozed && !snooze.Stopping:
		p.later(func() { p.snooze(ctx, j, snooze.Delay) })
	case stopped:
		p.handOver(ctx, j, result.Err, fields) // on the worker, so that the next message cannot overtake it
	case handle.IsPermanent(result.Err) || p.judge.Last(&j.run):
		p.laterInOrder(settle)
	default:
		p.later(settle)
	}
}

// snooze has the message come back after delay. Its record puts it under the budget, or it could starve new messages.
func (p *processor) snooze(ctx context.Context, j *job, delay time.Duration) {
	j.run.Snoozed, j.run.Crashes = true, 0
	j.save(ctx)
	j.entry.Return()
	if delay <= 0 {
		delay = p.config.Retry.Delay
	}
	j.delivery.Retry(delay)
}

// handOver returns a message whose handler gave up during a stop. A delay that it asked for still holds.
func (p *processor) handOver(ctx context.Context, j *job, err error, fields []zap.Field) {
	if delay, _ := handle.RetryDelayOf(err); delay > 0 {
		j.unmark(ctx)
		j.delivery.Retry(delay)
	} else {
		p.handBack(ctx, j)
	}
	p.log.Info("a handler gave its message up during the stop, which costs it no attempt", fields...)
}

// settleFailure retries a message that has failed, or makes it a dead letter.
func (p *processor) settleFailure(ctx context.Context, j *job, result handle.Result, fields []zap.Field) {
	if p.needs.failedSince(ctx, result.Began) {
		p.handBack(ctx, j)
		p.log.Warn("a message failed while something that it needs was down, which costs it no attempt", fields...)
		return
	}
	counted, last := p.count(ctx, j, result.Err)
	fields = append(fields, zap.Int("failures", j.run.Failures), zap.Bool("counted", counted))
	var copyErr error
	if counted && last {
		if copyErr = p.deadLetter(ctx, j, result.Err); copyErr == nil {
			p.log.Error("a message failed for good and is now a dead letter", fields...)
			j.entry.Forget()
			return
		}
	}
	j.save(ctx)
	p.retry(ctx, j, p.config.Retry.delayAfter(j.run.Backoff(counted), result.Err), copyErr, fields)
}

// count enters a failure in the job's record. It says whether that counts, and
// whether one that does is the message's last. A permanent one is both.
func (p *processor) count(ctx context.Context, j *job, err error) (counted, last bool) {
	if handle.IsPermanent(err) {
		j.run.Failures++
		return true, true
	}
	last = p.judge.Last(&j.run)
	d := p.durable()
	if p.judge.Unsure(&j.run, d) {
		d = p.durableNow(ctx)
	} else {
		p.feed.Look() // so that an outage shows soon
	}
	return p.judge.Count(&j.run, d), last
}

// quarantine makes a dead letter of a message without running it.
func (p *processor) quarantine(ctx context.Context, j *job) {
	cause := fmt.Errorf("%s: the process crashed while handling this message alone (crashes: %d)", letters.Quarantined, j.run.Crashes)
	fields := j.fields(p.trace(ctx, j), zap.Error(cause))
	if copyErr := p.deadLetter(ctx, j, cause); copyErr != nil {
		// Its record is unchanged, so the next delivery comes here too.
		p.retry(ctx, j, p.config.Retry.delayAfter(j.delivery.Deliveries, cause), copyErr, fields)
		return
	}
	p.log.Error("a message keeps crashing the process and is now a dead letter", fields...)
	j.entry.Forget()
}

// deadLetter settles the message, unless its copy could not be stored.
func (p *processor) deadLetter(ctx context.Context, j *job, cause error) error {
	d := j.delivery
	err := p.letters.put(ctx, letters.Message{
		Stream: p.config.Durable.Stream, Consumer: p.config.Durable.Name, Subject: d.Msg.Subject,
		Sequence: d.Sequence, Stored: d.Stored, Attempts: j.attempt, Original: j.original, Cause: cause,
	})
	if err == nil {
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
	j.entry.Return()
	j.delivery.Retry(delay)
	fields = append(fields, zap.Duration("delay", delay))
	if copyErr != nil {
		p.log.Error("could not store a dead letter, so the message stays in its stream", append(fields, zap.NamedError("copyError", copyErr))...)
	} else {
		p.log.Warn("a message failed and will be retried", fields...)
	}
}

// putOff returns a message whose turn has not come. After a stop has begun, another replica's may have.
func (p *processor) putOff(j *job) {
	if event.Fired(p.shared.Stop.Draining()) {
		j.delivery.HandBack()
		return
	}
	j.entry.Return()
	j.delivery.Retry(p.judge.PutOffFor(p.durable(), time.Now()) + rand.N(p.shared.Timers.Blame.Turn/2))
}

// handBack returns a message at no cost, for any replica to take at once.
func (p *processor) handBack(ctx context.Context, j *job) {
	j.unmark(ctx)
	j.delivery.HandBack()
}

// interrupt hands back a message that the work deadline has overtaken.
func (p *processor) interrupt(ctx context.Context, j *job, fields []zap.Field) {
	p.handBack(ctx, j)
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
