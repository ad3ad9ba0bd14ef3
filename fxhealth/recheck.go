package fxhealth

import (
	"context"
	"time"
)

// recheckGap separates the runs that Recheck asks for, so that many callers share one.
const recheckGap = 20 * time.Millisecond

// Recheck says whether a check passes now, by waiting for a run that begins
// after the call. A check goes down only after FailureThreshold runs, so code that
// has just failed can use this to learn whether the dependency is to blame. Callers
// share runs, and these extra runs do not count towards the thresholds.
//
// It returns false if it cannot tell: there is no such check, ctx has ended, or
// the app is draining, when checks no longer run.
func (p *Probes) Recheck(ctx context.Context, name string) bool {
	p.mu.Lock()
	check := p.checks[name]
	p.mu.Unlock()
	if check == nil {
		return false
	}
	passed := make(chan bool, 1)
	for ask := check.rechecks; ; ask = nil {
		select {
		case ask <- passed:
		case ok := <-passed:
			return ok
		case <-p.draining:
			return false
		case <-ctx.Done():
			return false
		}
	}
}
