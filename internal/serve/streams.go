package serve

import (
	"context"
	"time"
)

// Streams ends a server's streams once their grace is over. A stream has no end of its
// own for a stop to wait for, so it is ended in up to three steps: the drain's beginning
// asks it to return, the end of the grace cancels its context, and a moment later the
// server hangs up on it. Streams does the last two.
type Streams struct {
	over  context.Context
	end   context.CancelFunc
	cause error
}

// NewStreams returns a Streams whose grace ends with work at the latest. It cancels with cause.
func NewStreams(work context.Context, cause error) *Streams {
	over, end := context.WithCancel(work)
	return &Streams{over: over, end: end, cause: cause}
}

// EndAfter begins the grace. stop undoes that, and says whether it was in time.
func (s *Streams) EndAfter(grace time.Duration) (stop func() bool) {
	return time.AfterFunc(grace, s.end).Stop
}

// Watch returns the context for one stream, which is cancelled when the grace ends.
// hangUp is called finish after that, even if the stream has ended in between.
// Call stop when the stream has ended.
func (s *Streams) Watch(parent context.Context, finish time.Duration, hangUp func()) (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(parent)
	unwatch := context.AfterFunc(s.over, func() {
		cancel(s.cause)
		time.AfterFunc(finish, hangUp)
	})
	return ctx, func() { unwatch(); cancel(nil) }
}
