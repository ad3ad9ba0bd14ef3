package letters

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
)

const (
	// minPartSize leaves room for our headers beside half of a part.
	minPartSize = 1024
	// bytesIfRequired is the stream's size in an account that demands one.
	bytesIfRequired = 256 << 20
)

// Config describes a Store.
type Config struct {
	// Stream names the dead-letter stream, and is the first token of its subjects.
	Stream string
	// Domain is the JetStream domain that the app was given, if any.
	Domain string
	// Timeout bounds the storing of one letter, and each call of a scan.
	Timeout time.Duration
	// History describes the stream that keeps the notes on replays. It is nil if the app has none.
	History *broker.SideStream
	Log     *zap.Logger
	Timers  Timers
}

// Timers are the package's fixed waits. Only tests change them.
type Timers struct {
	// Write bounds the storing of a letter whatever Config.Timeout is, so that other apps can count on it.
	Write time.Duration
	// Lease is how long a claim on a letter lasts, and Renew how often its holder renews it.
	Lease, Renew time.Duration
	// Busy is how often a bulk replay asks for a letter that another call has.
	Busy time.Duration
}

// DefaultTimers returns the timers of a real app.
func DefaultTimers() Timers {
	return Timers{Write: time.Minute, Lease: 30 * time.Second, Renew: 10 * time.Second, Busy: 100 * time.Millisecond}
}

// Store keeps the dead letters of all consumers in one stream. Writing needs only
// the right to publish to the letters' subject. With more rights, the store also
// makes the stream and checks what it wrote. It is safe for concurrent use.
type Store struct {
	link   *broker.Link
	config Config

	// once is for warnings and metrics. optional is for checks that a letter can do without,
	// and so are skipped after a denial. required is for writes, and for an operator's calls.
	once, optional, required broker.API

	prepared       sync.Once
	census         census
	taken          sync.Map // the keys of the letters that calls in this process have
	warnedOfNotes  atomic.Bool
	reportedDomain atomic.Pointer[string] // nil until the stream has been asked
}

// NewStore returns a store that has not yet spoken to the server.
func NewStore(link *broker.Link, config Config) *Store {
	return &Store{
		link: link, config: config, once: link.API(broker.Policy{}),
		optional: link.API(broker.Policy{RetryFor: config.Timeout}), required: link.API(broker.Policy{RetryFor: config.Timeout, Insist: true}),
	}
}

// subject is that of a consumer's letters. An empty name stands for any.
func (s *Store) subject(stream, consumer string) string {
	return s.config.Stream + "." + cmp.Or(stream, "*") + "." + cmp.Or(consumer, "*")
}

// Prepare makes the stream before it is needed for the stream source,
// and warns of what would keep letters from being stored. Only the first call does anything.
func (s *Store) Prepare(ctx context.Context, source string) {
	s.prepared.Do(func() {
		switch stream, err := s.ensure(ctx, s.once, source); {
		case mayNotLook(err):
			s.config.Log.Info("the dead-letter stream is neither checked nor made, so it has to exist", zap.String("stream", s.config.Stream), zap.Error(err))
		case err != nil:
			s.config.Log.Warn("could not prepare the dead-letter stream; messages that fail for good are retried until it is there", zap.Error(s.explain(err)))
		default:
			// Letters that use up the account make every publish fail. A stream with MaxBytes has its share set aside.
			if config := stream.CachedInfo().Config; config.MaxBytes <= 0 && s.link.AccountLimit(ctx, config) > 0 {
				s.config.Log.Warn("the account's storage is limited and the dead-letter stream's is not: give the stream MaxBytes", zap.String("stream", config.Name))
			}
		}
	})
}

func (s *Store) ensure(ctx context.Context, api broker.API, source string) (jetstream.Stream, error) {
	name := s.config.Stream
	stream, err := api.EnsureSide(ctx, broker.SideStream{Source: source, BytesIfRequired: bytesIfRequired, Config: jetstream.StreamConfig{
		Name: name, Subjects: []string{name + ".>"}, Discard: jetstream.DiscardNew,
	}})
	if err == nil && stream.CachedInfo().Config.Retention == jetstream.InterestPolicy && stream.CachedInfo().State.Consumers == 0 {
		return nil, errors.New("it has interest retention and no consumer, so it would confirm a letter and drop it: make it again with limits retention")
	}
	return stream, err
}

// mayNotLook says whether err only keeps us from seeing the stream, so that a publish may still work.
func mayNotLook(err error) bool { return broker.IsDenied(err) && !errors.Is(err, broker.ErrMissing) }

