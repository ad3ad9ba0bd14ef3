package letters

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
)

// Scanner finds letters by reading a stream in order, one part at a time.
type Scanner struct {
	Stream Stream
	// End is the last sequence to read, so that new letters cannot keep a scan going.
	End uint64
	// Domain is the stream's JetStream domain. Letters that name another are foreign.
	Domain string
}

// Visitor is given each letter of a scan.
type Visitor func(Letter) (more bool, err error)

// Each visits the letters after the cursor, and moves the cursor past each before
// its visit. A letter comes when its last part does. Only the end of the stream
// shows that a letter is incomplete, so those come last.
func (s Scanner) Each(ctx context.Context, c *Cursor, visit Visitor) error {
	if c.Open == nil {
		c.Open = map[uint64][]partRef{}
	}
	for c.Next <= s.End {
		part, err := s.Stream.Get(ctx, c.Next, jetstream.WithGetMsgSubject(c.Subject))
		if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && part.Sequence > s.End {
			c.Next = s.End + 1
			break
		} else if err != nil {
			return err
		}
		c.Next = part.Sequence + 1
		if parts := c.add(part); parts != nil {
			if more, err := visit(s.describe(part, parts, c.Next)); !more || err != nil {
				return err
			}
		}
	}
	return s.eachIncomplete(ctx, c, visit)
}

// add returns the parts of the letter that part finishes, if it finishes one.
// A part that cannot be read is a letter by itself.
func (c *Cursor) add(part *jetstream.RawStreamMsg) []partRef {
	ref, _, err := parsePart(part)
	if err != nil {
		return []partRef{ref}
	}
	key := letterKey(part)
	parts := append(c.Open[key], ref)
	if wholeCopy(parts) == nil {
		c.Open[key] = parts
		return nil
	}
	delete(c.Open, key)
	return parts
}

func (s Scanner) eachIncomplete(ctx context.Context, c *Cursor, visit Visitor) error {
	oldestFirst := func(a, b uint64) int { return cmp.Compare(c.Open[a][0].Sequence, c.Open[b][0].Sequence) }
	for _, key := range slices.SortedFunc(maps.Keys(c.Open), oldestFirst) {
		parts := c.Open[key]
		delete(c.Open, key)
		latest, err := fetch(ctx, s.Stream, parts[len(parts)-1].Sequence, key)
		if errors.Is(err, ErrNotFound) {
			continue
		} else if err != nil {
			return err
		}
		if more, err := visit(s.describe(latest, parts, c.Next)); !more || err != nil {
			return err
		}
	}
	return nil
}

func (s Scanner) describe(latest *jetstream.RawStreamMsg, parts []partRef, seenTo uint64) Letter {
	_, l, err := parsePart(latest)
	l.stream, l.storedOn, l.parts, l.seenTo = s.Stream, latest.Subject, parts, seenTo
	l.ID = ID{First: parts[0].Sequence, Key: letterKey(latest), incomplete: err == nil && wholeCopy(parts) == nil}
	switch domain := latest.Header.Get(headerDomain); {
	case domain != "" && domain != s.Domain:
		l.State, l.Problem = Foreign, fmt.Sprintf("this is a copy of a letter of the JetStream domain %q, and can be replayed only there", domain)
	case err != nil:
		l.State, l.Problem = Unreadable, err.Error()
	case l.ID.incomplete:
		l.State, l.Problem = Incomplete, incompleteProblem
	default:
		l.State = Complete
	}
	return l
}

// Find returns the letter with that ID, or ErrNotFound.
func (s Scanner) Find(ctx context.Context, id ID) (found Letter, err error) {
	first, err := fetch(ctx, s.Stream, id.First, id.Key)
	if err != nil {
		return Letter{}, err
	}
	err = s.Each(ctx, &Cursor{Subject: first.Subject, Next: id.First}, func(l Letter) (more bool, err error) {
		found = l
		return l.ID.First != id.First, nil
	})
	if err == nil && found.ID != id {
		return Letter{}, ErrNotFound
	}
	return found, err
}
