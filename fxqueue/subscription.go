package fxqueue

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// Subscription handles core NATS messages and requests, at most once: nothing
// is stored or retried, and what is sent while no replica listens is lost. Use a
// [Consumer] for work that must happen.
type Subscription struct {
	// Subject may hold wildcards.
	Subject string
	// Queue names the group of replicas that share the messages. If it is
	// empty, every replica gets each one.
	Queue string
	// Workers is how many messages are handled at once. Zero means one.
	Workers int
	// Handle returns the reply, which is sent if the message is a request. After
	// an error or a panic the requester gets an empty reply with the header
	// Nats-Service-Error-Code: 500, and the error is only logged. On a subject that
	// a stream stores nothing is sent, since the publisher waits for the stream's answer.
	Handle func(context.Context, *Message) ([]byte, error)

	// Timeout replaces Options.HandlerTimeout.
	Timeout time.Duration
	// MaxPending is how many messages may wait for a worker. Past that, or past
	// 64 MiB, they are dropped, counted and logged. Zero means 10,000.
	MaxPending int
}

func (s Subscription) withDefaults(o Options) Subscription {
	s.Workers = cmp.Or(s.Workers, 1)
	s.Timeout = cmp.Or(s.Timeout, o.HandlerTimeout)
	s.MaxPending = cmp.Or(s.MaxPending, 10_000)
	return s
}

func (s Subscription) validate() error {
	errs := []error{
		subject.Check(s.Subject, true),
		notNegative("Subscription.Workers", s.Workers),
		notNegative("Subscription.MaxPending", s.MaxPending),
		settings.CheckUnits("Subscription", s),
	}
	if strings.ContainsFunc(s.Queue, subject.Unprintable) {
		errs = append(errs, errors.New("Subscription.Queue has a space in it"))
	}
	if s.Handle == nil {
		errs = append(errs, errors.New("Subscription.Handle is nil"))
	}
	return errors.Join(errs...)
}
