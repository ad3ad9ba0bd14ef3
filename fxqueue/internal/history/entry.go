package history

import (
	"context"

	"github.com/fxgrace/fxgrace/fxqueue/internal/blame"
)

// Entry is one delivery's hold on its message's record. It is not safe for concurrent use.
type Entry struct {
	tracker *Tracker
	message Message
	stored  record
	known   bool // stored is what the stream holds
}

// Record returns what is stored, which is zero if nothing is. It returns false
// for a first delivery, and if the history cannot say.
func (e *Entry) Record() (_ blame.Record, known bool) { return e.stored.Record, e.known }

// Write replaces the record, and says whether it could.
func (e *Entry) Write(ctx context.Context, r blame.Record) bool {
	next := e.stored
	next.Record = r
	if next.sequence, e.known = e.tracker.history.store.write(ctx, e.tracker.subject(e.message), next); e.known {
		e.stored = next
	}
	return e.known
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
func (e *Entry) Stored() bool { return e.stored.sequence != 0 }

// Forget deletes the record of a message that has been settled for good. One that it cannot delete expires.
func (e *Entry) Forget() {
	if h := e.tracker.history; e.Stored() {
		h.store.remove(h.link.Context(), e.stored.sequence)
	}
}
