package blame

import "time"

// budget limits the time that one consumer's workers give to retries.
//
// Each retry moves paidUntil on by twice its time, divided among the workers. It is
// charged the usual time as it starts, so that slow retries cannot take every
// worker at once, and the difference as it ends.
//
// That leaves out the round trip for each, which on a slow link is the larger part. So
// if new messages have waited for a turn and none has run, retries are slowed as in an outage.
type budget struct {
	workers   int
	usual     average // of the runs that fail
	paidUntil time.Time
	lastRetry time.Time
	served    time.Time // when a new message last ran, or none was waiting
}

// admit says whether a retry may start, and if so what it was charged. Retries
// may run a turn ahead of their share, so that a burst of quick ones passes.
func (b *budget) admit(outage, newWaiting bool, turn time.Duration, now time.Time) (charged time.Duration, ok bool) {
	if !newWaiting {
		b.served = now
	}
	slowed := outage || now.Sub(b.served) > turn
	if slowed && now.Sub(b.lastRetry) < turn || newWaiting && b.paidUntil.Sub(now) > turn {
		return 0, false
	}
	if !newWaiting || b.paidUntil.Before(now) {
		b.paidUntil = now // time that nothing else wanted is free, and unused time is not saved up
	}
	b.lastRetry, charged = now, time.Duration(b.usual)
	b.charge(charged)
	return charged, true
}

func (b *budget) charge(took time.Duration) {
	b.paidUntil = b.paidUntil.Add(2 * took / time.Duration(b.workers))
}

// average is a moving average of durations. It is zero before the first.
type average time.Duration

func (a *average) add(d time.Duration) {
	if *a == 0 {
		*a = average(d)
	}
	*a += (average(d) - *a) / 8
}
