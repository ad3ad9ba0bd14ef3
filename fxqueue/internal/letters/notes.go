package letters

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
)

// noteFormat is the version of a note. Fields may be added; any other change needs a new version.
const noteFormat = 1

// note is what replicas tell each other about a replay. Letters never change, and their
// stream may be full, so notes are kept in the history's stream, one on each subject:
//
//	<history>._replay.<stream>.<consumer>.<the letter's key>  Holder and Error
//	<history>._replay.<stream>.<consumer>.resume              Next
type note struct {
	Format int    `json:"format"`
	Holder string `json:"holder,omitempty"` // the claim of the call that is running the letter
	Error  string `json:"error,omitempty"`  // of its last replay
	Next   uint64 `json:"next,omitempty"`   // the sequence at which a bulk replay goes on
}

// storedNote is a note and its place in the stream. The zero value is no note.
type storedNote struct {
	note
	sequence uint64
	written  time.Time // by the server's clock
}

// notes is one call's access to the notes. Without a stream it finds none and keeps none.
type notes struct {
	store  *Store
	api    broker.API
	stream jetstream.Stream
}

func (n notes) subject(stream, consumer, name string) string {
	if n.stream == nil {
		return ""
	}
	return fmt.Sprintf("%s._replay.%s.%s.%s", n.stream.CachedInfo().Config.Name, stream, consumer, name)
}

func (n notes) subjectOf(l Letter) string {
	return n.subject(l.Stream, l.Consumer, fmt.Sprintf("%016x", l.ID.Key))
}

func (n notes) read(ctx context.Context, subject string) (found storedNote, err error) {
	if n.stream == nil {
		return found, nil
	}
	msg, err := n.api.LastMsg(ctx, n.stream, subject)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return found, nil
	} else if err != nil {
		return found, err
	}
	if json.Unmarshal(msg.Data, &found.note) != nil || found.Format != noteFormat {
		found.note = note{Holder: "unknown"} // which is safe: it holds the letter for one lease
	}
	found.sequence, found.written = msg.Sequence, msg.Time
	return found, nil
}

// replace writes a note in place of the one at sequence, and returns ErrBusy if another has come between.
func (n notes) replace(ctx context.Context, subject string, sequence uint64, with note) (storedNote, error) {
	if n.stream == nil {
		return storedNote{}, nil
	}
	with.Format = noteFormat
	data, _ := json.Marshal(with) // strings and numbers always encode
	domain, err := n.store.domain(ctx)
	if err != nil {
		return storedNote{}, err
	}
	ack, err := n.api.StoreInDomain(ctx, &nats.Msg{Subject: subject, Data: data, Header: nats.Header{jetstream.ExpectedLastSubjSeqHeader: {fmt.Sprint(sequence)}}}, domain)
	if err == nil {
		return storedNote{note: with, sequence: ack.Sequence}, nil
	} else if !broker.IsConflict(err) {
		return storedNote{}, err
	}
	// The other may be our own first try, whose answer was lost.
	found, err := n.read(ctx, subject)
	if err == nil && found.note != with {
		return storedNote{}, ErrBusy
	}
	return found, err
}

// leave replaces a note, or deletes it if there is nothing to say. It is for the
// end of a call, and a failure is of little account, since claims and notes expire.
func (n notes) leave(ctx context.Context, subject string, sequence uint64, with note) {
	if ctx = context.WithoutCancel(ctx); with != (note{}) {
		_, _ = n.replace(ctx, subject, sequence, with)
	} else if sequence > 0 {
		_ = n.api.DeleteMsg(ctx, n.stream, sequence)
	}
}

// showLatestErrors gives each letter the error of its last replay, as far as the history answers.
func (s *Store) showLatestErrors(ctx context.Context, letters []Letter) {
	if s.config.History == nil || len(letters) == 0 {
		return
	}
	stream, err := s.once.Stream(ctx, s.config.History.Config.Name)
	if err != nil || stream.CachedInfo().State.Msgs == 0 {
		return
	}
	n := notes{s, s.once, stream}
	for i, l := range letters {
		found, err := n.read(ctx, n.subjectOf(l))
		if err != nil {
			return
		}
		if found.Error != "" {
			letters[i].Error = found.Error
		}
	}
}
