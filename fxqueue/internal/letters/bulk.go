package letters

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// Result is fxqueue.ReplayResult, which documents it.
type Result struct{ Replayed, Failed, Incomplete, Skipped int }

// bulk is one call of ReplayAll. The caller's goroutine scans, and gives each letter a goroutine.
type bulk struct {
	replay
	workers chan struct{} // holds a value for each letter in hand
	running sync.WaitGroup

	mu      sync.Mutex
	result  Result
	failure error           // of the first letter that failed
	ended   error           // what cut the call short
	next    uint64          // where another call should then go on
	split   map[uint64]bool // the keys of the letters in parts that succeeded
}

// ReplayAll is Replay for each letter of a consumer, oldest first, and as many at once as
// it has workers. The error is what ended it early, or else counts the letters that failed.
//
// Letters that succeed are deleted, so only those that fail could keep a series of short
// calls from getting anywhere. A call that is cut short therefore notes the place after its
// last failure. The next begins there, and comes round to the older letters at the end.
func (r *Replayer) ReplayAll(ctx context.Context, stream, consumer string) (Result, error) {
	call, err := r.begin(ctx, stream, consumer)
	if err != nil {
		return Result{}, err
	}
	defer r.calls.Add(-1)
	subject := call.notes.subject(stream, consumer, "resume")
	resume, err := call.notes.read(ctx, subject)
	if err = r.store.unlessRefused(err); err != nil {
		return Result{}, err
	}
	b := &bulk{replay: call, workers: make(chan struct{}, call.Workers), next: resume.Next, split: map[uint64]bool{}}
	if err = b.all(ctx, Filter{Stream: stream, Consumer: consumer}, max(resume.Next, 1)); err != nil {
		call.notes.leave(ctx, subject, resume.sequence, note{Next: b.next})
		return b.result, err
	}
	if call.notes.leave(ctx, subject, resume.sequence, note{}); b.failure != nil {
		err = fmt.Errorf("%d of the letters failed, and can be replayed again: %w", b.result.Failed, b.failure)
	}
	return b.result, err
}

// all runs the letters from a sequence on, and then those before it. It returns what cut that short.
func (b *bulk) all(ctx context.Context, filter Filter, from uint64) error {
	var quarantined, incomplete []Letter
	scan := func(start uint64, wanted func(Letter) bool) error {
		return b.store.each(ctx, filter, &cursor{Next: start}, func(l Letter) (more bool, err error) {
			switch {
			case l.State == Incomplete:
				if start == 1 { // any other scan can miss a first part
					incomplete = append(incomplete, l)
				}
			case !wanted(l):
			case l.State == Complete && strings.HasPrefix(l.Error, Quarantined):
				quarantined = append(quarantined, l)
			default:
				err = b.start(ctx, l)
			}
			return true, err
		})
	}
	err := scan(from, func(Letter) bool { return true })
	if err == nil && from > 1 {
		err = scan(1, func(l Letter) bool { return l.ID.First < from })
	}
	// A quarantined letter may still crash the process, so each runs alone, after the others.
	for b.running.Wait(); err == nil && len(quarantined) > 0; quarantined = quarantined[1:] {
		err = b.start(ctx, quarantined[0])
		b.running.Wait()
	}
	if err = cmp.Or(err, b.ended); err != nil {
		return err
	}
	for _, l := range incomplete {
		// A message that was copied twice can leave spare parts, which have the key of its whole letter.
		if !b.split[l.ID.Key] || l.delete(ctx) != nil {
			b.result.Incomplete++
		}
	}
	return nil
}

// start runs a letter as soon as a worker is free, unless the call is over.
func (b *bulk) start(ctx context.Context, l Letter) error {
	b.workers <- struct{}{}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended != nil {
		return b.ended
	}
	b.running.Go(func() {
		defer func() { <-b.workers }()
		err := b.one(ctx, l)
		// It waits for a letter that another call has, so that two calls still keep the order.
		for err == ErrBusy && wait.Sleep(ctx, b.store.config.Timers.Busy) { //nolint:errorlint // a handler may wrap it
			err = b.one(ctx, l)
		}
		b.count(l, err, b.interruption(ctx))
	})
	return nil
}

// count takes a letter's outcome. interrupted is set if the call must end, which may be why the letter failed.
func (b *bulk) count(l Letter, err, interrupted error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case err == nil:
		if b.result.Replayed++; len(l.parts) > 1 {
			b.split[l.ID.Key] = true
		}
	case errors.As(err, new(ReplayError)):
		// An interrupted letter keeps its turn, unless it had all of the call's time.
		if interrupted == nil || b.result == (Result{}) {
			b.next = l.ID.First + 1
		}
		b.result.Failed++
		b.failure = cmp.Or(b.failure, fmt.Errorf("at sequence %d: %w", l.ID.First, err))
	case errors.Is(err, ErrNotFound):
		b.result.Skipped++
	default:
		b.ended = cmp.Or(b.ended, interrupted, err)
	}
	b.ended = cmp.Or(b.ended, interrupted)
}
