package handle

import (
	"errors"
	"time"
)

// PermanentError is the mark of fxqueue.Permanent.
type PermanentError struct{ Err error }

func (e PermanentError) Error() string { return e.Err.Error() }
func (e PermanentError) Unwrap() error { return e.Err }

// DelayedError is the mark of fxqueue.RetryAfter.
type DelayedError struct {
	Err   error
	Delay time.Duration
}

func (e DelayedError) Error() string { return e.Err.Error() }
func (e DelayedError) Unwrap() error { return e.Err }

// IsPermanent says whether err holds a PermanentError.
func IsPermanent(err error) bool { return errors.As(err, new(PermanentError)) }

// RetryDelayOf returns the delay of the DelayedError in err, if there is one.
func RetryDelayOf(err error) (delay time.Duration, ok bool) {
	delayed, ok := errors.AsType[DelayedError](err)
	return delayed.Delay, ok
}
