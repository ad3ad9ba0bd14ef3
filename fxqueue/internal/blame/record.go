package blame

import "time"

// crashLimit is how many crashes as a suspect quarantine a message.
const crashLimit = 2

// Record is what is known of one message, from one delivery to the next and on
// any replica. The zero value stands for a message of which nothing is stored.
type Record struct {
	Delivery int   // the server's count when the record was written
	State    State // of that delivery
	Failures int   // those that count towards MaxAttempts
	Crashes  int   // those that count, since its handler last returned

	// Since is when the message first failed or first ran as a suspect, by that replica's
	// clock. It is zero if it has not, or if the record's writer does not keep the time.
	Since time.Time
	// Snoozed says that its handler has asked for it to come back, which is no failure.
	Snoozed bool
}

// State says how far a delivery got. Running and Accused are written before the
// handler starts, so a later delivery that finds either knows that the process died.
type State string

// The values are stored, and shared with other versions.
const (
	Ended   State = "ended"   // the handler returned, or a stop began
	Running State = "running" // a crash makes the message a suspect, and does not count
	Accused State = "alone"   // a crash counts
)

// Assumed is the record of a delivery whose history cannot be read. Each earlier
// delivery is taken for a failure, so that a bad message still comes to an end.
func Assumed(delivery int, published time.Time) Record {
	r := Record{Delivery: delivery, State: Ended, Failures: delivery - 1}
	if delivery > 1 {
		r.Since = published
	}
	return r
}

// troubled says whether the message has failed, or has been a suspect.
func (r Record) troubled() bool { return !r.Since.IsZero() || r.Failures > 0 || r.Crashes > 0 }

func (r Record) sinceOr(now time.Time) time.Time {
	if r.Since.IsZero() {
		return now
	}
	return r.Since
}

// redelivered brings a stored record up to a new delivery. explained says that the
// delivery before it is known to have ended, and suspect that one is known not to have.
func (r Record) redelivered(delivery int) (next Record, explained, suspect bool) {
	if r.Delivery > delivery {
		r = Record{} // of a durable that has since been made again
	}
	if r.State == Accused {
		r.Crashes++
	}
	explained = r.State == Ended && r.Delivery == delivery-1
	suspect = r.Crashes > 0 || r.State == Running
	r.Delivery, r.State = delivery, Ended
	return r, explained, suspect
}
