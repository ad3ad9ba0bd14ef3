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

// SnoozeError is the error of fxqueue.Snooze, and of a checkpoint during a stop.
type SnoozeError struct {
	Delay    time.Duration
	Stopping bool
}

func (e SnoozeError) Error() string {
	if e.Stopping {
		return "the app is stopping"
	}
	return "snoozed for " + e.Delay.String()
}

// SnoozeOf returns the SnoozeError in err, unless err is also permanent.
func SnoozeOf(err error) (snooze SnoozeError, ok bool) {
	snooze, ok = errors.AsType[SnoozeError](err)
	return snooze, ok && !IsPermanent(err)
}

// IsSnooze says whether SnoozeOf finds one.
func IsSnooze(err error) bool {
	_, ok := SnoozeOf(err)
	return ok
}
