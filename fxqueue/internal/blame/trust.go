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

	failing  []uint64  // up to several messages that have failed without witnesses since the last success
	outageAt time.Time // when the last of them was added
}

func (t *trust) succeeded(troubled bool, began time.Time) {
	t.failing = t.failing[:0]
	if troubled {
		t.score = max(t.score-1, -maxDoubt)
		return
	}
	t.score++
	if began.After(t.witnessed) {
		t.witnessed = began
	}
}

// failed takes a failed run that began at one time, of a message that has been failing since
// another. One that has witnesses is expected to fail, and says nothing about the handler.
func (t *trust) failed(sequence uint64, troubled bool, began, since, now time.Time) {
	if !t.outage() && !t.witnesses(since) && !slices.Contains(t.failing, sequence) {
		t.failing, t.outageAt = append(t.failing, sequence), now
	}
	// Only a new message that came after the witnesses can discredit them. Retries come between
	// any two successes at low traffic, and the last of a run of bad messages can end after good ones.
	if t.outage() && !troubled && began.After(t.witnessed) {
		t.score = min(t.score, 0)
	}
}

// witnesses says whether there are any against a message that has been failing since the given time.
func (t *trust) witnesses(since time.Time) bool {
	return t.score >= several && t.witnessed.After(since)
}

func (t *trust) outage() bool { return len(t.failing) >= several }
