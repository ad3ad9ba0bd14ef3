package pull

import (
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/durable"
)

// Durable is what the code says about the consumer on the server.
type Durable = durable.Spec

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
	// The durable's Tick is also how often heartbeats and the age of the buffer are checked.
	durable.Timers
	// Expiry is how long a pull stays open, and so how long a stop may wait for it, unless window.lag adds to that.
	Expiry time.Duration
	// Overdue is how long after its expiry a silent pull is taken to be in trouble.
	Overdue time.Duration
	// SlowLink is the most that an answer can be late. It is the server's default write deadline, at which it drops the link.
	SlowLink time.Duration
	// MaxWait is how long a message may sit in the buffer while another replica could take it.
	MaxWait time.Duration
	// Account is how long a stop asks the server about messages that may be stranded. It outlasts an election.
	Account time.Duration
}

// DefaultTimers returns the timers of a real app.
func DefaultTimers() Timers {
	return Timers{
		Timers: durable.Timers{Tick: 100 * time.Millisecond, Watch: 5 * time.Second, Deleted: 5 * time.Second, Stalled: 2 * time.Second},
		Expiry: 500 * time.Millisecond, Overdue: 2 * time.Second, SlowLink: 10 * time.Second, MaxWait: time.Second, Account: 10 * time.Second,
	}
}
