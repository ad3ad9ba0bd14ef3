package letters

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// censusTime is how long one Count reads parts that it has not seen.
const censusTime = 300 * time.Millisecond

// Place names the consumer that letters are of.
type Place struct{ Stream, Consumer string }

// census remembers which parts belong to letters that were split, since the server counts only parts.
type census struct {
	mu      sync.Mutex // held for the whole of a Count
	created time.Time  // of the stream that the rest is about
	readTo  map[Place]uint64
	split   map[uint64]splitLetter // by the part's sequence
}

type splitLetter struct {
	Place
	key uint64
}

// Count returns how many letters each consumer has. It reads every part once, a few
// in each call. One that it has not yet read, or may not read, counts as a letter.
func (s *Store) Count(ctx context.Context, places []Place) (map[Place]uint64, error) {
	c := &s.census
	c.mu.Lock()
	defer c.mu.Unlock()
	counts := map[Place]uint64{}
	stream, info, err := s.once.Contents(ctx, s.config.Stream, s.subject("", ""), len(c.split) > 0)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return counts, nil
	} else if err != nil {
		return nil, err
	}
	if !info.Created.Equal(c.created) {
		c.created, c.readTo, c.split = info.Created, map[Place]uint64{}, map[uint64]splitLetter{}
	}
	slices.Sort(info.State.Deleted)
	maps.DeleteFunc(c.split, func(sequence uint64, _ splitLetter) bool {
		_, deleted := slices.BinarySearch(info.State.Deleted, sequence)
		return deleted || sequence < info.State.FirstSeq
	})

	ctx, cancel := context.WithTimeout(ctx, censusTime)
	defer cancel()
	for _, place := range places {
		subject := s.subject(place.Stream, place.Consumer)
		counts[place] = info.State.Subjects[subject]
		for counts[place] > 0 && c.readTo[place] < info.State.LastSeq {
			part, err := s.once.GetMsg(ctx, stream, c.readTo[place]+1, jetstream.WithGetMsgSubject(subject))
			if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && part.Sequence > info.State.LastSeq {
				c.readTo[place] = info.State.LastSeq
				break
			} else if err != nil {
				break
			}
			if c.readTo[place] = part.Sequence; !slices.Contains([]string{"", "1"}, part.Header.Get(headerParts)) {
				c.split[part.Sequence] = splitLetter{place, letterKey(part)}
			}
		}
	}
	seen := map[splitLetter]bool{}
	for _, letter := range c.split {
		if seen[letter] && counts[letter.Place] > 1 {
			counts[letter.Place]--
		}
		seen[letter] = true
	}
	return counts, nil
}
