package letters

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nuid"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
)

// claim gives a letter to one replay among all replicas. It is a note that is written
// only if no other came since it was read, and lasts for a lease unless it is renewed.
type claim struct {
	notes   notes
	subject string
	storedNote
}

// take keeps other calls in this process off a letter until release is called. It holds without a history too.
func (s *Store) take(l Letter) (release func(), err error) {
	if _, taken := s.taken.LoadOrStore(l.ID.Key, nil); taken {
		return nil, ErrBusy
	}
	return func() { s.taken.Delete(l.ID.Key) }, nil
}

// openNotes makes the history's stream if need be, for a replay of the letters of the stream source.
func (s *Store) openNotes(ctx context.Context, source string) (notes, error) {
	n := notes{store: s, api: s.required}
	if s.config.History == nil {
		return n, nil
	}
	side := *s.config.History
	side.Source = source
	stream, err := n.api.EnsureSide(ctx, side)
	if err == nil {
		n.stream = stream
	}
	return n, s.unlessRefused(err)
}

// unlessRefused drops the error of a history that takes no notes, as when it or the account is full.
// Letters must then still be replayed, because that is what makes room.
func (s *Store) unlessRefused(err error) error {
	switch {
	case broker.IsDenied(err):
		return fmt.Errorf("the replay cannot keep other replicas off its letters: %w, or set QUEUE_DISABLE_HISTORY and replay on one replica", err)
	case err == nil, errors.Is(err, ErrBusy), errors.Is(err, context.Canceled), broker.Transient(err):
		return err
	}
	if !s.warnedOfNotes.Swap(true) {
		s.config.Log.Warn("the history takes no claims, so two replicas could replay one letter: send replays to one", zap.Error(err))
	}
	return nil
}

// claim returns ErrBusy if another replica has the letter.
func (n notes) claim(ctx context.Context, l Letter) (*claim, error) {
	c := &claim{notes: n, subject: n.subjectOf(l)}
	found, err := n.read(ctx, c.subject)
	if err == nil && found.Holder != "" {
		err = n.checkExpired(ctx, found)
	}
	if err == nil {
		// Not cut short, or a claim could be stored that nobody releases.
		c.storedNote, err = n.replace(context.WithoutCancel(ctx), c.subject, found.sequence, note{Holder: nuid.Next(), Error: found.Error})
	}
	if err != nil {
		c.notes.stream = nil
	}
	return c, n.store.unlessRefused(err)
}

// checkExpired goes by the server's clock alone, since those of replicas may differ.
func (n notes) checkExpired(ctx context.Context, held storedNote) error {
	stream, err := n.api.Stream(ctx, n.stream.CachedInfo().Config.Name)
	if err == nil && stream.CachedInfo().TimeStamp.Sub(held.written) < n.store.config.Timers.Lease {
		return ErrBusy
	}
	return err
}

// renew gives up while the lease still has time to run, so that the handler can be cancelled before another begins.
func (c *claim) renew(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.notes.store.config.Timers.Lease/2)
	defer cancel()
	renewed, err := c.notes.replace(ctx, c.subject, c.sequence, c.note)
	if err != nil {
		return fmt.Errorf("the replay has lost its claim on the letter: %w", err)
	}
	c.storedNote = renewed
	return nil
}

// release leaves only the error, if there is one.
func (c *claim) release(ctx context.Context) {
	c.notes.leave(ctx, c.subject, c.sequence, note{Error: c.Error})
}
