package broker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/event"
)

// Publish stores one of the app's messages, which must have an ID so that a retry
// stores no second copy. Unlike [API.Store] it is traced, counted, and waited for by Close.
func (l *Link) Publish(ctx context.Context, msg *nats.Msg) (*jetstream.PubAck, error) {
	if err := l.admit(); err != nil {
		return nil, publishError(msg, err)
	}
	defer l.publishing.Add(-1)
	ctx, endSpan := l.config.TraceSend(ctx, msg)
	ack, err := l.store(ctx, msg)
	endSpan(err)
	if err != nil {
		l.publishFailed.Add(1)
	}
	return ack, publishError(msg, err)
}

// PublishAsync is Publish without the wait for the stream. It blocks, until ctx
// ends, only while MaxPendingPublishes messages are unconfirmed. The channel gets
// the outcome. Since nobody may read it, a failure is also logged, and fails a stop that it falls in.
func (l *Link) PublishAsync(ctx context.Context, msg *nats.Msg) (<-chan error, error) {
	if err := cmp.Or(l.dial(), ctx.Err()); err != nil {
		return nil, publishError(msg, err)
	}
	select {
	case l.asyncSlots <- struct{}{}:
	case <-ctx.Done():
		return nil, fmt.Errorf("fxqueue: %d publishes are pending, the limit of QUEUE_MAX_PENDING_PUBLISHES: %w", cap(l.asyncSlots), ctx.Err())
	}
	if err := l.admit(); err != nil {
		<-l.asyncSlots
		return nil, publishError(msg, err)
	}
	denied := make(chan *DeniedError, 1)
	stopWatching := l.OnDeniedPublish(msg.Subject, func(e *DeniedError) {
		select {
		case denied <- e:
		default:
		}
	})
	release := func() {
		stopWatching()
		l.publishing.Add(-1)
		<-l.asyncSlots
	}
	ctx, endSpan := l.config.TraceSend(ctx, msg)
	// The first try is sent from here, to keep the caller's order.
	var first jetstream.PubAckFuture
	err := errStarting
	if !l.unprepared.Load() {
		first, err = l.async.PublishMsgAsync(msg, jetstream.WithRetryAttempts(0))
	}
	if err != nil && !Transient(err) {
		endSpan(err)
		release()
		l.publishFailed.Add(1)
		return nil, publishError(msg, err)
	}
	outcome := make(chan error, 1)
	go func() { // awaited by Close, through l.publishing
		defer release()
		err := l.confirm(first, denied, msg)
		if endSpan(err); err != nil {
			l.reportLostPublish(ctx, msg, err)
		}
		outcome <- publishError(msg, err)
	}()
	return outcome, nil
}

// FailedPublishes counts the app's publishes that no stream confirmed.
func (l *Link) FailedPublishes() int64 { return l.publishFailed.Load() }

// admit counts a publish in, unless the link is closing. It counts first, so that
// Close waits for every publish that did not see it begin.
func (l *Link) admit() error {
	if l.publishing.Add(1); l.closing.Load() {
		l.publishing.Add(-1)
		l.publishFailed.Add(1)
		return fmt.Errorf("the app has stopped, so nothing was sent: %w", nats.ErrConnectionClosed)
	}
	return nil
}

// store is [API.Store] for the app's messages, which wait for Open.
func (l *Link) store(ctx context.Context, msg *nats.Msg) (*jetstream.PubAck, error) {
	return call(ctx, l.API(Policy{RetryFor: l.config.PublishTimeout, Insist: true}), func(ctx context.Context) (*jetstream.PubAck, error) {
		if l.unprepared.Load() {
			return nil, errStarting
		}
		return l.tryStore(ctx, msg)
	}, msg.Subject)
}

// publishError returns nil if err is.
func publishError(msg *nats.Msg, err error) error {
	if err == nil {
		return nil
	}
	err = fmt.Errorf("fxqueue: publishing to %q: %w", msg.Subject, ExplainFull(err))
	// A stream keeps these headers, so they come along when a received message's are copied.
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(msg.Header)), func(name string) bool { return !instruction.MatchString(name) })
	if len(names) > 0 && errors.As(err, new(*jetstream.APIError)) && !Transient(err) {
		return fmt.Errorf("%w: to forward a received message, delete %s from Outgoing.Header", err, strings.Join(names, ", "))
	}
	return err
}

