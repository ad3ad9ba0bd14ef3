package pull

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/durable"
	"github.com/fxgrace/fxgrace/fxqueue/internal/ledger"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// Feed is one replica's share of a durable. Its life has these steps, in order:
//
//	Reserve  before the app's own start hooks, for a durable that must exist by then
//	Open     all that can fail
//	Start    pulling begins; it ends by itself when Config.Stopping is closed
//	Drain    waits for the messages in hand, until the work deadline
//	Sweep    hands back those that no worker has, and counts the rest
//	Finish   just before the link closes; reports what may be stranded
//
// Pause, Status, Info, Look and Unconfirmed may be called at any time, from any goroutine.
type Feed struct {
	link   *broker.Link
	config *Config

	source  *source
	inbox   *inbox
	puller  *puller
	pauses  *pauses
	acks    *acker
	binding *binding
	doubts  *doubts
	durable *durable.Durable
	ledger  *ledger.Ledger[Message]

	stopSource context.CancelFunc // set by Start
	askUntil   func() time.Time   // ends the wait of awaitAccount, and is fixed by its first call
}

// New returns a feed that has not yet spoken to the server.
func New(link *broker.Link, config Config) *Feed {
	c := &config
	f := &Feed{link: link, config: c, doubts: &doubts{}}
	f.askUntil = sync.OnceValue(func() time.Time { return time.Now().Add(c.Timers.Account) })
	f.durable = durable.New(link, durable.Config{Spec: c.Durable, Stopping: c.Stopping, Log: c.Log, Timers: c.Timers.Timers})
	f.ledger = ledger.New[Message](2 * (c.Workers + MaxAhead))
	f.binding = &binding{durable: f.durable, timers: c.Timers.Timers, wanted: make(chan struct{}, 1), looked: make(chan struct{})}
	f.puller = newPuller(link, c, f.binding, f.doubts)
	f.acks = &acker{link: link, config: c, ledger: f.ledger, binding: f.binding}
	f.pauses = &pauses{ledger: f.ledger, changed: make(chan struct{}, 1)}
	f.inbox = &inbox{config: c, binding: f.binding, ledger: f.ledger, acks: f.acks, puller: f.puller, filter: c.Durable.Filter()}
	f.source = &source{
		link: link, config: c, binding: f.binding, ledger: f.ledger, acks: f.acks, puller: f.puller, pauses: f.pauses, doubts: f.doubts,
		stopped: make(chan struct{}),
	}
	return f
}

// Reserve makes a missing durable now if it would miss what is published before it
// exists: its stream keeps only what a consumer waits for, or it takes only new messages.
func (f *Feed) Reserve(ctx context.Context) error { return f.durable.Reserve(ctx) }

// Open finds, makes or updates the durable, and refuses one that cannot be
// consumed safely. It asks for no message yet.
func (f *Feed) Open(ctx context.Context) error {
	if err := f.durable.Open(ctx); err != nil {
		return err
	}
	f.report()
	f.watchRights()
	return f.inbox.subscribe(f.link.Conn())
}

// watchRights lasts as long as the link. A denied pull or ack gets no answer but this.
func (f *Feed) watchRights() {
	f.link.OnDeniedPublish(f.puller.right, func(e *broker.DeniedError) { f.puller.fail(e) })
	// An ack's subject has one of two forms: with or without a domain and an account.
	for _, prefix := range []string{"$JS.ACK.", "$JS.ACK.*.*."} {
		f.link.OnDeniedPublish(prefix+f.config.Durable.Stream+"."+f.config.Durable.Name+".>", func(e *broker.DeniedError) {
			if e.OfPublish() && f.acks.denied.CompareAndSwap(nil, e) {
				wait.Signal(f.pauses.changed)
				f.binding.lookSoon() // which logs it
			}
		})
	}
}

// Start begins to pull, within the feed's share of a budget that all the app's feeds have in common.
func (f *Feed) Start(budget Budget) {
	var pulling context.Context
	pulling, f.stopSource = context.WithCancel(f.link.Context())
	f.link.Go(func(context.Context) { f.source.run(pulling, budget) })
	f.link.Go(f.acks.run)
	f.link.Go(func(ctx context.Context) { f.binding.watch(ctx, f.look) })
	f.link.Go(f.durable.WatchStream)
}

// look makes one look at the durable, and tells each part what concerns it.
func (f *Feed) look(ctx context.Context) {
	began, was := time.Now(), f.durable.State().Info
	_, received := f.puller.state()
	deletedBefore := f.durable.Look(ctx)
	if ctx.Err() != nil {
		return
	}
	if deletedBefore > 0 {
		f.ledger.Disown(deletedBefore)
		f.puller.startOver()
		f.doubts.drop()
	}
	switch info := f.durable.State().Info; {
	case info == nil && deletedBefore == 0:
		f.binding.lookSoon() // so that a successor is noticed before an ack can reach it
	case info != nil && info != was:
		f.ledger.ConfirmUpTo(info.AckFloor.Stream)
		if durable.Led(info) {
			f.doubts.review(began, received, info)
		}
	}
	f.report()
}

