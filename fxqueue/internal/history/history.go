package history

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// Config describes a History.
type Config struct {
	// Stream names the stream of records, and is the first token of their subjects.
	Stream string
	// ProgressStream is the same for checkpoints.
	ProgressStream string
	// Disabled keeps no records, and makes no stream.
	Disabled bool
	// Timeout is how long a call is retried while the link is up.
	Timeout time.Duration
	Log     *zap.Logger
	Timers  Timers
}

// Timers are the history's fixed waits. Only tests change them.
type Timers struct {
	// Reopen is how long an unusable stream is left alone.
	Reopen time.Duration
	// Sweep is the least time between two searches for the progress of messages that have ended.
	Sweep time.Duration
}

// DefaultTimers returns the timers of a real app.
func DefaultTimers() Timers { return Timers{Reopen: 10 * time.Second, Sweep: 10 * time.Minute} }

// History is shared by all the consumers of an app.
type History struct {
	link     *broker.Link
	config   Config
	store    *store
	progress *progressStore
	cache    cache
	open     sync.Once
	tasks    wait.Group
}

// New returns a history whose stream is not yet open.
func New(link *broker.Link, config Config) *History {
	return &History{link: link, config: config, store: newStore(link, config), progress: newProgressStore(link, config)}
}

// Open finds or makes the stream in the background, with as many replicas as the
// stream source. Calls that need it wait for that. Only the first Open does anything.
func (h *History) Open(source string) {
	if h.config.Disabled {
		return
	}
	h.open.Do(func() {
		h.link.Go(func(ctx context.Context) { h.store.maintain(ctx, source) })
		h.tasks.Go(func() { <-h.store.opened }) // so that an early stop lets the stream be made
	})
}

// Wait says whether the history's calls in the background had ended before ctx did.
func (h *History) Wait(ctx context.Context) bool { return h.tasks.Wait(ctx) }

// Consumer is what the history needs to know about one consumer.
type Consumer struct {
	Stream, Name string
	// MaxAttempts is how many failures end a message, if it is positive.
	MaxAttempts int
	// Info returns what the server last said of the durable, or nil.
	Info func() *jetstream.ConsumerInfo
}

// Tracker is one consumer's view of the history.
type Tracker struct {
	history  *History
	consumer Consumer
	swept    atomic.Pointer[time.Time] // nil until the first sweep
}

// Track returns the tracker of a consumer.
func (h *History) Track(c Consumer) *Tracker { return &Tracker{history: h, consumer: c} }

// Message identifies one delivery of a message.
type Message struct {
	Sequence   uint64 // in its stream
	Stored     uint64 // when, in Unix nanoseconds
	Deliveries int    // the server's count, this one included
}

// Expect begins to read the record of a message that has just arrived, so that
// Begin need not keep a worker waiting. It does not block, and may be left out.
func (t *Tracker) Expect(m Message) {
	if t.hasPast(m) {
		t.lookUp(m)
	}
}

// Begin returns the entry of a delivery. It waits for the server only if the message has been delivered before.
func (t *Tracker) Begin(ctx context.Context, m Message) Entry {
	e := Entry{tracker: t, message: m}
	if !t.hasPast(m) {
		return e
	}
	past := t.lookUp(m)
	t.history.cache.remove(t.subject(m))
	if !wait.For(ctx, past.done) || !past.ok {
		return e
	}
	// A message whose retries are further apart than a record lives must still come to an end.
	expired := past.found.sequence == 0 && m.Deliveries > t.consumer.MaxAttempts && t.mayHaveExpired(m)
	e.stored, e.known = past.found, !expired
	return e
}

func (t *Tracker) hasPast(m Message) bool { return m.Deliveries > 1 && !t.history.config.Disabled }

func (t *Tracker) mayHaveExpired(m Message) bool {
	return t.history.store.mayHaveExpired(time.Unix(0, int64(m.Stored)))
}

// sweepIfDue follows a checkpoint, so that an app that makes none never looks at their stream.
func (t *Tracker) sweepIfDue() {
	h, durable, last := t.history, t.consumer.Info(), t.swept.Load()
	if durable != nil && (last == nil || time.Since(*last) >= h.config.Timers.Sweep) && t.swept.CompareAndSwap(last, new(time.Now())) {
		h.tasks.Go(func() { h.progress.sweep(h.link.Context(), durable) })
	}
}

// lookUp returns the read of a delivery's record, which it begins unless the cache has it.
func (t *Tracker) lookUp(m Message) *lookup {
	h, subject := t.history, t.subject(m)
	if past := h.cache.get(subject); past != nil && past.delivery == m.Deliveries {
		return past
	}
	past := &lookup{delivery: m.Deliveries, done: make(chan struct{})}
	h.cache.put(subject, past)
	h.tasks.Go(func() {
		defer close(past.done)
		past.found, past.ok = h.store.read(h.link.Context(), subject)
	})
	return past
}

// subject is where a message's record is kept, and progressSubject its checkpoint.
func (t *Tracker) subject(m Message) string { return t.subjectIn(t.history.config.Stream, m) }

func (t *Tracker) progressSubject(m Message) string {
	return t.subjectIn(t.history.config.ProgressStream, m)
}

// subjectIn ends with the time that the message was stored, which tells it from one of an earlier stream with the same name.
func (t *Tracker) subjectIn(stream string, m Message) string {
	return fmt.Sprintf("%s.%s.%s.%d.%d", stream, t.consumer.Stream, t.consumer.Name, m.Sequence, m.Stored)
}
