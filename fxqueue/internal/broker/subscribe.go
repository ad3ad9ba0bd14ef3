package broker

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// Subscribe returns once the server knows of a core subscription. It is for the start.
func (l *Link) Subscribe(ctx context.Context, pattern, queue string, receive nats.MsgHandler) (*nats.Subscription, error) {
	l.subscribing.Lock()
	defer l.subscribing.Unlock()
	// The refusal of a subscription past the limit names no subject. It comes before the
	// ping's answer, and stays the last error however long ago it came.
	refused := func() bool { return errors.Is(l.conn.LastError(), nats.ErrMaxSubscriptionsExceeded) }
	stale := refused() && l.hasRoom(ctx)
	sub, err := l.conn.QueueSubscribe(pattern, queue, receive)
	if err == nil {
		err = l.StartAPI().Ping(ctx)
	}
	if err == nil && !stale && refused() {
		err = fmt.Errorf("%w: raise max_subscriptions of the server or the account, or the user's limit", nats.ErrMaxSubscriptionsExceeded)
	}
	return sub, err
}

// hasRoom tries whether the server takes one more subscription, with a request to itself. That
// brings the request, or with NoEcho "no responders", or else a denial that replaces the last error.
func (l *Link) hasRoom(ctx context.Context) bool {
	probe, err := l.conn.SubscribeSync(l.conn.NewInbox())
	if err != nil {
		return false
	}
	defer func() { _ = probe.Unsubscribe() }()                  // fails only on a closed connection
	_ = l.OnDeniedPublish(probe.Subject, func(*DeniedError) {}) // keeps it out of the log
	if l.conn.PublishRequest(probe.Subject, probe.Subject, nil) != nil || l.StartAPI().Ping(ctx) != nil {
		return false
	}
	arrived, _, _ := probe.Pending()
	return arrived > 0
}

// Overlap knows which of a subscription's messages a stream will answer. A publish to
// a stream is a request, and its sender takes the first reply, whoever that is from.
type Overlap struct {
	link     *Link
	subjects atomic.Pointer[[]string] // of the streams that answered the last look
	unsure   atomic.Bool              // the last message with an ID was left unanswered on a guess
}

// WatchOverlap looks for the streams that share subjects with pattern, now and until the link closes.
func (l *Link) WatchOverlap(ctx context.Context, pattern string) *Overlap {
	o := &Overlap{link: l}
	o.subjects.Store(new([]string))
	look := func(ctx context.Context) {
		if subjects, err := l.answeredSubjects(ctx, pattern); !Transient(err) {
			o.subjects.Store(&subjects)
		}
	}
	look(ctx)
	l.Go(func(ctx context.Context) {
		for wait.Sleep(ctx, l.config.Timers.WatchStreams) {
			look(ctx)
		}
	})
	return o
}

// StreamAnswers says whether the reply to msg must be left to a stream. A message with an
// ID is most likely a publish, so for that it asks afresh, and says true if it cannot tell.
func (o *Overlap) StreamAnswers(ctx context.Context, msg *nats.Msg) bool {
	if known := subject.MatchesAny(*o.subjects.Load(), msg.Subject); known || msg.Header.Get(jetstream.MsgIDHeader) == "" {
		return known
	}
	subjects, err := o.link.answeredSubjects(ctx, msg.Subject)
	noJetStream := errors.Is(err, nats.ErrNoResponders) || errors.Is(err, jetstream.ErrJetStreamNotEnabledForAccount)
	unsure := len(subjects) == 0 && err != nil && !noJetStream
	if was := o.unsure.Swap(unsure); unsure && !was {
		o.link.log.Warn("requests with a Nats-Msg-Id get no reply, since the subscription cannot tell whether a stream answers them",
			zap.String("subject", msg.Subject), zap.Error(err))
	}
	return len(subjects) > 0 || unsure
}

// answeredSubjects returns the subjects of the streams that overlap pattern, and confirm what they store.
func (l *Link) answeredSubjects(ctx context.Context, pattern string) (subjects []string, err error) {
	api := l.API(Policy{})
	names, err := call(ctx, api, func(ctx context.Context) (names []string, err error) {
		list := l.js.StreamNames(ctx, jetstream.WithStreamListSubject(pattern))
		for name := range list.Name() {
			names = append(names, name)
		}
		return names, list.Err()
	}, apiSubject("STREAM.NAMES"))
	for _, name := range names {
		if stream, infoErr := api.Stream(ctx, name); infoErr != nil {
			err = errors.Join(err, infoErr)
		} else if config := stream.CachedInfo().Config; !config.NoAck {
			subjects = append(subjects, config.Subjects...)
		}
	}
	return subjects, err
}
