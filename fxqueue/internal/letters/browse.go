package letters

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// Limits on the letters in one page of a list.
const (
	defaultPageSize = 100
	MaxPageSize     = 1000
)

// InvalidError is a mistake in a call's arguments. The call has changed nothing.
type InvalidError struct{ error }

// Invalidf formats an InvalidError.
func Invalidf(format string, args ...any) error { return InvalidError{fmt.Errorf(format, args...)} }

// Filter is fxqueue.LetterFilter, which documents it.
type Filter struct {
	Stream, Consumer string
	State            State
}

func (f Filter) validate() error {
	var errs []error
	if f.Stream != "" {
		errs = append(errs, subject.CheckArgument("the stream", f.Stream))
	}
	if f.Consumer != "" {
		errs = append(errs, subject.CheckArgument("the consumer", f.Consumer))
	}
	if !slices.Contains([]State{"", Complete, Incomplete, Unreadable, Foreign}, f.State) {
		errs = append(errs, fmt.Errorf("the state is %.40q: use complete, incomplete, unreadable or foreign", f.State))
	}
	return errors.Join(errs...)
}

func (f Filter) selects(state State) bool {
	return state == f.State || f.State == "" && state != Foreign
}

// List returns a page of letters without their headers and data, and what to list
// after for the next page, if there is one. A limit of zero means 100.
func (s *Store) List(ctx context.Context, filter Filter, after string, limit int) (page []Letter, next string, err error) {
	if limit = cmp.Or(limit, defaultPageSize); limit < 0 || limit > MaxPageSize {
		return nil, "", Invalidf("the limit is %d: use 1 to %d", limit, MaxPageSize)
	}
	place, err := parseCursor(after, s.subject(filter.Stream, filter.Consumer))
	if err != nil {
		return nil, "", InvalidError{err}
	}
	var afterPage string
	err = s.each(ctx, filter, &place, func(l Letter) (more bool, err error) {
		if len(page) == limit {
			next = afterPage // only now do we know that there is a next page
			return false, nil
		}
		if page = append(page, l); len(page) == limit {
			afterPage = place.encode()
		}
		return true, nil
	})
	if err != nil {
		return nil, "", err
	}
	s.showLatestErrors(ctx, page)
	return page, next, nil
}

// Get returns a letter with its headers and data.
func (s *Store) Get(ctx context.Context, id string) (Letter, error) {
	l, err := s.find(ctx, id)
	if err != nil {
		return l, err
	}
	found := []Letter{l}
	s.showLatestErrors(ctx, found)
	return found[0].read(ctx)
}

// Discard deletes a letter for good.
func (s *Store) Discard(ctx context.Context, id string) error {
	l, err := s.find(ctx, id)
	if err != nil {
		return err
	}
	return s.discard(ctx, l)
}

// DiscardAll deletes the letters that filter selects, except those that are busy.
// It refuses a filter that could select the complete letters of several consumers.
func (s *Store) DiscardAll(ctx context.Context, filter Filter) (discarded int, err error) {
	if filter.selects(Complete) && (filter.Stream == "" || filter.Consumer == "") {
		return 0, Invalidf("name a stream and a consumer, or the state incomplete, unreadable or foreign")
	}
	err = s.each(ctx, filter, &cursor{Next: 1}, func(l Letter) (more bool, err error) {
		if err = s.discard(ctx, l); err == nil {
			discarded++
		} else if !errors.Is(err, ErrBusy) {
			return false, err
		}
		return true, nil
	})
	return discarded, err
}

// discard leaves an incomplete letter alone while it may still be finished. JetStream has no
// conditional deletion, and a writer that has stored the last part gives up the message.
func (s *Store) discard(ctx context.Context, l Letter) error {
	if l.writable > 0 {
		return fmt.Errorf("%w: if its copy does not go on, it can be discarded in %v", ErrBusy, l.writable.Truncate(time.Second)+time.Second)
	}
	release, err := s.take(l)
	if err != nil {
		return err
	}
	defer release()
	if err := l.delete(ctx); err != nil {
		return err
	}
	s.config.Log.Info("discarded a dead letter", l.fields()...)
	return nil
}

// each visits the letters that filter selects, and moves the cursor past each before its visit.
func (s *Store) each(ctx context.Context, filter Filter, from *cursor, visit visitor) error {
	if err := filter.validate(); err != nil {
		return InvalidError{err}
	}
	from.Subject = s.subject(filter.Stream, filter.Consumer)
	scanner, err := s.scanner(ctx)
	if err == nil {
		err = scanner.each(ctx, from, func(l Letter) (more bool, err error) {
			if !filter.selects(l.State) {
				return true, nil
			}
			return visit(l)
		})
	}
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil // no consumer has run yet
	}
	return err
}

func (s *Store) find(ctx context.Context, text string) (Letter, error) {
	id, err := parseID(text)
	if err != nil {
		return Letter{}, InvalidError{err}
	}
	scanner, err := s.scanner(ctx)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		err = ErrNotFound
	}
	if err != nil {
		return Letter{}, err
	}
	return scanner.find(ctx, id)
}
