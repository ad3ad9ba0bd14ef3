package consume

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/blame"
	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/fxqueue/internal/history"
	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
	"github.com/fxgrace/fxgrace/fxqueue/internal/pull"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// maxOpening is how many consumers open at once.
const maxOpening = 64

// Config is what all the consumers of a Group share. Every field but ExitWhenHung must be set.
type Config struct {
	Link    *broker.Link
	History *history.History
	Letters *letters.Store

	// Stop is the app's stop, and Report counts the messages that it finished and abandoned.
	Stop   Stop
	Report Report
	// ExitWhenHung stops the app when every worker of a consumer ignores its timeout.
	ExitWhenHung bool

	Log    *zap.Logger
	Timers Timers
}

// Stop is the part of fxdrain.Sequence that consumers need.
type Stop interface {
	Draining() <-chan struct{}
	Unwind() time.Duration
	Stop(error)
}

// Report is the part of fxdrain.Counter that consumers need.
type Report interface {
	AddFinished(n int)
	AddAbandoned(n int)
}

// Timers are the fixed waits of consumers. Only tests change them.
type Timers struct {
	Feed  pull.Timers
	Blame blame.Timers
	// Grace is how long a handler has to notice its timeout before it counts as hung.
	Grace time.Duration
	// Recheck is how often a paused consumer tries a check that fails but is not yet down.
	Recheck time.Duration
	// IsolationWait is how long a suspect that is to run alone waits for the running
	// handlers. It runs beside those that are left.
	IsolationWait time.Duration
	// IsolationLimit is how long it then keeps other handlers waiting.
	IsolationLimit time.Duration
	// Unmark is how long a stop that is past its deadline waits to record that it was no crash.
	Unmark time.Duration
	// Tidy is how long a stop waits for tasks that only log, or delete records.
	Tidy time.Duration
	// ReportDrops is how often a subscriber logs the messages that it has dropped.
	ReportDrops time.Duration
}

// DefaultTimers returns the timers of a real app.
func DefaultTimers() Timers {
	return Timers{
		Feed: pull.DefaultTimers(), Blame: blame.DefaultTimers(), Grace: time.Second, Recheck: 500 * time.Millisecond,
		IsolationWait: 10 * time.Second, IsolationLimit: 30 * time.Second, Unmark: 500 * time.Millisecond,
		Tidy: 2 * time.Second, ReportDrops: time.Second,
	}
}

// consumer is a Durable or a Subscriber. Its methods are in the order of its life.
type consumer interface {
	open(ctx context.Context) error // all that can fail; no handler runs yet
	start(budget pull.Budget)
	fault() error                    // why this replica cannot consume just now, or nil
	drain(ctx context.Context) error // ctx ends at the work deadline
	fmt.Stringer
}

// Group is everything in an app that takes messages. It is one hook, so that they
// drain side by side. It is filled before the app starts, and does not change after.
type Group struct {
	shared      *shared
	durables    []*Durable
	subscribers []*Subscriber
	consumers   []consumer // both kinds
}

// shared is what a Group gives each of its consumers.
type shared struct {
	Config
	// A crash takes all consumers down, so suspects take turns across them.
	process   *blame.Process
	isolation *isolation

	tasks   wait.Group // what workers have left to be done; each ends with the link at the latest
	logging wait.Group // the logs of abandoned handlers
}

// NewGroup returns an empty group.
func NewGroup(config Config) *Group {
	return &Group{shared: &shared{Config: config, process: blame.NewProcess(config.Timers.Blame), isolation: newIsolation(config.Timers)}}
}

// Reserve makes the durables that would miss what is published before they exist.
// Call it before anything that depends on the link can publish.
func (g *Group) Reserve(ctx context.Context) error {
	return openEach(ctx, g.shared.Link, g.durables, func(d *Durable, ctx context.Context) error { return d.Feed.Reserve(ctx) })
}

// Start does all that can fail, for every consumer, before it lets any handler run.
func (g *Group) Start(ctx context.Context) error {
	if err := openEach(ctx, g.shared.Link, g.durables, (*Durable).open); err != nil {
		return err
	}
	// Second, since an open subscription already takes messages from the other replicas.
	if err := openEach(ctx, g.shared.Link, g.subscribers, (*Subscriber).open); err != nil {
		return err
	}
	g.shared.process.Start(time.Now())
	budget := pull.NewBudget(len(g.durables), g.shared.Link.Conn().MaxPayload())
	for _, c := range g.consumers {
		c.start(budget)
	}
	return nil
}

