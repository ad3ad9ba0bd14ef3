package durable

import (
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// Spec is what the code says about a consumer on the server. fxqueue.Consumer documents the fields.
type Spec struct {
	Stream, Name      string
	Config            jetstream.ConsumerConfig
	Update, MustExist bool
}

// Filter is the subjects that the app may handle.
func (s Spec) Filter() subject.Filter { return subject.FilterOf(s.Config) }

// leavesFilterOpen says that the code has no opinion on the filter. To name none
// means every subject, unless it is an operator who makes the durable.
func (s Spec) leavesFilterOpen() bool { return s.MustExist && !s.Update && len(s.Filter()) == 0 }

// Config describes a Durable. Every field must be set.
type Config struct {
	Spec Spec
	// Stopping is closed when the app's stop begins. No durable is made after that.
	Stopping <-chan struct{}
	Log      *zap.Logger
	Timers   Timers
}

// Timers are the package's fixed waits. Only tests change them.
type Timers struct {
	// Tick is the least time between two looks. The server's counts have caught up with each other by then.
	Tick time.Duration
	// Watch is the most time between two looks at the durable, or at its stream.
	Watch time.Duration
	// Deleted is how long the durable must be missing before its messages are given up.
	// A server that is starting or stopping can answer "not found" for one that it has.
	Deleted time.Duration
	// Stalled is how long a full durable must have delivered nothing new to count as stalled.
	Stalled time.Duration
}
