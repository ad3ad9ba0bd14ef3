package letters

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// memoryStream has one subject, and drops a message whose ID it has seen.
type memoryStream struct {
	parts        []*jetstream.RawStreamMsg // nil where deleted
	ids          map[string]bool
	full         bool
	deleteErr    error // of a deletion that took place
	beforeDelete func()
}

func (s *memoryStream) Get(_ context.Context, sequence uint64, orLater ...jetstream.GetMsgOpt) (*jetstream.RawStreamMsg, error) {
	for _, part := range s.parts {
		if part != nil && (part.Sequence == sequence || part.Sequence > sequence && len(orLater) > 0) {
			return part, nil
		}
	}
	return nil, jetstream.ErrMsgNotFound
}

func (s *memoryStream) Put(_ context.Context, part *nats.Msg) error {
	if s.full {
		return errors.New("full")
	}
	if id := part.Header.Get(jetstream.MsgIDHeader); !s.ids[id] {
		s.ids[id] = true
		s.parts = append(s.parts, &jetstream.RawStreamMsg{Subject: part.Subject, Sequence: uint64(len(s.parts) + 1), Header: part.Header, Data: part.Data})
	}
	return nil
}

func (s *memoryStream) Delete(_ context.Context, sequence uint64) error {
	s.beforeDelete()
	s.parts[sequence-1] = nil
	return s.deleteErr
}

// only returns the stream's one letter, read whole.
func (s *memoryStream) only(t *testing.T) Letter {
	t.Helper()
	var all []Letter
	err := Scanner{Stream: s, End: uint64(len(s.parts))}.Each(t.Context(), &Cursor{Next: 1}, func(l Letter) (more bool, err error) {
		l, err = l.Read(t.Context())
		all = append(all, l)
		return true, err
	})
	if err != nil || len(all) != 1 {
		t.Fatalf("the stream has %d letters: %v", len(all), err)
	}
	return all[0]
}

// Its writer has then seen every part stored, and gives up the original.
func TestALetterThatIsFinishedWhileItIsDiscardedIsKept(t *testing.T) {
	const data = "an order that is split in two"
	for _, moment := range []string{"before the call", "before the deletion", "and the answer is lost", "and the stream fills"} {
		t.Run(moment, func(t *testing.T) {
			original := AppendOriginal(nil, &nats.Msg{Data: []byte(data)})
			parts := Message{Sequence: 7, Original: original, Cause: errors.New("declined")}.Split("DEAD_LETTERS.ORDERS.billing", "", 60)
			s := &memoryStream{ids: map[string]bool{}}
			_ = s.Put(t.Context(), parts[0])
			s.beforeDelete = func() {
				_ = s.Put(t.Context(), parts[1])
				s.full = moment == "and the stream fills"
			}
			if moment == "and the answer is lost" {
				s.deleteErr = context.DeadlineExceeded
			}
			half := s.only(t)
			if moment == "before the call" {
				s.beforeDelete()
			}

			err := half.Delete(t.Context())
			if s.full {
				if err == nil || errors.Is(err, ErrBusy) || !strings.Contains(err.Error(), "sequence 7") {
					t.Errorf("the loss gave %v", err)
				}
			} else if l := s.only(t); !errors.Is(err, ErrBusy) || l.State != Complete || string(l.Data) != data {
				t.Errorf("the letter is %s, with %q: %v", l.State, l.Data, err)
			}
		})
	}
}