// openEach takes one step of the start for the consumers side by side, since on a cluster
// each new durable waits for an election. Each gets ConnectTimeout, and the first error ends all.
func openEach[C consumer](ctx context.Context, link *broker.Link, consumers []C, step func(C, context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		all    sync.WaitGroup
		failed sync.Once
		first  error
	)
	turns := make(chan struct{}, maxOpening)
	for _, c := range consumers {
		turns <- struct{}{}
		all.Go(func() {
			defer func() { <-turns }()
			own, release := link.LimitStart(ctx)
			defer release()
			if err := step(c, own); err != nil {
				failed.Do(func() { first = fmt.Errorf("fxqueue: %s: %w", c, err) })
				cancel()
			}
		})
	}
	all.Wait()
	return first
}

// Check joins the faults that keep this replica from consuming.
func (g *Group) Check() error {
	var errs []error
	for _, c := range g.consumers {
		if err := c.fault(); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", c, err))
		}
	}
	return errors.Join(errs...)
}

// Drain finishes the messages in hand, until ctx ends. The error counts those that it could not.
func (g *Group) Drain(ctx context.Context) error {
	errs := make([]error, len(g.consumers))
	var all sync.WaitGroup
	for i, c := range g.consumers {
		all.Go(func() {
			if err := c.drain(ctx); err != nil {
				errs[i] = fmt.Errorf("fxqueue: %s did not finish in time: %w", c, err)
			}
		})
	}
	all.Wait()

	// The tasks that are left have settled their messages, so they get a moment and cannot fail the stop.
	ctx, cancel := context.WithTimeout(ctx, g.shared.Timers.Tidy)
	defer cancel()
	if !g.shared.tasks.Wait(ctx) || !g.shared.History.Wait(ctx) {
		g.shared.Log.Debug("stopped waiting for the history and the log")
	}
	return errors.Join(errs...)
}

// Finish runs just before the link closes, and reports messages that may be stranded on the server.
func (g *Group) Finish(ctx context.Context) error {
	var errs []error
	for _, c := range g.durables {
		for _, err := range c.Feed.Finish(ctx) {
			errs = append(errs, fmt.Errorf("fxqueue: %s: %w", c, err))
		}
	}
	// If this gives up, the drain's error has already counted the handlers.
	ctx, cancel := context.WithTimeout(ctx, g.shared.Timers.Tidy)
	defer cancel()
	g.shared.logging.Wait(ctx)
	return errors.Join(errs...)
}

// Unconfirmed counts the acks that the server has yet to confirm.
func (g *Group) Unconfirmed() (acks int) {
	for _, d := range g.durables {
		acks += d.Feed.Unconfirmed()
	}
	return acks
}

// workers is what both kinds of consumer do with their pool.
type workers struct {
	shared *shared
	pool   *handle.Pool
}

func newWorkers(s *shared, handler *handle.Handler, count int, log *zap.Logger) workers {
	return workers{s, handle.NewPool(handle.PoolConfig{Handler: handler, Workers: count, Grace: s.Timers.Grace, Log: log})}
}

// start starts the workers, and stops the app if they all hang and it has asked for that.
func (w workers) start(owner fmt.Stringer, next func(context.Context, *handle.Worker) bool) {
	w.pool.Start(next)
	w.shared.Link.Go(func(ctx context.Context) {
		w.pool.Watch(ctx, func() {
			if w.shared.ExitWhenHung {
				w.shared.Stop.Stop(fmt.Errorf("fxqueue: %s: %w", owner, handle.ErrHung))
			}
		})
	})
}

// stop cancels the handlers and gives them a moment to return, even though ctx may
// have ended. count then gets what is left of that moment, and says how many messages
// are unfinished. Those are reported as abandoned, and their handlers' stacks are logged.
func (w workers) stop(ctx context.Context, count func(unwind context.Context) (unfinished int)) (unfinished int) {
	unwind, cancel := context.WithTimeout(context.WithoutCancel(ctx), w.shared.Stop.Unwind())
	defer cancel()
	w.pool.Stop(unwind)
	if unfinished = count(unwind); unfinished == 0 {
		return 0
	}
	w.shared.Report.AddAbandoned(unfinished)
	// Reading stacks can take longer than the hook has left, so Finish waits for the rest of it.
	w.shared.logging.Go(w.pool.LogAbandoned)
	moment, cancel := context.WithTimeout(context.WithoutCancel(ctx), w.shared.Stop.Unwind()/4)
	defer cancel()
	w.shared.logging.Wait(moment)
	return unfinished
}
