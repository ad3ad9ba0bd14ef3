package fxqueue

import (
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
)

// Permanent marks an error that no retry can cure, such as a malformed message.
// The message becomes a dead letter at once. Permanent(nil) is nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return handle.PermanentError{Err: err}
}

// RetryAfter asks for the next attempt to come after delay, if that is positive.
// The failure counts towards MaxAttempts as any other does. RetryAfter(nil, delay) is nil.
func RetryAfter(err error, delay time.Duration) error {
	if err == nil {
		return nil
	}
	return handle.DelayedError{Err: err, Delay: delay}
}

// Snooze returns an error that has a [Consumer] run the message again after delay,
// at no cost in attempts and however often. It is for a rate limit, or for work that is
// not yet due. A delay that is not positive means the consumer's RetryDelay.
func Snooze(delay time.Duration) error { return handle.SnoozeError{Delay: delay} }
