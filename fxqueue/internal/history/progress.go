package history

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
)

// A checkpoint is stored as it is, with these headers. The package's comment describes the format.
const (
	headerFormat   = "Fxgrace-Format"
	headerDelivery = "Fxgrace-Delivery"
	progressFormat = "1"
)

var errProgressFormat = errors.New("the stored progress is damaged, or has a format that this version does not read")

// checkpoint is the stored progress of one message. The zero value stands for none.
type checkpoint struct {
	version
	data []byte
}

func decodeCheckpoint(msg *jetstream.RawStreamMsg) (checkpoint, error) {
	if msg == nil {
		return checkpoint{}, nil
	}
	delivery, err := strconv.Atoi(msg.Header.Get(headerDelivery))
	if err != nil || msg.Header.Get(headerFormat) != progressFormat {
		return checkpoint{}, errProgressFormat
	}
	return checkpoint{version{msg.Sequence, delivery, msg.Time}, msg.Data}, nil
}

// progressStore keeps checkpoints, one on each subject. They have a stream of their own
// because records expire and a job's progress must not. The first checkpoint makes that
// stream. Unlike the store of records, it returns its faults, since a handler must know.
type progressStore struct {
	name        string
	once, retry broker.API
	stream      atomic.Pointer[jetstream.Stream] // nil until it has been found
}

func newProgressStore(link *broker.Link, config Config) *progressStore {
	return &progressStore{name: config.ProgressStream, once: link.API(broker.Policy{}), retry: link.API(broker.Policy{RetryFor: config.Timeout})}
}

// read makes one try, since it holds up a worker. A stream that is missing has no progress.
func (s *progressStore) read(ctx context.Context, subject string) (checkpoint, error) {
	stream, err := s.once.Stream(ctx, s.name)
	var msg *jetstream.RawStreamMsg
	if err == nil {
		msg, err = last(ctx, s.once, stream, subject)
	}
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return checkpoint{}, nil
	} else if err != nil {
		return checkpoint{}, s.explain(err)
	}
	return decodeCheckpoint(msg)
}

// write stores next in place of held, unless overtaken says that what it finds instead is a successor's.
func (s *progressStore) write(ctx context.Context, source, subject string, next checkpoint, held uint64, overtaken func(version) bool) (uint64, error) {
	msg := &nats.Msg{Subject: subject, Data: next.data, Header: nats.Header{headerFormat: {progressFormat}, headerDelivery: {strconv.Itoa(next.delivery)}}}
	try := func() (uint64, error) {
		stream, err := s.open(ctx, source)
		if err != nil {
			return 0, err
		}
		return replace(ctx, s.retry, stream, msg, held, func(stored *jetstream.RawStreamMsg) error {
			found, err := decodeCheckpoint(stored)
			if stored == nil && held != 0 || overtaken(found.version) { // it is gone once the successor has finished
				return ErrLost
			}
			return err
		})
	}
	sequence, err := try()
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		s.stream.Store(nil)
		held = 0
		sequence, err = try()
	}
	return sequence, s.explain(err)
}

func (s *progressStore) open(ctx context.Context, source string) (jetstream.Stream, error) {
	if known := s.stream.Load(); known != nil {
		return *known, nil
	}
	stream, err := s.retry.EnsureSide(ctx, broker.SideStream{Source: source, BytesIfRequired: bytesIfRequired, Config: jetstream.StreamConfig{
		Name: s.name, Subjects: []string{s.name + ".>"}, MaxMsgsPerSubject: 1, Discard: jetstream.DiscardNew,
	}})
	if err == nil {
		err = checkKeeps(stream)
	}
	if err != nil {
		return nil, err
	}
	s.stream.Store(&stream)
	return stream, nil
}

// remove deletes the checkpoint on a subject, whoever wrote it. What it cannot delete is left to sweep.
func (s *progressStore) remove(ctx context.Context, subject string) {
	stream, err := s.once.Stream(ctx, s.name)
	if err != nil {
		return
	}
	if msg, _ := last(ctx, s.once, stream, subject); msg != nil {
		_ = s.once.DeleteMsg(ctx, stream, msg.Sequence)
	}
}

// sweep deletes the checkpoints of a durable's messages that ended without remove: the
// process died just then, or their stream dropped them. What it cannot delete waits for the next.
func (s *progressStore) sweep(ctx context.Context, durable *jetstream.ConsumerInfo) {
	prefix := s.name + "." + durable.Stream + "." + durable.Name + "."
	_, info, err := s.once.Contents(ctx, s.name, prefix+"*.*", false)
	if err != nil {
		return
	}
	for subject := range info.State.Subjects {
		var sequence uint64
		var stored int64
		_, err := fmt.Sscanf(strings.TrimPrefix(subject, prefix), "%d.%d", &sequence, &stored)
		// A message that is newer than the look may be of a new stream, whose sequences start again.
		if err == nil && sequence <= durable.AckFloor.Stream && time.Unix(0, stored).Before(durable.TimeStamp) {
			s.remove(ctx, subject)
		}
	}
}

// explain names the stream, and adds the fix.
func (s *progressStore) explain(err error) error {
	_, refused := errors.AsType[*jetstream.APIError](err)
	switch {
	case err == nil, errors.Is(err, ErrLost):
		return err
	case broker.IsDenied(err):
		err = fmt.Errorf("%w: %s", err, rightsFor(s.name))
	case refused && !broker.Transient(err):
		err = fmt.Errorf("%w: %s", err, makeRoom)
	}
	return fmt.Errorf("stream %q: %w", s.name, err)
}
