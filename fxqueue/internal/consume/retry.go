package consume

import (
	"math/rand/v2"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
)

// RetryPolicy says when a message that has failed runs again.
type RetryPolicy struct {
	// MaxAttempts is how many failures make a dead letter. Unless it is positive, there is no limit.
	MaxAttempts int
	// Delay follows the first failure, and doubles with each one up to MaxDelay.
	Delay, MaxDelay time.Duration
}

// delayAfter is the wait after so many failures, of which err is the last. Up to a quarter
// is taken off at random, so that messages which failed together do not return together.
func (p RetryPolicy) delayAfter(failures int, err error) time.Duration {
	if asked, ok := handle.RetryDelayOf(err); ok && asked > 0 {
		return asked
	}
	d := p.MaxDelay
	if doublings := max(failures-1, 0); p.Delay <= d>>doublings {
		d = p.Delay << doublings
	}
	return d - rand.N(d/4+1)
}
