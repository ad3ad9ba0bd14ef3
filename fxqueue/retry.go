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
