package consume

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue/internal/blame"
	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/fxqueue/internal/history"
	"github.com/fxgrace/fxgrace/fxqueue/internal/pull"
	"github.com/fxgrace/fxgrace/internal/event"
)

// job is one delivery on its way to being settled. It keeps the message's record
// true to what is happening, so that the next delivery can tell a crash from
// anything else. Its steps are admit, enter, the handler, and leave.
//
// One goroutine has it at a time, except between enter and leave. A checkpoint and
// the beginning of a stop may then both change its record, and each takes mu.
type job struct {
	processor *processor
	delivery  pull.Delivery
	original  []byte // what was published, for a dead letter, since the handler may change the message
	attempt   int    // Message.Attempt

	mu     sync.Mutex
	entry  history.Entry
	run    blame.Run
	marked bool // the stored record may say that the message is running
	lost   bool // a checkpoint has found that another replica has the message

	reopen   func() (heldUp time.Duration) // nil unless it runs alone
	endWatch func()                        // nil unless enter marked it
}

// spareJobs saves a message that succeeds at once from allocating a job and its copy.
var spareJobs = sync.Pool{New: func() any { return new(job) }}

func historyMessage(m pull.Message) history.Message {
	return history.Message{Sequence: m.Sequence, Stored: m.Stored, Deliveries: m.Deliveries}
}

// admit reads the message's record, if it has been delivered before, and has the judge choose its step.
func (j *job) admit(ctx context.Context) {
	p, d := j.processor, j.delivery
	j.entry = p.tracker.Begin(ctx, historyMessage(d.Message))
	if stored, known := j.entry.Record(); known {
		p.feed.Look() // for the retries that follow this one
		j.run = p.judge.Admit(d.Sequence, d.Deliveries, stored, p.durable(), time.Now())
	} else {
		j.run = blame.First(d.Sequence, j.assumed())
	}
	j.attempt = j.run.Failures + 1
}

func (j *job) assumed() blame.Record {
	return blame.Assumed(j.delivery.Deliveries, time.Unix(0, int64(j.delivery.Stored)))
}

// enter waits for the message's turn, and marks its record if its step asks for that.
// Unless it returns false, leave must follow. ctx ends at the stop's work deadline.
func (j *job) enter(ctx context.Context, w *handle.Worker) bool {
	s := j.processor.shared
	if j.run.Step == blame.Alone {
		j.reopen = s.isolation.enterAlone(s.Stop.Draining())
	} else if !s.isolation.enter(ctx) {
		j.processor.judge.End(&j.run, blame.Void, 0, time.Now())
		return false
	}
	// The mark comes after the wait, or a crash would be blamed on messages that had not started.
	// During a stop there is none, and no suspect runs: it could turn a clean stop into a crash.
	refused := false
	if j.run.Step != blame.Plain {
		if event.Fired(s.Stop.Draining()) {
			refused = j.run.Suspected()
		} else {
			j.mark(ctx, w)
		}
	}
	if refused || ctx.Err() != nil {
		j.leave(ctx, blame.Void, 0, time.Now())
		return false
	}
	return true
}

// mark records that the message is running, and undoes that as soon as a stop begins.
// The process may then be killed, or exit without its handlers, and neither is a
// crash. The exception is a handler that hangs, since that is what stops the app.
func (j *job) mark(ctx context.Context, w *handle.Worker) {
	s := j.processor.shared
	if j.marked = true; !j.entry.Write(ctx, j.run.Record) && ctx.Err() == nil {
		j.marked, j.run.Record = false, j.assumed() // its failures may have gone unrecorded too
		j.attempt = j.run.Failures + 1
		return
	}
	returned := make(chan struct{})
	var watch sync.WaitGroup
	watch.Go(func() {
		select {
		case <-returned:
		case <-s.Stop.Draining():
			if !s.ExitWhenHung || !w.Hung() {
				j.mu.Lock()
				defer j.mu.Unlock()
				j.unmark(ctx)
			}
		}
	})
	j.endWatch = func() { close(returned); watch.Wait() }
}

// Keep stores a checkpoint. New progress shows that the message is no poison, so it is no longer marked or held apart.
func (j *job) Keep(progress []byte) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	advanced, err := j.entry.Checkpoint(j.run.Record, progress)
	j.lost = j.lost || errors.Is(err, history.ErrLost)
	if !advanced || j.run.Step == blame.Plain {
		return err
	}
	s := j.processor.shared
	j.processor.judge.Advance(&j.run)
	if j.reopen != nil {
		s.process.HeldUp(j.reopen(), time.Now())
	}
	ctx, cancel := context.WithTimeout(s.Link.Context(), s.Timers.Feed.SlowLink)
	defer cancel()
	j.save(ctx)
	return nil
}

// leave ends the message's turn, and gives the judge the result of its run.
func (j *job) leave(ctx context.Context, result blame.Result, took time.Duration, now time.Time) {
	p := j.processor
	if j.endWatch != nil {
		j.endWatch()
	}
	if j.run.Suspected() {
		j.unmark(ctx) // before the next suspect can crash the process
	}
	if j.reopen != nil {
		p.shared.process.HeldUp(j.reopen(), now)
	} else {
		p.shared.isolation.leave()
	}
	p.judge.End(&j.run, result, took, now)
}

// unmark records that the process outlived the run. It tries for a moment even after ctx has ended.
func (j *job) unmark(ctx context.Context) {
	if j.marked && ctx.Err() == nil {
		j.save(ctx)
	}
	if j.marked && ctx.Err() != nil {
		late, cancel := context.WithTimeout(context.WithoutCancel(ctx), j.processor.shared.Timers.Unmark)
		defer cancel()
		j.save(late)
		j.marked = false // the stop cannot wait twice
	}
}

// save stores the record of a run that has ended, if it can. It comes before the
// message goes back, so that whichever replica gets it next finds the record.
func (j *job) save(ctx context.Context) {
	j.run.State = blame.Ended
	if j.entry.Write(ctx, j.run.Record) {
		j.marked = false
	}
}

// fields names the message in a log record, with the trace and the app's own fields from ctx.
func (j *job) fields(ctx context.Context, more ...zap.Field) []zap.Field {
	d := j.delivery
	return append([]zap.Field{
		zap.String("subject", d.Msg.Subject), zap.Uint64("sequence", d.Sequence),
		zap.Int("attempt", j.attempt), zap.Int("deliveries", d.Deliveries), fxdrain.LogContext(ctx),
	}, more...)
}
