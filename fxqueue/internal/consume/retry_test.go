package consume

import (
	"errors"
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
)

func TestDelaysGrowWithJitterUpToTheLimit(t *testing.T) {
	c := RetryPolicy{Delay: time.Second, MaxDelay: time.Minute}
	for attempt, full := range map[int]time.Duration{
		1: time.Second, 2: 2 * time.Second, 6: 32 * time.Second, 7: time.Minute, 64: time.Minute, math.MaxInt: time.Minute,
	} {
		seen := map[time.Duration]bool{}
		for range 100 {
			d := c.delayAfter(attempt, errors.New("failed"))
			if seen[d] = true; d > full || d < full*3/4 {
				t.Fatalf("attempt %d waits %v, want up to a quarter less than %v", attempt, d, full)
			}
		}
		if len(seen) < 50 {
			t.Errorf("attempt %d has %d different delays in 100", attempt, len(seen))
		}
	}
}

func TestMarkedErrors(t *testing.T) {
	cause := errors.New("failed")
	c := RetryPolicy{Delay: time.Second, MaxDelay: time.Minute, MaxAttempts: -1}
	permanent, later := fmt.Errorf("wrapped: %w", handle.PermanentError{Err: cause}), fmt.Errorf("wrapped: %w", handle.DelayedError{Err: cause, Delay: time.Hour})
	if !handle.IsPermanent(permanent) || handle.IsPermanent(later) {
		t.Error("a wrapped mark is not found, or is taken for another")
	}
	if asked, none := c.delayAfter(1, later), c.delayAfter(1, handle.DelayedError{Err: cause}); asked != time.Hour || none < time.Second/2 {
		t.Errorf("an hour became %v, and zero became %v", asked, none)
	}
}