// instruction matches the headers that a stream acts on, and may refuse a message for.
var instruction = regexp.MustCompile(`^Nats-(Expected-|Rollup|TTL|Incr|Batch-|Schedule)`)

// confirm waits for the first try, if it was sent, and retries if that failed.
func (l *Link) confirm(first jetstream.PubAckFuture, denied <-chan *DeniedError, msg *nats.Msg) error {
	ctx, cancel := context.WithTimeout(l.ctx, l.config.PublishTimeout)
	defer cancel()
	if first != nil {
		select {
		case <-first.Ok():
			return nil
		case err := <-first.Err():
			if !Transient(err) {
				return err
			}
		case err := <-denied:
			return err
		case <-ctx.Done():
		}
	}
	_, err := l.store(ctx, msg)
	return err
}

// reportLostPublish reports a failed publish that nobody may be waiting for.
func (l *Link) reportLostPublish(ctx context.Context, msg *nats.Msg, err error) {
	l.publishFailed.Add(1)
	if event.Fired(l.config.Stopping) {
		l.lostInStop.Add(1)
	}
	l.log.Error("an asynchronous publish failed",
		zap.String("subject", msg.Subject), zap.String("id", msg.Header.Get(jetstream.MsgIDHeader)), zap.Error(err), fxdrain.LogContext(ctx))
}

// Store returns once a stream has confirmed msg. A try that timed out may still
// have stored it, so msg needs an ID unless a second copy does no harm.
func (a API) Store(ctx context.Context, msg *nats.Msg) (*jetstream.PubAck, error) {
	return call(ctx, a, func(ctx context.Context) (*jetstream.PubAck, error) { return a.link.tryStore(ctx, msg) }, msg.Subject)
}

func (l *Link) tryStore(ctx context.Context, msg *nats.Msg) (*jetstream.PubAck, error) {
	ack, err := l.js.PublishMsg(ctx, msg, jetstream.WithRetryAttempts(0))
	// A stream without a leader is as silent as no stream at all.
	if errors.Is(err, jetstream.ErrNoStreamResponse) && l.noStreamTakes(ctx, msg.Subject) {
		err = fmt.Errorf("no stream takes this subject: %w", Explain(jetstream.ErrStreamNotFound))
	}
	return ack, err
}

// noStreamTakes says false if it cannot tell, as when the user may not list streams.
func (l *Link) noStreamTakes(ctx context.Context, subject string) bool {
	_, err := call(ctx, l.API(Policy{}), func(ctx context.Context) (string, error) {
		return l.js.StreamNameBySubject(ctx, subject)
	}, apiSubject("STREAM.NAMES"))
	return errors.Is(err, jetstream.ErrStreamNotFound)
}

// StoreInDomain is Store, and takes only the word of a stream in the domain, if that has a name.
// A publish crosses leaf connections, so another domain's stream may answer first.
func (a API) StoreInDomain(ctx context.Context, msg *nats.Msg, domain string) (*jetstream.PubAck, error) {
	if domain == "" {
		return a.Store(ctx, msg)
	}
	return call(ctx, a, func(ctx context.Context) (*jetstream.PubAck, error) {
		conn := a.link.conn
		answers, err := conn.SubscribeSync(conn.NewInbox() + ".letter")
		if err != nil {
			return nil, err
		}
		defer func() { _ = answers.Unsubscribe() }() // fails only on a closed connection
		if err := conn.PublishMsg(&nats.Msg{Subject: msg.Subject, Reply: answers.Subject, Header: msg.Header, Data: msg.Data}); err != nil {
			return nil, err
		}
		var refusal error // which does not say whose it is, so ours may yet come
		for {
			reply, err := answers.NextMsgWithContext(ctx)
			if err != nil {
				return nil, cmp.Or(refusal, err)
			}
			var answer struct {
				jetstream.PubAck
				Error *jetstream.APIError `json:"error"`
			}
			switch {
			case json.Unmarshal(reply.Data, &answer) != nil:
			case answer.Error != nil:
				refusal = answer.Error
			case answer.Domain == domain:
				return &answer.PubAck, nil
			}
		}
	}, msg.Subject)
}
