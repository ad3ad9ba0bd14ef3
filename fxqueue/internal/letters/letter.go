package letters

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
)

// Package fxqueue exports these errors, and documents them.
var (
	ErrNotFound = errors.New("there is no such letter")
	ErrBusy     = errors.New("the letter is being replayed, discarded or stored just now")
)

// Stream holds the parts of letters. Its errors are those of a [jetstream.Stream].
type Stream interface {
	Get(ctx context.Context, sequence uint64, options ...jetstream.GetMsgOpt) (*jetstream.RawStreamMsg, error)
	Put(ctx context.Context, part *nats.Msg) error
	Delete(ctx context.Context, sequence uint64) error
}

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

	// Header and Data are set only by Read.
	Header nats.Header
	Data   []byte

	stream   Stream
	storedOn string    // the subject of its parts
	parts    []partRef // in stream order
	seenTo   uint64    // no other part comes before this sequence
}

// IsSplit says whether the letter has several parts.
func (l Letter) IsSplit() bool { return len(l.parts) > 1 }

// Read returns the letter with its header and data. It reads every part afresh,
// so it also finds out if the letter has been deleted since the scan saw it.
func (l Letter) Read(ctx context.Context) (Letter, error) {
	parts := wholeCopy(l.parts)
	if parts == nil {
		parts = l.parts
	}
	// What is stored, unless it can be decoded.
	l.Data = nil
	for _, ref := range parts {
		part, err := fetch(ctx, l.stream, ref.Sequence, l.ID.Key)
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

// Delete removes all the parts of the letter. It leaves an incomplete one whose
// copy has gone on since the scan, and returns ErrBusy.
func (l Letter) Delete(ctx context.Context) error {
	if l.State == Incomplete {
		return l.deleteIncomplete(ctx)
	}
	return l.deleteParts(context.WithoutCancel(ctx)) // once begun, finish: half a letter is of no use
}

// deleteIncomplete may race with the letter's writer, which stores the last part,
// checks the first, and gives up the original. So it looks for a new part after
// the deletion too, and then puts back what it has deleted.
func (l Letter) deleteIncomplete(ctx context.Context) error {
	var copies []*nats.Msg
	for _, ref := range l.parts {
		if part, err := fetch(ctx, l.stream, ref.Sequence, l.ID.Key); err == nil {
			copies = append(copies, copyOf(part))
		} else if !errors.Is(err, ErrNotFound) {
			return err
		}
	}
	if err := l.checkNoLaterPart(ctx); err != nil {
		return err
	}
	ctx = context.WithoutCancel(ctx)
	deleteErr := l.deleteParts(ctx) // after which some parts may be gone too
	if err := l.checkNoLaterPart(ctx); !errors.Is(err, ErrBusy) {
		return cmp.Or(deleteErr, err)
	}
	for _, part := range copies {
		if err := l.stream.Put(ctx, part); err != nil {
			return fmt.Errorf("the letter's copy went on as it was discarded, and its parts could not be put back: "+
				"its message is sequence %d of stream %q: %w", l.Sequence, l.Stream, err)
		}
	}
	return ErrBusy
}

// copyOf leaves out the server's headers. It has a new ID, since the stream remembers the old.
func copyOf(part *jetstream.RawStreamMsg) *nats.Msg {
	header := nats.Header{jetstream.MsgIDHeader: {nuid.Next()}}
	for name, values := range part.Header {
		if !strings.HasPrefix(name, "Nats-") {
			header[name] = values
		}
	}
	return &nats.Msg{Subject: part.Subject, Header: header, Data: part.Data}
}

func (l Letter) checkNoLaterPart(ctx context.Context) error {
	for next := l.seenTo; ; {
		part, err := l.stream.Get(ctx, next, jetstream.WithGetMsgSubject(l.storedOn))
		switch {
		case errors.Is(err, jetstream.ErrMsgNotFound):
			return nil
		case err != nil:
			return err
		case letterKey(part) == l.ID.Key:
			return ErrBusy
		}
		next = part.Sequence + 1
	}
}

func (l Letter) deleteParts(ctx context.Context) error {
	for _, part := range l.parts {
		err := l.stream.Delete(ctx, part.Sequence)
		// nats.go gives the server's reason only as text. An earlier try, or another replica, may have deleted it.
		if errors.Is(err, jetstream.ErrMsgDeleteUnsuccessful) {
			if _, lookup := fetch(ctx, l.stream, part.Sequence, l.ID.Key); errors.Is(lookup, ErrNotFound) {
				continue
			}
		}
		if err != nil {
			return fmt.Errorf("deleting sequence %d of the dead-letter stream: %w", part.Sequence, err)
		}
	}
	return nil
}

// fetch returns the part at sequence, if it is one of the letter with that key.
func fetch(ctx context.Context, stream Stream, sequence, key uint64) (*jetstream.RawStreamMsg, error) {
	part, err := stream.Get(ctx, sequence)
	if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && letterKey(part) != key {
		return nil, ErrNotFound
	}
	return part, err
}
