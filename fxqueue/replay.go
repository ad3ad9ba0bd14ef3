package fxqueue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/stacks"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// Replay gives the dead letters of a consumer to its Handle, oldest first, and
// deletes each one that succeeds. It returns how many did. Letters that fail or
// are incomplete stay, and the error counts them and holds the first failure. If
// there are no letters and no such durable either, the error says so. A stop that
// begins meanwhile ends the replay after the letter in hand.
//
// Nothing is published, so the stream's other consumers see no repeat. Only
// Stream, Name, Handle and Timeout are used, and the app need not provide the
// consumer. For one that it does provide, see [DeadLetters.ReplayAll].
func (c *Client) Replay(ctx context.Context, consumer Consumer) (replayed int, err error) {
	defer annotate(&err, fmt.Sprintf("replaying consumer %q of stream %q", consumer.Name, consumer.Stream))
	consumer = consumer.withDefaults(c.options)
	if err := consumer.validate(); err != nil {
		return 0, err
	}
	// A call from a stop hook is meant to run during the stop.
	endAtStop := !event.Fired(c.draining)
	result, failure, err := c.replayer.replayAll(ctx, c.consumers.handlers.forConsumer(consumer).forReplay(), endAtStop)
	switch remain := result.Failed + result.Incomplete; {
	case err != nil:
	case remain > 0:
		err = fmt.Errorf("%d letters remain: %w", remain, cmp.Or(failure, errIncomplete))
	case result == ReplayResult{}:
		err = c.checkConsumerExists(ctx, consumer)
	}
	return result.Replayed, err
}

// checkConsumerExists tells a mistyped name from a consumer that has no letters.
func (c *Client) checkConsumerExists(ctx context.Context, consumer Consumer) error {
	err := c.callOnce(ctx, func(ctx context.Context) error {
		_, err := c.js.Consumer(ctx, consumer.Stream, consumer.Name)
		return err
	}, apiSubject("CONSUMER.INFO", consumer.Stream, consumer.Name))
	if errors.Is(err, jetstream.ErrConsumerNotFound) || errors.Is(err, jetstream.ErrStreamNotFound) {
		return fmt.Errorf("no letters, and no such consumer: check Consumer.Stream and Consumer.Name: %w", err)
	}
	return nil // the app may lack the right to look
}

// ReplayResult counts what became of a consumer's letters.
type ReplayResult struct {
	// Replayed letters succeeded and are deleted.
	Replayed int
	// Failed letters failed again, or are unreadable. They stay.
	Failed int
	// Incomplete letters were not run. They stay until they are discarded.
	Incomplete int
	// Skipped letters were taken by another replay or discard.
	Skipped int
}

// quarantinedError begins the stored error of a message that kept crashing the process.
const quarantinedError = "quarantined without being run"

var (
	errStopping   = errors.New("the app is stopping: try another replica")
	errIncomplete = errors.New(letters.IncompleteProblem + "; remove such letters with DeadLetters.DiscardAll and the state incomplete")
)

// replayError is the failure of one letter, after which a replay goes on to the next.
type replayError struct{ error }

func (e replayError) Unwrap() error { return e.error }

func notReplayable(l letters.Letter) error { return replayError{errors.New(l.Problem)} }

// replayer runs dead letters through handlers, and makes a stop wait for them.
type replayer struct {
	store  *letterStore
	seq    *fxdrain.Sequence
	report *fxdrain.Counter
	log    *zap.Logger
	claims claims

	running atomic.Int64    // calls of replayOne and replayAll
	ctx     context.Context // ends if the work deadline passes while they run
	cancel  context.CancelCauseFunc
}

func newReplayer(store *letterStore, seq *fxdrain.Sequence, log *zap.Logger) *replayer {
	ctx, cancel := context.WithCancelCause(context.Background())
	return &replayer{store: store, seq: seq, report: seq.Counter("messages"), log: log, ctx: ctx, cancel: cancel}
}

func (r *replayer) replayOne(ctx context.Context, h *handler, l letters.Letter) error {
	// Counted first, so that drain sees every call that did not see the stop.
	r.running.Add(1)
	defer r.running.Add(-1)
	if event.Fired(r.seq.Draining()) {
		return errStopping
	}
	release, _ := r.claims.take(l.ID.Key)
	if release == nil {
		return ErrLetterBusy
	}
	defer release()
	return r.run(ctx, h, l)
}

