package letters

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/stacks"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// ErrStopping is the error of a replay that a stop has refused, or ended early.
var ErrStopping = errors.New("the app is stopping: try another replica")

// ReplayError is the failure of one letter, after which ReplayAll goes on to the next.
type ReplayError struct{ error }

func (e ReplayError) Unwrap() error { return e.error }

func notReplayable(l Letter) error { return ReplayError{errors.New(l.Problem)} }

// Consumer is what a replay needs of one of the app's consumers.
type Consumer struct {
	Handler *handle.Handler
	Workers int
}

// ReplayConfig describes a Replayer. Every field must be set.
type ReplayConfig struct {
	// Consumer finds one of the app's consumers, or says why there is none.
	Consumer func(stream, name string) (Consumer, error)
	// Stopping is closed when the app's stop begins. No letter is begun after that.
	Stopping <-chan struct{}
	// Unwind is how long a handler has to return once the work deadline has cancelled it.
	Unwind func() time.Duration
	// Report counts the letters that a stop finished and abandoned.
	Report interface {
		AddFinished(n int)
		AddAbandoned(n int)
	}
}

// Replayer runs dead letters through handlers, and makes a stop wait for them.
// It publishes nothing, so the stream's other consumers see no repeat.
type Replayer struct {
	store  *Store
	config ReplayConfig
	log    *zap.Logger

	calls, handlers atomic.Int64    // that are running
	ctx             context.Context // ends if the work deadline passes while they run
	cancel          context.CancelCauseFunc
}

// NewReplayer returns a replayer of the store's letters.
func NewReplayer(store *Store, config ReplayConfig) *Replayer {
	ctx, cancel := context.WithCancelCause(context.Background())
	return &Replayer{store: store, config: config, log: store.config.Log, ctx: ctx, cancel: cancel}
}

// Replay gives one letter to the handler that it failed in, and deletes it if that succeeds.
func (r *Replayer) Replay(ctx context.Context, id string) error {
	l, err := r.store.find(ctx, id)
	if err != nil {
		return err
	}
	if l.State != Complete {
		return notReplayable(l)
	}
	call, err := r.begin(ctx, l.Stream, l.Consumer)
	if err != nil {
		return err
	}
	defer r.calls.Add(-1)
	return call.one(ctx, l)
}

// replay is one call of Replay or ReplayAll.
type replay struct {
	*Replayer
	Consumer
	notes notes
}

// begin counts a call in. That comes before any look at Stopping, so that Drain sees every call that did not see the stop.
func (r *Replayer) begin(ctx context.Context, stream, name string) (call replay, err error) {
	call.Replayer = r
	if call.Consumer, err = r.config.Consumer(stream, name); err != nil {
		return call, err
	}
	if call.notes, err = r.store.openNotes(ctx, stream); err == nil {
		r.calls.Add(1)
	}
	return call, err
}

// one claims a letter, handles it, and deletes it if that succeeds.
func (r replay) one(ctx context.Context, l Letter) error {
	if err := r.interruption(ctx); err != nil {
		return err
	}
	release, err := r.store.take(l)
	if err != nil {
		return err
	}
	defer release()
	claim, err := r.notes.claim(ctx, l)
	if err != nil {
		return err
	}
	defer claim.release(ctx)
	// Only now is it sure that no other replay has deleted it since the scan.
	if l, err = l.read(ctx); err != nil {
		return err
	} else if l.State != Complete {
		return notReplayable(l)
	}

	result := r.run(ctx, l, claim)
	fields := append(l.fields(), fxdrain.LogContext(result.Context))
	if result.Err != nil {
		if r.interruption(ctx) == nil { // or the error says nothing of the letter
			claim.Error = errorText(result.Err, maxErrorText)
		}
		r.log.Warn("a replayed message failed, and stays a dead letter", append(fields, zap.Error(redact.Error(result.Err)), usercode.Stack(result.Err))...)
		return ReplayError{result.Err}
	}
	claim.Error = ""
	if err := l.delete(ctx); err != nil {
		return fmt.Errorf("letter %s was handled, but is still stored: discard it, or it is replayed again: %w", l.ID, err)
	}
	r.log.Info("replayed a dead letter", fields...)
	return nil
}

// interruption says why the call must end, which is its context or the app's stop, or is nil.
func (r replay) interruption(ctx context.Context) error {
	if event.Fired(r.config.Stopping) {
		return ErrStopping
	}
	return ctx.Err()
}

// run renews the claim until the handler returns, and cancels the handler if it cannot.
func (r replay) run(ctx context.Context, l Letter, claim *claim) handle.Result {
	r.handlers.Add(1)
	defer r.handlers.Add(-1)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(r.ctx, func() { cancel(fxdrain.ErrDeadline) })()

	// A goroutine of its own, which the handler may end with runtime.Goexit.
	outcome := make(chan handle.Result, 1)
	go handleLetter(ctx, r.Handler, l, outcome)
	for {
		select {
		case result := <-outcome:
			if event.Fired(r.config.Stopping) && r.ctx.Err() == nil {
				r.config.Report.AddFinished(1)
			}
			return result
		case <-time.After(r.store.config.Timers.Renew):
			if err := claim.renew(ctx); err != nil {
				cancel(err)
			}
		}
	}
}

// handleLetter has a name so that Drain can find its stack.
func handleLetter(ctx context.Context, h *handle.Handler, l Letter, outcome chan<- handle.Result) {
	// A letter does not keep the server's count. Deliveries must still tell the handler that it has run before.
	next := l.Attempts + 1
	in := handle.Input{Message: &handle.Message{Subject: l.Subject, Data: l.Data, Header: l.Header, Attempt: next, Deliveries: max(next, 2), Sequence: l.Sequence}}
	if !l.Published.IsZero() {
		in.Published = l.Published.UnixNano()
	}
	h.ForReplay().Run(ctx, in, func(result handle.Result) { outcome <- result })
}

// Drain waits for the replays that are running, and cancels them when ctx ends.
func (r *Replayer) Drain(ctx context.Context) error {
	idle := func() bool { return r.calls.Load() == 0 }
	if wait.Until(ctx, idle) {
		return nil
	}
	cut := int(max(r.calls.Load(), r.handlers.Load()))
	if cut == 0 {
		return nil
	}
	r.cancel(fxdrain.ErrDeadline)
	r.config.Report.AddAbandoned(cut)
	unwind, cancel := context.WithTimeout(context.WithoutCancel(ctx), r.config.Unwind())
	defer cancel()
	if !wait.Until(unwind, idle) {
		r.log.Error("a replay ignores the stop's deadline", stacks.Under("letters.handleLetter"))
	}
	return fmt.Errorf("fxqueue: %d replays did not finish in time; a letter stays unless its handler succeeded", cut)
}