// report follows each look. It adopts the server's pause, so that the buffer
// goes back too, and has the durable log what is new.
func (f *Feed) report() {
	if info := f.Info(); info != nil {
		var reason string
		if info.Paused {
			reason = "paused by request, for all replicas"
		}
		if f.pauses.set(pausedOnServer, reason) {
			f.config.Log.Info("the consumer was paused or resumed on the server", zap.Bool("paused", info.Paused))
		}
	}
	s := f.Status()
	f.durable.Report(s.Fault, f.ledger.Backlog().Busy() == 0 && s.Paused == "")
}

// Next waits for a message that may start. It returns false if there is none by the time that ctx ends.
func (f *Feed) Next(ctx context.Context) (Delivery, bool) {
	for {
		if m, entry := f.ledger.Start(); entry != nil {
			return Delivery{Message: m, entry: entry, acks: f.acks}, true
		}
		if !wait.For(ctx, f.ledger.Startable()) {
			return Delivery{}, false
		}
	}
}

// RecordPace takes the time that a handler took. The feed buffers less for slower handlers.
func (f *Feed) RecordPace(took time.Duration) { f.source.pace.add(took) }

// Pause pauses the feed for a reason, or with an empty one lifts that cause's pause.
// While any cause holds, no message starts, and those in the buffer are handed back.
func (f *Feed) Pause(cause PauseCause, reason string) (changed bool) {
	return f.pauses.set(cause, reason)
}

// Drain returns once the last pull has ended and every message in hand is settled, and
// the server has been asked about any doubt, or when ctx ends. No message starts after
// that. Acks are still confirmed, and late messages handed back, until the link closes.
func (f *Feed) Drain(ctx context.Context) {
	wait.For(ctx, f.source.stopped)
	f.stopSource()
	f.ledger.Close()
	f.awaitAccount(ctx)
}

// awaitAccount looks at the durable until nothing can be stranded, or the time for that is up.
func (f *Feed) awaitAccount(ctx context.Context) {
	ctx, cancel := context.WithDeadline(ctx, f.askUntil())
	defer cancel()
	for f.doubts.err() != nil && ctx.Err() == nil && !f.link.Conn().IsClosed() {
		wait.For(ctx, f.binding.look())
	}
}

// Sweep follows Drain, once the workers have been told to give up. It waits for
// outcomes that are being stored, until ctx ends. It then hands back the messages
// that no worker has, and counts those and the ones that are still unsettled.
func (f *Feed) Sweep(ctx context.Context) (handedBack, unsettled int) {
	wait.Until(ctx, func() bool { return f.ledger.Backlog().Settling == 0 })
	back, handedBack, unsettled := f.ledger.Sweep()
	var delay time.Duration
	if open, _ := f.puller.state(); open {
		delay = f.config.Timers.Expiry // or our own pull would bring them straight back
	}
	f.acks.nak(delay, back...)
	return handedBack, unsettled
}

// Finish waits for a pull that outlasted Drain. It returns an error for each reason
// to think that the server takes messages to be with us, so that they wait for its AckWait.
func (f *Feed) Finish(ctx context.Context) (errs []error) {
	if f.stopSource == nil {
		return nil // the start failed before this feed pulled
	}
	wait.For(ctx, f.source.stopped)
	if !wait.Until(ctx, func() bool { open, _ := f.puller.state(); return !open }) {
		errs = append(errs, fmt.Errorf("%w, so any messages that it took wait for AckWait", errUnanswered))
	}
	if f.ledger.Backlog().Busy() == 0 {
		f.source.unpin(ctx)
	}
	f.awaitAccount(ctx)
	if err := f.doubts.err(); err != nil {
		errs = append(errs, err)
	}
	return errs
}

// Info returns what the last look found of the durable, or nil if it is missing. Each
// look that succeeds brings a new value, which the caller must not change.
func (f *Feed) Info() *jetstream.ConsumerInfo {
	info, _ := f.binding.state()
	return info
}

// Look asks for a look at the durable, and returns a channel that is closed when
// that has ended. Those who ask within one Timers.Tick share a look.
func (f *Feed) Look() <-chan struct{} { return f.binding.look() }

// Unconfirmed counts the acks that the server has yet to confirm.
func (f *Feed) Unconfirmed() int { return f.ledger.Unconfirmed() }

// Status is a snapshot of a feed.
type Status struct {
	Opened  bool   // it has found its durable at least once
	Fault   error  // what keeps this replica from consuming, or nil
	Paused  string // the reasons, or empty
	Stalled string // why the server holds messages back from every replica, or empty

	// Lag and PendingAcks are the server's counts at the last look, for all replicas.
	Lag         uint64
	PendingAcks int
	// OldestAge is that of the oldest of those messages, at the same look.
	OldestAge time.Duration
	// Lost counts the messages that the durable has missed for good, as far as this replica has seen.
	Lost int64
}

// Status does not wait for the server.
func (f *Feed) Status() Status {
	info, lookFault := f.binding.state()
	s := Status{
		Opened: f.binding.terms() != nil, Fault: cmp.Or(f.acks.denial(), lookFault, f.source.pullFault()),
		Paused: f.pauses.reason(), Stalled: f.durable.Stall(), Lost: f.durable.Lost(), OldestAge: f.durable.State().Age,
	}
	if info != nil {
		s.Lag, s.PendingAcks = info.NumPending, info.NumAckPending
	}
	return s
}