// replayAll returns the first failure of a letter, and the error that ended it early.
func (r *replayer) replayAll(ctx context.Context, h *handler, endAtStop bool) (result ReplayResult, failure, err error) {
	r.running.Add(1)
	defer r.running.Add(-1)
	// A message that was copied twice can leave spare parts, which look like an incomplete letter with the same key.
	replayedSplit := map[uint64]bool{}
	visit := func(l letters.Letter) (more bool, err error) {
		if r.ctx.Err() != nil || endAtStop && event.Fired(r.seq.Draining()) {
			return false, errStopping
		}
		if l.State == letters.Incomplete {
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
		case errors.As(err, new(replayError)):
			result.Failed++
			failure = cmp.Or(failure, fmt.Errorf("at sequence %d: %w", l.ID.First, err))
		case errors.Is(err, ErrLetterBusy), errors.Is(err, ErrLetterNotFound):
			result.Skipped++
		default:
			return false, err
		}
		return true, nil
	}

	// A quarantined letter may still crash the process, so it must not come before the others.
	// Incomplete letters, which the scan gives last, stay behind it.
	var last []letters.Letter
	all := letters.Cursor{Subject: r.store.subject(h.origin.Stream, h.origin.Consumer), Next: 1}
	err = r.store.each(ctx, &all, func(l letters.Letter) (more bool, err error) {
		switch {
		case l.State == letters.Foreign:
		case l.State == letters.Incomplete, l.State == letters.Complete && strings.HasPrefix(l.Error, quarantinedError):
			last = append(last, l)
		default:
			return visit(l)
		}
		return true, nil
	})
	for ; err == nil && len(last) > 0; last = last[1:] {
		_, err = visit(last[0])
	}
	return result, failure, err
}

// runInTurn leaves a busy letter to whoever has it, and waits for them, so that
// two replays at once still handle the letters in order.
func (r *replayer) runInTurn(ctx context.Context, h *handler, l letters.Letter) error {
	release, released := r.claims.take(l.ID.Key)
	if release != nil {
		defer release()
		return r.run(ctx, h, l)
	}
	select {
	case <-released:
		return ErrLetterBusy
	case <-r.ctx.Done():
		return errStopping
	case <-ctx.Done():
		return ctx.Err()
	}
}

// run handles a letter that the caller has claimed, and deletes it if that succeeds.
func (r *replayer) run(ctx context.Context, h *handler, l letters.Letter) error {
	l, err := l.Read(ctx)
	if err != nil {
		return err
	}
	if l.State != letters.Complete {
		return notReplayable(l)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(r.ctx, func() { cancel(fxdrain.ErrDeadline) })()

	// A goroutine of its own, which the handler may end with runtime.Goexit.
	outcome := make(chan handled, 1)
	go handleLetter(ctx, h, l, outcome)
	result := <-outcome
	if event.Fired(r.seq.Draining()) && r.ctx.Err() == nil {
		r.report.AddFinished(1)
	}
	fields := append(letterFields(l), fxdrain.LogContext(result.ctx))
	if result.err != nil {
		r.log.Warn("a replayed message failed, and stays a dead letter", append(fields, zap.Error(redact.Error(result.err)), usercode.Stack(result.err))...)
		return replayError{result.err}
	}
	if err := l.Delete(ctx); err != nil {
		return fmt.Errorf("letter %s was handled, but is still stored: discard it, or it is replayed again: %w", l.ID, err)
	}
	r.log.Info("replayed a dead letter", fields...)
	return nil
}

type handled struct {
	ctx context.Context
	err error
}

func handleLetter(ctx context.Context, h *handler, l letters.Letter, outcome chan<- handled) {
	h.run(ctx, letterMessage(l), func(ctx context.Context, err error) { outcome <- handled{ctx, err} })
}

// drain waits for the replays that are running, and cancels them when ctx ends.
func (r *replayer) drain(ctx context.Context) error {
	idle := func() bool { return r.running.Load() == 0 }
	if until(ctx, idle) {
		return nil
	}
	cut := int(r.running.Load())
	if cut == 0 {
		return nil
	}
	r.cancel(fxdrain.ErrDeadline)
	r.report.AddAbandoned(cut)
	unwind, cancel := context.WithTimeout(context.WithoutCancel(ctx), r.seq.Unwind())
	defer cancel()
	if !until(unwind, idle) {
		r.log.Error("a replay ignores the stop's deadline", stacks.Under("fxqueue.handleLetter"))
	}
	return fmt.Errorf("fxqueue: %d replays did not finish in time; a letter stays unless its handler succeeded", cut)
}
