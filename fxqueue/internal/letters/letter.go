package letters

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
)

// Package fxqueue exports these errors, and documents them.
var (
	ErrNotFound = errors.New("there is no such letter")
	ErrBusy     = errors.New("the letter is being replayed, discarded or stored just now")
)

// State says whether a letter can be replayed.
type State string

// The values of fxqueue.LetterState.
const (
	Complete   State = "complete"
	Incomplete State = "incomplete"
	Unreadable State = "unreadable"
	Foreign    State = "foreign"
)

// incompleteProblem is the Problem of an incomplete letter.
const incompleteProblem = "the letter lacks some of its parts: its copy stopped halfway, and the message is still in its own stream, or a part was removed"

// Letter is what fxqueue.Letter shows, and the place of each of its parts.
type Letter struct {
	ID    ID
	State State

	Problem, Stream, Consumer, Subject, Error string
	Time, Published                           time.Time
	Attempts                                  int
	Sequence                                  uint64

	// Header and Data are set only by Store.Get.
	Header nats.Header
	Data   []byte

	scanner  scanner
	parts    []partRef     // in stream order
	writable time.Duration // how much longer an incomplete letter may yet be finished
}

// read returns the letter with its header and data. It reads every part afresh,
// so it also finds out if the letter has been deleted since the scan saw it.
func (l Letter) read(ctx context.Context) (Letter, error) {
	parts := wholeCopy(l.parts)
	if parts == nil {
		parts = l.parts
	}
	// What is stored, unless it can be decoded.
	l.Data = nil
	for _, ref := range parts {
		part, err := l.scanner.fetch(ctx, ref.Sequence, l.ID.Key)
		if err != nil {
			return l, err
		}
		l.Header, l.Data = part.Header, append(l.Data, part.Data...)
	}
	switch header, data, err := parseOriginal(l.Data); {
	case err == nil && l.State != Unreadable:
		l.Header, l.Data = header, data
	case l.State == Complete:
		l.State, l.Problem = Unreadable, err.Error()
	}
	return l, nil
}

// delete removes all the parts of the letter. Once begun it finishes: half a letter is of no use.
func (l Letter) delete(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	for _, part := range l.parts {
		err := l.scanner.api.DeleteMsg(ctx, l.scanner.stream, part.Sequence)
		// nats.go gives the server's reason only as text. An earlier try, or another replica, may have deleted it.
		if errors.Is(err, jetstream.ErrMsgDeleteUnsuccessful) {
			if _, lookup := l.scanner.fetch(ctx, part.Sequence, l.ID.Key); errors.Is(lookup, ErrNotFound) {
				continue
			}
		}
		if err != nil {
			return fmt.Errorf("deleting sequence %d of the dead-letter stream: %w", part.Sequence, err)
		}
	}
	return nil
}

// fields names the letter in a log record.
func (l Letter) fields() []zap.Field {
	return []zap.Field{
		zap.String("stream", l.Stream), zap.String("consumer", l.Consumer), zap.String("letter", l.ID.String()),
		zap.String("subject", l.Subject), zap.Uint64("sequence", l.Sequence),
	}
}
