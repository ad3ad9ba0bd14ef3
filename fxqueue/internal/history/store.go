package history

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

const (
	// maxAge is when a record expires. Most are deleted long before, as their message ends.
	maxAge = 7 * 24 * time.Hour
	// bytesIfRequired is the stream's size in an account that demands one: about 40,000 records.
	bytesIfRequired = 8 << 20
	// maxCalls keeps a wave of failures from flooding the server's API queue.
	maxCalls = 64
)

const makeRoom = "make room for the stream in the account and in its own limits"

func rightsFor(stream string) string {
	return fmt.Sprintf("let the user publish to %s.> and to $JS.API.STREAM.{INFO,CREATE,MSG.GET,MSG.DELETE}.%[1]s", stream)
}

var errUnusable = errors.New(`it cannot be used just now: the log says why, under "no history of messages can be kept"`)

// store keeps records in their stream, one on each subject. It logs its own faults.
// After one that every message would meet, it takes the stream to be unusable:
// its methods then fail at once, until maintain has opened it again.
type store struct {
	config Config
	once   broker.API
	// patient waits out a broken link, during which nothing could be retried or acked anyway.
	patient broker.API

	opened chan struct{} // closed once the first try to open the stream is over
	missed chan struct{} // tells maintain that a call found no usable stream
	calls  chan struct{} // holds a value for each call in progress

	source   string                           // the stream whose replica count it copies; set before opened is closed
	stream   atomic.Pointer[jetstream.Stream] // nil while unusable
	reported sync.Map                         // the kinds of fault that have been logged
}

func newStore(link *broker.Link, config Config) *store {
	return &store{
		config: config, once: link.API(broker.Policy{}), patient: link.API(broker.Policy{RetryFor: config.Timeout, OutlastOutages: true}),
		opened: make(chan struct{}), missed: make(chan struct{}, 1), calls: make(chan struct{}, maxCalls),
	}
}

// maintain opens the stream, and tries again after a fault if messages need it, until ctx ends.
func (s *store) maintain(ctx context.Context, source string) {
	s.source = source
	open := func() {
		if _, err := s.open(ctx); err != nil && ctx.Err() == nil {
			s.report(err)
		}
	}
	open()
	close(s.opened)
	for wait.For(ctx, s.missed) && wait.Sleep(ctx, s.config.Timers.Reopen) {
		if s.stream.Load() == nil {
			open()
		}
	}
}

// SideStream describes the history's stream. The letters package keeps its notes on replays there too.
func SideStream(name string) broker.SideStream {
	return broker.SideStream{BytesIfRequired: bytesIfRequired, Config: jetstream.StreamConfig{
		Name: name, Subjects: []string{name + ".>"}, MaxMsgsPerSubject: 1, MaxAge: maxAge,
		// A full stream must refuse records. If it dropped old ones, their messages would be retried for ever.
		Discard: jetstream.DiscardNew,
	}}
}

func (s *store) open(ctx context.Context) (jetstream.Stream, error) {
	side := SideStream(s.config.Stream)
	side.Source = s.source
	stream, err := s.patient.EnsureSide(ctx, side)
	if err != nil {
		return nil, err
	}
	if err := checkKeeps(stream); err != nil {
		return nil, err
	}
	s.stream.Store(&stream)
	return stream, nil
}

// checkKeeps refuses a stream that an operator has made in a way that would drop what we store.
func checkKeeps(stream jetstream.Stream) error {
	if has := stream.CachedInfo().Config; has.Retention != jetstream.LimitsPolicy || has.NoAck || !subject.MatchesAny(has.Subjects, has.Name+".*.*.*.*") {
		return fmt.Errorf("the stream would not keep records: give it limits retention and the subject %q, and unset NoAck", has.Name+".>")
	}
	return nil
}

// read returns the record on a subject, which is zero if there is none.
func (s *store) read(ctx context.Context, subject string) (found record, ok bool) {
	ok = s.use(ctx, func(api broker.API, stream jetstream.Stream) error {
		msg, err := last(ctx, api, stream, subject)
		if err == nil {
			found, err = decodeRecord(msg)
		}
		return err
	}) == nil
	return found, ok
}