// Put returns nil once the whole of m is stored as a dead letter. It may be
// called again for the same message, and then stores no second letter.
func (s *Store) Put(ctx context.Context, m Message) error {
	ctx, cancel := context.WithTimeout(ctx, min(s.config.Timeout, s.config.Timers.Write))
	defer cancel()
	// A user who may not look at the stream gets none, and publishes without knowing its limits.
	stream, err := s.ensure(ctx, s.optional, m.Stream)
	if err != nil && !mayNotLook(err) {
		return s.explain(err)
	}
	domain, maxSize := s.config.Domain, int(s.link.Conn().MaxPayload())
	if stream != nil {
		if domain, err = s.domain(ctx); err != nil {
			return err
		}
		if own := int(stream.CachedInfo().Config.MaxMsgSize); own > 0 {
			maxSize = min(maxSize, own)
		}
	}
	for {
		err = s.putParts(ctx, stream, m.Split(s.subject(m.Stream, m.Consumer), domain, maxSize))
		if maxSize = min(maxSize/2, len(m.Original)); !broker.HasCode(err, broker.CodeMessageTooLarge) || maxSize < minPartSize {
			return s.explain(err)
		}
	}
}

// putParts stores a letter's parts in order. stream is nil if the user may not look at it.
func (s *Store) putParts(ctx context.Context, stream jetstream.Stream, parts []*nats.Msg) error {
	var oldest uint64
	for _, part := range parts {
		sequence, err := s.putPart(ctx, stream, part)
		if err != nil {
			return err
		}
		oldest = min(cmp.Or(oldest, sequence), sequence)
	}
	if len(parts) == 1 {
		return nil
	}
	// Later parts can push the first out of a full stream, and an operator can
	// purge it. The caller is about to give up the original.
	switch err := s.confirmStored(ctx, stream, oldest); {
	case errors.Is(err, jetstream.ErrMsgNotFound):
		return errors.New("the letter's first part was removed before its last was stored: raise the stream's limits")
	case errors.Is(err, nats.ErrPermissionViolation):
		return nil
	default:
		return err
	}
}

// putPart stores one part. It does not take "duplicate" for "stored": a stream
// remembers the IDs of messages that have since been purged or deleted.
func (s *Store) putPart(ctx context.Context, stream jetstream.Stream, part *nats.Msg) (sequence uint64, err error) {
	ack, err := s.publish(ctx, part)
	if err == nil && ack.Duplicate {
		// If we may not look, a second copy is safer than none.
		if err = s.confirmStored(ctx, stream, ack.Sequence); errors.Is(err, jetstream.ErrMsgNotFound) || errors.Is(err, nats.ErrPermissionViolation) {
			part.Header.Set(jetstream.MsgIDHeader, nuid.Next())
			ack, err = s.publish(ctx, part)
		}
	}
	if err != nil {
		return 0, err
	}
	return ack.Sequence, nil
}

// confirmStored returns nil if the stream has a message at sequence, and nats.ErrPermissionViolation if we may not look.
func (s *Store) confirmStored(ctx context.Context, stream jetstream.Stream, sequence uint64) error {
	if stream == nil {
		return nats.ErrPermissionViolation
	}
	_, err := s.optional.GetMsg(ctx, stream, sequence)
	return err
}

func (s *Store) publish(ctx context.Context, part *nats.Msg) (*jetstream.PubAck, error) {
	ack, err := s.required.StoreInDomain(ctx, part, part.Header.Get(headerDomain))
	if err != nil {
		s.reportedDomain.Store(nil) // it may have been renamed
	}
	return ack, err
}

// domain is the JetStream domain of the dead-letter stream, if it has a name.
func (s *Store) domain(ctx context.Context) (string, error) {
	if s.config.Domain != "" {
		return s.config.Domain, nil
	}
	if known := s.reportedDomain.Load(); known != nil {
		return *known, nil
	}
	domain, err := s.required.StreamDomain(ctx, s.config.Stream)
	if err != nil {
		return "", fmt.Errorf("finding the stream's domain: %w", err)
	}
	s.reportedDomain.Store(&domain)
	return domain, nil
}

// explain adds the fix to an error of making the stream or storing a letter.
func (s *Store) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case broker.HasCode(err, broker.CodeTooManyStreams):
		err = fmt.Errorf("%w: raise the account's limit on streams", err)
	case broker.HasCode(err, broker.CodeStoreFailed):
		err = fmt.Errorf("%w: replay or discard dead letters, or raise the stream's limits", err)
	case errors.Is(err, broker.ErrMissing):
		return err // which names the stream
	}
	return fmt.Errorf("stream %q: %w", s.config.Stream, broker.ExplainFull(err))
}
