package history

import (
	"context"
	"time"
)

// Attempt is one delivery on its way through the handler, with its record as it
// now stands. Unless the verdict is Quarantine, the steps are:
//
//	Enter, the handler, Leave, and then one of
//	  Forget                  it is settled for good
//	  CountFailure and Save   it is to be retried
//	  Unmark                  it is handed back at no cost
//
// One goroutine has it at a time, and it must not be copied after Enter.
type Attempt struct {
	Verdict Verdict

	tracker *Tracker
	message Message
	stored  storedRecord
	marked  bool // the stored record may say that the message is running

	leaveAlone func() // nil unless it runs alone
	disarm     func() // nil unless Enter marked it
}

// Failures counts the message's failures so far, on all replicas.
func (a *Attempt) Failures() int { return a.stored.Failures }

// Crashes counts the times that the process died while the message ran alone.
func (a *Attempt) Crashes() int { return a.stored.Crashes }

// HasRecord says whether Forget has anything to delete.
func (a *Attempt) HasRecord() bool { return a.stored.sequence != 0 }

// Enter waits for the message's turn, and marks its record if the verdict asks for
// that. It returns false if the turn did not come. Otherwise Leave must follow.
// ctx ends at the stop's work deadline.
func (a *Attempt) Enter(ctx context.Context) (entered bool) {
	if h := a.tracker.history; a.Verdict == RunAlone {
		// It comes back later rather than keep its worker behind a suspect that
		// hangs, or turn a clean stop into a crash.
		a.leaveAlone, entered = h.isolation.enterAlone(h.config.Stopping)
	} else {
		entered = h.isolation.enter(ctx)
	}
	if !entered {
		return false
	}
	// The mark comes after the wait, or a crash would be blamed on messages that had not started.
	if a.Verdict != RunPlainly {
		a.mark(ctx)
	}
	if ctx.Err() != nil {
		a.Leave(ctx)
		a.Unmark(ctx)
		return false
	}
	return true
}

// mark records that the message is running, and arranges to undo that if ctx ends first.
func (a *Attempt) mark(ctx context.Context) {
	a.marked = true
	if !a.write(ctx, a.stored.State) && ctx.Err() == nil {
		// Its failures may have gone unrecorded too.
		a.marked, a.stored.Failures = false, a.message.Deliveries-1
		return
	}
	// A stop may abandon the handler and exit, which is no crash unless the
	// handler brought that stop about. Nothing else uses the attempt while it runs.
	began, unmarked := time.Now(), make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(unmarked)
		if limit := a.tracker.consumer.HungAfter; limit <= 0 || time.Since(began) <= limit {
			a.Unmark(ctx)
		}
	})
	a.disarm = func() {
		if !stop() {
			<-unmarked
		}
	}
}

// Leave ends the message's turn, once its handler has returned.
func (a *Attempt) Leave(ctx context.Context) {
	if a.disarm != nil {
		a.disarm()
	}
	if a.leaveAlone == nil {
		a.tracker.history.isolation.leave()
		return
	}
	a.Unmark(ctx) // before the next suspect can crash the process
	a.leaveAlone()
}

// Unmark records that the process outlived the attempt. It tries for a moment even after ctx has ended.
func (a *Attempt) Unmark(ctx context.Context) {
	if a.marked && ctx.Err() == nil {
		a.write(ctx, stateEnded)
	}
	if a.marked && ctx.Err() != nil {
		late, cancel := context.WithTimeout(context.WithoutCancel(ctx), a.tracker.history.config.Timers.Unmark)
		defer cancel()
		a.write(late, stateEnded)
		a.marked = false // the stop cannot wait twice
	}
}

// CountFailure adds a failure that counts towards MaxAttempts. Only Save stores it.
func (a *Attempt) CountFailure() { a.stored.Failures++ }

// Save stores the record of an attempt that has ended, if it can. Call it before
// the message goes back, so that whichever replica gets it next finds the record.
func (a *Attempt) Save(ctx context.Context) {
	if a.write(ctx, stateEnded) {
		next := &lookup{delivery: a.message.Deliveries + 1, done: make(chan struct{}), found: a.stored, ok: true}
		close(next.done)
		a.tracker.history.cache.put(a.tracker.subject(a.message), next)
	}
}

// Forget deletes the record of a message that has been settled for good. One that it cannot delete expires.
func (a *Attempt) Forget() {
	if h := a.tracker.history; a.HasRecord() {
		h.store.remove(h.link.Context(), a.stored.sequence)
	}
}

func (a *Attempt) write(ctx context.Context, state runState) bool {
	a.stored.State = state
	sequence, ok := a.tracker.history.store.write(ctx, a.tracker.subject(a.message), a.stored.record)
	if ok {
		a.stored.sequence, a.marked = sequence, state != stateEnded
	}
	return ok
}
