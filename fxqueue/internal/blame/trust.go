package blame

import (
	"slices"
	"time"
)

const (
	// several is how many messages make a pattern: an outage if they fail, and health if they succeed.
	several = 3
	// maxDoubt bounds what recoveries take from the score, so that a few new
	// messages restore trust after an outage with any backlog.
	maxDoubt = 5
)

// trust is what one consumer has lately seen of its handler, in this process.
//
// Only a message that never failed can be a witness. One that fails and then
// succeeds shows the opposite, that good messages are failing, as they do under a
// rate limit. So the score rises with the first kind and falls with the second,
// and an outage wipes out what it had gained.
type trust struct {
	score int
	// witnessed is when the latest witness began to run. Its end would not do: a
	// slow handler can finish well after the dependency that it used has gone.
	witnessed time.Time
	witness   uint64 // its sequence

	failing  []uint64  // up to several messages that have failed without witnesses since the last success
	outageAt time.Time // when the last of them was added
}

func (t *trust) succeeded(run *Run, began time.Time) {
	t.failing = t.failing[:0]
	if run.troubled {
		t.score = max(t.score-1, -maxDoubt)
		return
	}
	t.score++
	if began.After(t.witnessed) {
		t.witnessed, t.witness = began, run.sequence
	}
}

// failed takes a run that has just failed. One that has witnesses is expected to, and says nothing about the handler.
func (t *trust) failed(run *Run, began, now time.Time) {
	if !t.outage() && !t.witnesses(run.sinceOr(now)) && !slices.Contains(t.failing, run.sequence) {
		t.failing, t.outageAt = append(t.failing, run.sequence), now
	}
	// Only a new message that came after the witnesses can discredit them. Retries come between
	// any two successes at low traffic. The last of a run of bad messages can end after the good
	// ones behind it, and on a busy machine can even begin after them.
	overtaken := run.Delivery == 1 && run.sequence < t.witness
	if t.outage() && !run.troubled && began.After(t.witnessed) && !overtaken {
		t.score = min(t.score, 0)
	}
}

// witnesses says whether there are any against a message that has been failing since the given time.
func (t *trust) witnesses(since time.Time) bool {
	return t.score >= several && t.witnessed.After(since)
}

func (t *trust) outage() bool { return len(t.failing) >= several }
