package letters

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
)

// scanner finds letters by reading the stream in order, one part at a time. It ends
// where the stream did when it was looked up, so that new letters cannot keep it going.
type scanner struct {
	api    broker.API
	stream jetstream.Stream
	domain string        // the stream's; letters that name another are foreign
	write  time.Duration // Timers.Write
}

// scanner reads the letters that are stored now.
func (s *Store) scanner(ctx context.Context) (scanner, error) {
	stream, err := s.required.Stream(ctx, s.config.Stream)
	var domain string
	if err == nil {
		domain, err = s.domain(ctx)
	}
	if err != nil {
		return scanner{}, fmt.Errorf("stream %q: %w", s.config.Stream, err)
	}
	return scanner{s.required, stream, domain, s.config.Timers.Write}, nil
}

// visitor is given each letter of a scan.
type visitor func(Letter) (more bool, err error)

// each visits the letters after the cursor, and moves the cursor past each before
// its visit. A letter comes when its last part does. Only the end of the stream
// shows that a letter is incomplete, so those come last.
func (s scanner) each(ctx context.Context, c *cursor, visit visitor) error {
	if c.Open == nil {
		c.Open = map[uint64][]partRef{}
	}
	for end := s.stream.CachedInfo().State.LastSeq; c.Next <= end; {
		part, err := s.api.GetMsg(ctx, s.stream, c.Next, jetstream.WithGetMsgSubject(c.Subject))
		if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && part.Sequence > end {
			c.Next = end + 1
			break
		} else if err != nil {
			return err
		}
		c.Next = part.Sequence + 1
		if parts := c.add(part); parts != nil {
			if more, err := visit(s.describe(part, parts)); !more || err != nil {
				return err
			}
		}
	}
	return s.eachIncomplete(ctx, c, visit)
}

// add returns the parts of the letter that part finishes, if it finishes one.
// A part that cannot be read is a letter by itself.
func (c *cursor) add(part *jetstream.RawStreamMsg) []partRef {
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

func (s scanner) eachIncomplete(ctx context.Context, c *cursor, visit visitor) error {
	oldestFirst := func(a, b uint64) int { return cmp.Compare(c.Open[a][0].Sequence, c.Open[b][0].Sequence) }
	for _, key := range slices.SortedFunc(maps.Keys(c.Open), oldestFirst) {
		parts := c.Open[key]
		delete(c.Open, key)
		latest, err := s.fetch(ctx, parts[len(parts)-1].Sequence, key)
		if errors.Is(err, ErrNotFound) {
			continue
		} else if err != nil {
			return err
		}
		if more, err := visit(s.describe(latest, parts)); !more || err != nil {
			return err
		}
	}
	return nil
}

func (s scanner) describe(latest *jetstream.RawStreamMsg, parts []partRef) Letter {
	_, l, err := parsePart(latest)
	l.scanner, l.parts = s, parts
	l.ID = ID{First: parts[0].Sequence, Key: letterKey(latest), incomplete: err == nil && wholeCopy(parts) == nil}
	switch domain := latest.Header.Get(headerDomain); {
	case domain != "" && domain != s.domain:
		l.State, l.Problem = Foreign, fmt.Sprintf("this is a copy of a letter of the JetStream domain %q, and can be replayed only there", domain)
	case err != nil:
		l.State, l.Problem = Unreadable, err.Error()
	case l.ID.incomplete:
		l.State, l.Problem = Incomplete, incompleteProblem
		// A writer counts on a part that is there already only if the stream calls it a duplicate.
		info := s.stream.CachedInfo()
		l.writable = latest.Time.Add(info.Config.Duplicates + s.write).Sub(info.TimeStamp)
	default:
		l.State = Complete
	}
	return l
}

// find returns the letter with that ID, or ErrNotFound.
func (s scanner) find(ctx context.Context, id ID) (found Letter, err error) {
	first, err := s.fetch(ctx, id.First, id.Key)
	if err != nil {
		return Letter{}, err
	}
	err = s.each(ctx, &cursor{Subject: first.Subject, Next: id.First}, func(l Letter) (more bool, err error) {
		found = l
		return l.ID.First != id.First, nil
	})
	if err == nil && found.ID != id {
		return Letter{}, ErrNotFound
	}
	return found, err
}

// fetch returns the part at sequence, if it is one of the letter with that key.
func (s scanner) fetch(ctx context.Context, sequence, key uint64) (*jetstream.RawStreamMsg, error) {
	part, err := s.api.GetMsg(ctx, s.stream, sequence)
	if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && letterKey(part) != key {
		return nil, ErrNotFound
	}
	return part, err
}
