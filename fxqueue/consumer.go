package fxqueue

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// Consumer handles the messages of a durable JetStream pull consumer. All
// replicas that use the same Stream and Name share them. Provide it with [AsConsumer].
//
// Each message is handled until it succeeds or becomes a dead letter. A durable on
// which that cannot be promised fails the start, with its fix: one with MaxDeliver, say,
// or with another filter than Config.
type Consumer struct {
	// Stream must exist, or be declared with [AsStream].
	Stream string
	// Name is the durable's. It is made if it is missing, at start and whenever
	// it vanishes later. It then resumes from its last ack floor.
	Name string
	// Workers is how many messages are handled at once. Zero means one.
	Workers int
	// Handle acks the message by returning nil. After an error or a panic the
	// message is retried; see [Permanent] and [RetryAfter]. The context ends at
	// Timeout or at the stop's work deadline, and not when the stop begins.
	Handle func(context.Context, *Message) error

	// Needs names fxhealth checks. The consumer takes messages only while all of
	// them are up, and a failure while one of them fails costs no attempt.
	Needs []string

	// Timeout replaces Options.HandlerTimeout. A handler that ignores it keeps
	// its worker and its message until it returns.
	Timeout time.Duration
	// MaxAttempts replaces Options.MaxAttempts.
	MaxAttempts int
	// RetryDelay and MaxRetryDelay replace the Options of those names.
	RetryDelay, MaxRetryDelay time.Duration

	// Config is what the durable is made with: its FilterSubject, say. Leave
	// its names, AckPolicy, MaxDeliver and BackOff unset. A zero MaxAckPending
	// means 100,000, or the server's limit if that is lower. Handle gets no
	// message outside the filter, even if the durable's is changed later.
	Config jetstream.ConsumerConfig
	// Update applies Config to an existing durable at start. Without it, the
	// durable keeps the settings that its operator gave it. A wider filter does
	// not reach back: the stored messages that it skips are counted and logged.
	Update bool
	// MustExist says never to make the durable. Its absence then fails the
	// start, or later the readiness check. If Config has no filter, and Update
	// is not set, the durable may have any.
	MustExist bool
}

func (c Consumer) withDefaults(o Options) Consumer {
	c.Workers = cmp.Or(c.Workers, 1)
	c.Timeout = cmp.Or(c.Timeout, o.HandlerTimeout)
	c.MaxAttempts = cmp.Or(c.MaxAttempts, o.MaxAttempts)
	c.RetryDelay = cmp.Or(c.RetryDelay, o.RetryDelay)
	c.MaxRetryDelay = cmp.Or(c.MaxRetryDelay, max(o.MaxRetryDelay, c.RetryDelay))
	return c
}

func (c Consumer) validate() error {
	errs := []error{
		subject.CheckName("Consumer.Stream", c.Stream),
		subject.CheckName("Consumer.Name", c.Name),
		notNegative("Consumer.Workers", c.Workers),
		notNegative("Consumer.RetryDelay", c.RetryDelay),
		notNegative("Consumer.MaxRetryDelay", c.MaxRetryDelay),
		settings.CheckUnits("Consumer", c),
	}
	refuse := func(wrong bool, why string) {
		if wrong {
			errs = append(errs, errors.New(why))
		}
	}
	refuse(c.Handle == nil, "Consumer.Handle is nil")
	refuse(cmp.Or(c.Config.Durable, c.Name) != c.Name || cmp.Or(c.Config.Name, c.Name) != c.Name, "Consumer.Config names another durable: set only Consumer.Name")
	refuse(c.Config.MaxDeliver > 0, "Consumer.Config.MaxDeliver drops messages without a dead letter: use Consumer.MaxAttempts")
	refuse(len(c.Config.BackOff) > 0, "Consumer.Config.BackOff does not apply to failed messages: use Consumer.RetryDelay")
	refuse(c.Config.AckPolicy != jetstream.AckExplicitPolicy, "Consumer.Config.AckPolicy can lose messages: leave it unset")
	refuse(c.Config.DeliverSubject != "", "Consumer.Config.DeliverSubject makes a push consumer: leave it unset")
	return errors.Join(errs...)
}
