package history

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/blame"
	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
)

// version says which write of a record or a checkpoint the stream holds.
type version struct {
	sequence uint64    // in that stream, or zero for none
	delivery int       // that wrote it
	written  time.Time // by the server's clock; zero if we wrote it
}

// Entry is one delivery's hold on its message's record and progress. It is not safe for concurrent use.
type Entry struct {
	tracker  *Tracker
	message  Message
	stored   record
	known    bool // stored is what the stream holds
	progress checkpoint
}

// Record returns what is stored, which is zero if nothing is. It returns false
// for a first delivery, and if the history cannot say.
func (e *Entry) Record() (_ blame.Record, known bool) { return e.stored.Record, e.known }

// overtaken says whether a later delivery has written v. One from before the durable was made again is not later, whatever its count.
func (e *Entry) overtaken(v version) bool {
	if v.delivery <= e.message.Deliveries {
		return false
	}
	durable := e.tracker.consumer.Info()
	return durable == nil || v.written.After(durable.Created)
}

// Write replaces the record, and says whether it could. It leaves a successor's alone.
func (e *Entry) Write(ctx context.Context, r blame.Record) bool {
	return e.write(ctx, r, e.stored.hasProgress) == nil
}

func (e *Entry) write(ctx context.Context, r blame.Record, hasProgress bool) error {
	if e.known = false; e.overtaken(e.stored.version) {
		return ErrLost
	}
	next := record{Record: r, hasProgress: hasProgress}
	next, err := e.tracker.history.store.write(ctx, e.tracker.subject(e.message), next, e.stored.sequence, e.overtaken)
	if err == nil {
		e.stored, e.known = next, true
	}
	return err
}

// Progress reads the message's last checkpoint. It asks the server only if the record
// says that there is one, or is itself in doubt. After an error there may be one.
func (e *Entry) Progress(ctx context.Context) (_ []byte, err error) {
	t := e.tracker
	doubt := t.hasPast(e.message) && (!e.known || e.stored.sequence == 0 && t.mayHaveExpired(e.message))
	if !e.stored.hasProgress && !doubt {
		return nil, nil
	}
	e.progress, err = t.history.progress.read(ctx, t.progressSubject(e.message))
	if !e.stored.hasProgress && broker.IsDenied(err) {
		return nil, nil // a user without the rights has stored none
	}
	e.stored.hasProgress = e.stored.hasProgress || e.progress.sequence != 0
	if len(e.progress.data) == 0 {
		return nil, err
	}
	return bytes.Clone(e.progress.data), nil
}

// Checkpoint stores progress, and says whether that differs from the last. The first
// also writes the record r, with a note that sends later deliveries to look for progress.
func (e *Entry) Checkpoint(r blame.Record, progress []byte) (advanced bool, err error) {
	t, h := e.tracker, e.tracker.history
	if h.config.Disabled {
		return false, errors.New("progress needs the history: unset QUEUE_DISABLE_HISTORY")
	}
	ctx, cancel := context.WithTimeout(h.link.Context(), h.config.Timeout)
	defer cancel()
	if e.overtaken(e.progress.version) {
		return false, ErrLost
	}
	if !e.stored.hasProgress {
		if err := e.write(ctx, r, true); err != nil {
			return false, fmt.Errorf("stream %q: %w", h.config.Stream, err)
		}
	}
	next := checkpoint{version{delivery: e.message.Deliveries}, bytes.Clone(progress)}
	if next.sequence, err = h.progress.write(ctx, t.consumer.Stream, t.progressSubject(e.message), next, e.progress.sequence, e.overtaken); err != nil {
		return false, err
	}
	advanced, e.progress = !bytes.Equal(e.progress.data, progress), next
	t.sweepIfDue()
	return advanced, nil
}

// Return is for a message that is about to go back to the server. It saves the
// next delivery a read, should that come here too.
func (e *Entry) Return() {
	if e.known {
		next := &lookup{delivery: e.message.Deliveries + 1, done: make(chan struct{}), found: e.stored, ok: true}
		close(next.done)
		e.tracker.history.cache.put(e.tracker.subject(e.message), next)
	}
}

// Stored says whether Forget has anything to delete.
func (e *Entry) Stored() bool { return e.stored.sequence != 0 || e.stored.hasProgress }

// Forget deletes the record and the progress of a message that has been settled
// for good. A record that it cannot delete expires, and progress is swept up later.
func (e *Entry) Forget() {
	h := e.tracker.history
	if e.stored.hasProgress {
		h.progress.remove(h.link.Context(), e.tracker.progressSubject(e.message))
	}
	if e.stored.sequence != 0 {
		h.store.remove(h.link.Context(), e.stored.sequence)
	}
}
