package fxqueue

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/fxgrace/fxgrace/fxqueue/internal/consume"
	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

var (
	// ErrLetterNotFound is the error for an ID whose letter has been replayed or discarded, or never was.
	ErrLetterNotFound = letters.ErrNotFound
	// ErrLetterBusy is the error for a letter that another call is working on, or that may still be being stored.
	ErrLetterBusy = letters.ErrBusy
)

// LetterState says whether a letter can be replayed.
type LetterState string

// The states of a letter. All can be read and discarded.
const (
	// LetterComplete can be replayed.
	LetterComplete LetterState = "complete"
	// LetterIncomplete lacks a part: its copy stopped halfway, or the stream has removed one.
	LetterIncomplete LetterState = "incomplete"
	// LetterUnreadable is damaged, or has a format that this version does not know.
	LetterUnreadable LetterState = "unreadable"
	// LetterForeign failed in another JetStream domain, and reached our stream over a leaf connection.
	LetterForeign LetterState = "foreign"
)

// Letter is a message that a consumer gave up on.
type Letter struct {
	// ID names the letter in calls to [DeadLetters].
	ID    string
	State LetterState
	// Problem says why a letter is not complete.
	Problem string

	// Stream and Consumer say where the message failed, and Time when it became a letter.
	Stream, Consumer string
	Time             time.Time
	// Error is why it was given up, or why its last replay failed. Attempts is
	// Message.Attempt at the failure that made it a letter.
	Error    string
	Attempts int

	// Subject, Sequence and Published are those of the message in its own stream.
	Subject   string
	Sequence  uint64
	Published time.Time
	// Header and Data are set only by [DeadLetters.Get]. For a letter that cannot
	// be decoded, they hold what is stored.
	Header nats.Header
	Data   []byte
}

func newLetter(l letters.Letter) Letter {
	return Letter{
		ID: l.ID.String(), State: LetterState(l.State), Problem: l.Problem,
		Stream: l.Stream, Consumer: l.Consumer, Time: l.Time, Error: l.Error, Attempts: l.Attempts,
		Subject: l.Subject, Sequence: l.Sequence, Published: l.Published, Header: l.Header, Data: l.Data,
	}
}

// LetterFilter selects letters. An empty field selects all, except that foreign
// letters are selected only by their State.
type LetterFilter struct {
	Stream, Consumer string
	State            LetterState
}

func (f LetterFilter) internal() letters.Filter {
	return letters.Filter{Stream: f.Stream, Consumer: f.Consumer, State: letters.State(f.State)}
}

// LetterPage is one page of a list of letters.
type LetterPage struct {
	Letters []Letter
	// Next is what to list after for the next page. It is empty on the last.
	Next string
}

// ReplayResult counts what became of a consumer's letters.
type ReplayResult struct {
	// Replayed letters succeeded and are deleted.
	Replayed int
	// Failed letters failed again, or are unreadable. They stay.
	Failed int
	// Incomplete letters were not run. They stay until they are discarded.
	Incomplete int
	// Skipped letters were deleted meanwhile by another replay or discard.
	Skipped int
}

// DeadLetters lists, reads, replays and discards the letters in the dead-letter
// stream. Get it from [Client.DeadLetters]. It is safe for concurrent use.
type DeadLetters struct {
	store    *letters.Store
	replayer *letters.Replayer
}

// DeadLetters gives access to the dead letters of all consumers.
func (c *Client) DeadLetters() *DeadLetters {
	return &DeadLetters{store: c.letters, replayer: c.replayer}
}

// List returns up to limit letters without their headers and data, oldest first.
// Incomplete letters come last. after is empty for the first page, and then the
// Next of the page before. A limit of zero means 100, and the most is 1,000.
func (d *DeadLetters) List(ctx context.Context, filter LetterFilter, after string, limit int) (page LetterPage, err error) {
	defer annotate(&err, "listing dead letters")
	found, next, err := d.store.List(ctx, filter.internal(), after, limit)
	for _, l := range found {
		page.Letters = append(page.Letters, newLetter(l))
	}
	page.Next = next
	return page, err
}

