package letters

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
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

// Result is fxqueue.ReplayResult, which documents it.
type Result struct{ Replayed, Failed, Incomplete, Skipped int }

// ReplayConfig describes a Replayer. Every field must be set.
type ReplayConfig struct {
	// Handler returns the handler of one of the app's consumers, or says why there is none.
	Handler func(stream, consumer string) (*handle.Handler, error)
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

	running atomic.Int64    // calls of Replay and ReplayAll
	ctx     context.Context // ends if the work deadline passes while they run
	cancel  context.CancelCauseFunc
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
	h, err := r.config.Handler(l.Stream, l.Consumer)
	if err != nil {
		return err
	}
	// Counted first, so that Drain sees every call that did not see the stop.
	r.running.Add(1)
	defer r.running.Add(-1)
	if event.Fired(r.config.Stopping) {
		return ErrStopping
	}
	release, _ := r.store.claims.take(l.ID.Key)
	if release == nil {
		return ErrBusy
	}
	defer release()
	return r.run(ctx, h, l)
}

// ReplayAll is Replay for each letter of a consumer, one at a time and oldest first.
// The error is what ended it early, or else counts the letters that failed.
func (r *Replayer) ReplayAll(ctx context.Context, stream, consumer string) (result Result, err error) {
	h, err := r.config.Handler(stream, consumer)
	if err != nil {
		return result, err
	}
	r.running.Add(1)
	defer r.running.Add(-1)
	var failure error // the first
	// A message that was copied twice can leave spare parts, which look like an incomplete letter with the same key.
	replayedSplit := map[uint64]bool{}
	visit := func(l Letter) (more bool, err error) {
		if event.Fired(r.config.Stopping) {
			return false, ErrStopping
		}
		if l.State == Incomplete {
			if !replayedSplit[l.ID.Key] || l.Delete(ctx) != nil {
				result.Incomplete++
			}
			return true, nil
		}
		switch err := r.runInTurn(ctx, h, l); {
		case err == nil:
			result.Replayed++
			if l.IsSplit() {
				replayedSplit[l.ID.Key] = true
			}
		case errors.As(err, new(ReplayError)):
			result.Failed++
			failure = cmp.Or(failure, fmt.Errorf("at sequence %d: %w", l.ID.First, err))
		case errors.Is(err, ErrBusy), errors.Is(err, ErrNotFound):
			result.Skipped++
		default:
			return false, err
		}
		return true, nil
	}

	// A quarantined letter may still crash the process, so it must not come before the others.
	// Incomplete letters, which the scan gives last, stay behind it.
	var last []Letter
	err = r.store.each(ctx, Filter{Stream: stream, Consumer: consumer}, "", func(l Letter, _ *Cursor) (more bool, err error) {
		if l.State == Incomplete || l.State == Complete && strings.HasPrefix(l.Error, Quarantined) {
			last = append(last, l)
			return true, nil
		}
		return visit(l)
	})
	for ; err == nil && len(last) > 0; last = last[1:] {
		_, err = visit(last[0])
	}
	if err == nil && failure != nil {
		err = fmt.Errorf("%d of the letters failed, and can be replayed again: %w", result.Failed, failure)
	}
	return result, err
}

// runInTurn leaves a busy letter to whoever has it, and waits for them, so that
// two replays at once still handle the letters in order.
func (r *Replayer) runInTurn(ctx context.Context, h *handle.Handler, l Letter) error {
	release, released := r.store.claims.take(l.ID.Key)
	if release != nil {
		defer release()
		return r.run(ctx, h, l)
	}
	select {
	case <-released:
		return ErrBusy
	case <-r.ctx.Done():
		return ErrStopping
	case <-ctx.Done():
		return ctx.Err()
	}
}

// run handles a letter that the caller has claimed, and deletes it if that succeeds.
func (r *Replayer) run(ctx context.Context, h *handle.Handler, l Letter) error {
	l, err := l.Read(ctx)
	if err != nil {
		return err
	}
	if l.State != Complete {
		return notReplayable(l)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(r.ctx, func() { cancel(fxdrain.ErrDeadline) })()

	// A goroutine of its own, which the handler may end with runtime.Goexit.
	outcome := make(chan handle.Result, 1)
	go handleLetter(ctx, h, l, outcome)
	result := <-outcome
	if event.Fired(r.config.Stopping) && r.ctx.Err() == nil {
		r.config.Report.AddFinished(1)
	}
	fields := append(l.fields(), fxdrain.LogContext(result.Context))
	if result.Err != nil {
		r.log.Warn("a replayed message failed, and stays a dead letter", append(fields, zap.Error(redact.Error(result.Err)), usercode.Stack(result.Err))...)
		return ReplayError{result.Err}
	}
	if err := l.Delete(ctx); err != nil {
		return fmt.Errorf("letter %s was handled, but is still stored: discard it, or it is replayed again: %w", l.ID, err)
	}
	r.log.Info("replayed a dead letter", fields...)
	return nil
}

// handleLetter has a name so that Drain can find its stack.
func handleLetter(ctx context.Context, h *handle.Handler, l Letter, outcome chan<- handle.Result) {
	in := handle.Input{Message: &handle.Message{Subject: l.Subject, Data: l.Data, Header: l.Header, Attempt: l.Attempts + 1, Sequence: l.Sequence}}
	if !l.Published.IsZero() {
		in.Published = l.Published.UnixNano()
	}
	h.ForReplay().Run(ctx, in, func(result handle.Result) { outcome <- result })
}

// Drain waits for the replays that are running, and cancels them when ctx ends.
func (r *Replayer) Drain(ctx context.Context) error {
	idle := func() bool { return r.running.Load() == 0 }
	if wait.Until(ctx, idle) {
		return nil
	}
	cut := int(r.running.Load())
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
