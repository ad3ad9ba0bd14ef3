package pull

import (
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// Durable is what the code says about a consumer on the server. fxqueue.Consumer documents the fields.
type Durable struct {
	Stream, Name      string
	Config            jetstream.ConsumerConfig
	Update, MustExist bool
}

// ownFilter is the subjects that the app may handle. Without Update, the durable's operator decides.
func (d Durable) ownFilter() subject.Filter {
	if !d.Update {
		return nil
	}
	return subject.FilterOf(d.Config)
}

// Config describes a Feed. Every field must be set.
type Config struct {
	Durable Durable
	// Workers is how many goroutines call Next. With one, the feed keeps the stream's order.
	Workers int
	// OnArrival sees each new message before any worker can. It must not block.
	OnArrival func(Message)
	// Stopping is closed when the app's stop begins. No pull is sent after that.
	Stopping <-chan struct{}
	// FinishedInStop counts the messages that are acked or retried during the stop.
	FinishedInStop func(n int)
	Log            *zap.Logger
	Timers         Timers
}

// Timers are a feed's fixed waits. Only tests change them.
type Timers struct {
	// Tick is how often heartbeats and the age of the buffer are checked, and the least time between two looks at the durable.
	Tick time.Duration
	// Watch is the most time between two looks, which find a durable that changed without any call failing.
	Watch time.Duration
	// Expiry is how long a pull stays open, and so how long a stop may wait for it, unless window.lag adds to that.
	Expiry time.Duration
	// Overdue is how long after its expiry a silent pull is taken to be in trouble.
	Overdue time.Duration
	// SlowLink is the most that an answer can be late. It is the server's default write deadline, at which it drops the link.
	SlowLink time.Duration
	// MaxWait is how long a message may sit in the buffer while another replica could take it.
	MaxWait time.Duration
	// Deleted is how long the durable must be missing before its messages are given up.
	// A server that is starting or stopping can answer "not found" for one that it has.
	Deleted time.Duration
	// Stalled is how long a full durable must have delivered nothing new to count as stalled.
	Stalled time.Duration
}

// DefaultTimers returns the timers of a real app.
func DefaultTimers() Timers {
	return Timers{
		Tick: 100 * time.Millisecond, Watch: 5 * time.Second, Expiry: 500 * time.Millisecond, Overdue: 2 * time.Second,
		SlowLink: 10 * time.Second, MaxWait: time.Second, Deleted: 5 * time.Second, Stalled: 2 * time.Second,
	}
}