// Get returns a letter with its headers and data.
func (d *DeadLetters) Get(ctx context.Context, id string) (_ Letter, err error) {
	defer annotate(&err, "reading a dead letter")
	l, err := d.store.Get(ctx, id)
	if err != nil {
		return Letter{}, err
	}
	return newLetter(l), nil
}

// Discard deletes a letter for good. An incomplete one is [ErrLetterBusy] for as
// long as its copy may still be finished, which is three minutes by default.
func (d *DeadLetters) Discard(ctx context.Context, id string) (err error) {
	defer annotate(&err, "discarding a dead letter")
	return d.store.Discard(ctx, id)
}

// DiscardAll deletes the letters that filter selects, except those that are busy,
// and returns how many it deleted. So that an empty filter cannot delete everything,
// it must name a Stream and a Consumer, or a State that cannot be replayed.
func (d *DeadLetters) DiscardAll(ctx context.Context, filter LetterFilter) (discarded int, err error) {
	defer annotate(&err, "discarding dead letters")
	return d.store.DiscardAll(ctx, filter.internal())
}

// Replay gives a letter to the handler of the app's consumer that it failed in,
// and deletes it if that succeeds. If not, the letter stays, and the error holds
// the handler's. Replay is refused with [ErrLetterBusy] while any replica is
// running the letter, and is refused once a stop has begun.
func (d *DeadLetters) Replay(ctx context.Context, id string) (err error) {
	defer annotate(&err, "replaying a dead letter")
	return d.replayer.Replay(ctx, id)
}

// ReplayAll is [DeadLetters.Replay] for each letter of one of the app's consumers,
// oldest first, and as many at once as it has Workers. The error counts the letters
// that failed and holds the first failure. A stop ends it after the letters in hand.
// If it is cut short, the next call goes on after the last letter that failed.
//
// Nothing is published, so the stream's other consumers see no repeat. To replay
// from a command that must take no new messages, set Options.DisableConsumers.
func (d *DeadLetters) ReplayAll(ctx context.Context, stream, consumer string) (result ReplayResult, err error) {
	defer annotate(&err, "replaying dead letters")
	counts, err := d.replayer.ReplayAll(ctx, stream, consumer)
	return ReplayResult(counts), err
}

// consumerOf finds the consumer for a replay.
func (c *Client) consumerOf(stream, name string) (letters.Consumer, error) {
	d, err := c.durableByArguments(stream, name)
	if err != nil {
		return letters.Consumer{}, err
	}
	return letters.Consumer{Handler: d.Handler, Workers: d.Workers}, nil
}

func placeOf(d *consume.Durable) letters.Place {
	return letters.Place{Stream: d.Stream, Consumer: d.Name}
}

// countLetters asks the broker, for a metric. Without a prompt answer it returns nil,
// and no error, which would cost the collection its other metrics.
func (c *Client) countLetters(ctx context.Context) map[letters.Place]uint64 {
	if len(c.durables) == 0 || !c.link.WasOpened() {
		return nil
	}
	var places []letters.Place
	for _, d := range c.durables {
		places = append(places, placeOf(d))
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	counts, _ := c.letters.Count(ctx, places)
	return counts
}

// durableByArguments is durable for names that an operator typed, and tells a malformed one from an unknown one.
func (c *Client) durableByArguments(stream, name string) (*consume.Durable, error) {
	if err := errors.Join(subject.CheckArgument("the stream", stream), subject.CheckArgument("the consumer", name)); err != nil {
		return nil, letters.Invalidf("%w", err)
	}
	return c.durable(stream, name)
}

func annotate(err *error, doing string) {
	if *err != nil {
		*err = fmt.Errorf("fxqueue: %s: %w", doing, *err)
	}
}