// write stores r in place of held, unless overtaken says that what it finds instead is a successor's. It returns r as stored.
func (s *store) write(ctx context.Context, subject string, r record, held uint64, overtaken func(version) bool) (record, error) {
	msg := r.encode(subject)
	r.delivery = r.Delivery
	err := s.use(ctx, func(api broker.API, stream jetstream.Stream) (err error) {
		r.sequence, err = replace(ctx, api, stream, msg, held, func(stored *jetstream.RawStreamMsg) error {
			found, err := decodeRecord(stored)
			if overtaken(found.version) {
				return ErrLost
			}
			r.hasProgress = r.hasProgress || found.hasProgress
			*msg = *r.encode(subject)
			return err
		})
		return err
	})
	return r, err
}

// remove deletes a record if it can. A failure here leaves the stream usable.
func (s *store) remove(ctx context.Context, sequence uint64) {
	stream := s.stream.Load()
	if stream == nil || !s.acquire(ctx) {
		return
	}
	defer func() { <-s.calls }()
	if err := s.once.DeleteMsg(ctx, *stream, sequence); broker.IsDenied(err) && s.firstOfKind("delete") {
		s.config.Log.Warn("the history keeps the records of finished messages until they expire", zap.String("history", s.config.Stream), zap.Error(err))
	}
}

// mayHaveExpired says whether a record of a message stored at that time could be gone by age.
func (s *store) mayHaveExpired(stored time.Time) bool {
	stream := s.stream.Load()
	if stream == nil {
		return false
	}
	age := (*stream).CachedInfo().Config.MaxAge
	return age > 0 && time.Since(stored) > age
}

// use runs a read or a write, and makes the stream again if it has vanished.
func (s *store) use(ctx context.Context, request func(broker.API, jetstream.Stream) error) error {
	if s.config.Disabled || !s.acquire(ctx) {
		return errUnusable
	}
	defer func() { <-s.calls }()
	known := s.stream.Load()
	if known == nil {
		wait.Signal(s.missed)
		return errUnusable
	}
	err, cannotOpen := request(s.once, *known), false
	if broker.Transient(err) || errors.Is(err, jetstream.ErrStreamNotFound) {
		// The stream may have been deleted, or have no leader just now.
		var stream jetstream.Stream
		if stream, err = s.open(ctx); err == nil {
			err = request(s.patient, stream)
		}
		cannotOpen = stream == nil
	}
	if err == nil || errors.Is(err, ErrLost) || ctx.Err() != nil {
		return err
	}
	// A refusal by a full stream comes at once, and deletions can still make
	// room. Other faults would cost every message a timeout or a denial.
	if broker.Transient(err) || broker.IsDenied(err) || cannotOpen {
		s.stream.Store(nil)
	}
	s.report(err)
	return err
}

// acquire waits for the first opening, and then for one of the places in calls.
func (s *store) acquire(ctx context.Context) bool {
	if !wait.For(ctx, s.opened) {
		return false
	}
	select {
	case s.calls <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// report logs each kind of fault once.
func (s *store) report(err error) {
	kind, fix := err.Error(), "mend the stream"
	api, refused := errors.AsType[*jetstream.APIError](err)
	switch {
	case broker.IsDenied(err):
		kind, fix = "denied", rightsFor(s.config.Stream)
	case broker.Transient(err):
		kind = "silent"
	case refused:
		kind, fix = fmt.Sprint(api.ErrorCode), makeRoom
	}
	if s.firstOfKind(kind) {
		s.config.Log.Warn("no history of messages can be kept: until it can, every delivery counts as an attempt and no crash is traced to its message",
			zap.String("history", s.config.Stream), zap.String("fix", fix+", or set QUEUE_DISABLE_HISTORY"), zap.Error(err))
	}
}

func (s *store) firstOfKind(kind string) bool {
	_, repeat := s.reported.LoadOrStore(kind, true)
	return !repeat
}
