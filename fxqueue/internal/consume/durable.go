package consume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxqueue/internal/blame"
	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/fxqueue/internal/history"
	"github.com/fxgrace/fxgrace/fxqueue/internal/pull"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// DurableConfig describes a Durable.
type DurableConfig struct {
	Durable pull.Durable
	Handler *handle.Handler
	Workers int
	Retry   RetryPolicy
	// Needs names the checks that must be up. Probes has them, and is nil in an app without any.
	Needs  []string
	Probes *fxhealth.Probes
}

// Durable runs one durable consumer. It wires a feed to a pool of workers, with a
// processor between them, and starts and stops all three.
type Durable struct {
	// These do not change. Feed is exported for its Pause.
	Stream, Name string
	Handler      *handle.Handler
	Workers      int
	Feed         *pull.Feed

	shared    *shared
	log       *zap.Logger
	workers   workers
	needs     *needs
	processor *processor
}

// AddDurable adds a durable consumer to a group that has not started.
func (g *Group) AddDurable(config DurableConfig) *Durable {
	s, stream, name := g.shared, config.Durable.Stream, config.Durable.Name
	log := s.Log.With(zap.String("stream", stream), zap.String("consumer", name))
	d := &Durable{Stream: stream, Name: name, Handler: config.Handler, Workers: config.Workers, shared: s, log: log, workers: newWorkers(s, config.Handler, config.Workers, log)}

	tracker := s.History.Track(history.Consumer{
		Stream: stream, Name: name, MaxAttempts: config.Retry.MaxAttempts,
		Info: func() *jetstream.ConsumerInfo { return d.Feed.Info() },
	})
	d.Feed = pull.New(s.Link, pull.Config{
		Durable: config.Durable, Workers: config.Workers, OnArrival: func(m pull.Message) { tracker.Expect(historyMessage(m)) },
		Stopping: s.Stop.Draining(), FinishedInStop: s.Report.AddFinished, Log: log, Timers: s.Timers.Feed,
	})
	d.needs = &needs{
		names: config.Needs, probes: config.Probes, recheck: s.Timers.Recheck, log: log, wake: make(chan struct{}, 1),
		setPause: func(reason string) { d.Feed.Pause(pull.PausedByNeeds, reason) },
	}
	d.processor = &processor{
		shared: s, config: config, feed: d.Feed, tracker: tracker, judge: blame.NewJudge(s.process, config.Workers, config.Retry.MaxAttempts),
		needs: d.needs, letters: letterbox{store: s.Letters}, log: log, slots: make(chan struct{}, config.Workers+pull.MaxAhead),
	}
	g.consumers, g.durables = append(g.consumers, d), append(g.durables, d)
	return d
}

// String names the consumer in errors.
func (d *Durable) String() string { return fmt.Sprintf("consumer %q of stream %q", d.Name, d.Stream) }

// DurableStats is a snapshot of a Durable. Its Fault includes workers that all hang.
type DurableStats struct {
	pull.Status
	Retried, DeadLettered int64
	// Outage says that messages fail and none succeeds, so that their failures do not count.
	Outage bool
	// Degraded is what is wrong while good messages still flow, or nil.
	Degraded error
}

// Stats does not wait for the server.
func (d *Durable) Stats() DurableStats {
	s := DurableStats{Status: d.Feed.Status(), Retried: d.processor.retried.Load(), DeadLettered: d.processor.letters.stored.Load(), Outage: d.outage()}
	// With nothing pending, another replica has since stored the letter.
	if err := d.processor.letters.fault(); err != nil && s.PendingAcks > 0 {
		s.Degraded = fmt.Errorf("a dead letter cannot be stored, so its message is retried: %w", err)
	} else if shortfall := d.shared.Link.Shortfall(d.Stream); shortfall != "" {
		s.Degraded = errors.New(shortfall)
	}
	s.Fault = cmp.Or(s.Fault, d.workers.pool.Fault())
	return s
}

func (d *Durable) open(ctx context.Context) error {
	if err := d.needs.open(); err != nil {
		return err
	}
	if err := d.Feed.Open(ctx); err != nil {
		return err
	}
	d.shared.Letters.Prepare(ctx, d.Stream)
	// Second, so that in an account with room for one more stream, the dead letters get it.
	d.shared.History.Open(d.Stream)
	return nil
}

func (d *Durable) start(budget pull.Budget) {
	d.log.Info("consuming", zap.Int("workers", d.processor.config.Workers))
	d.workers.start(d, d.handleNext)
	d.Feed.Start(budget)
	d.shared.Link.Go(func(ctx context.Context) { d.needs.watch(ctx, d.shared.Stop.Draining()) })
	d.shared.Link.Go(d.logOutages)
}

func (d *Durable) outage() bool { return d.processor.judge.Outage(d.processor.durable(), time.Now()) }

// logOutages logs the beginning and the end of each outage, until ctx ends.
func (d *Durable) logOutages(ctx context.Context) {
	for logged := false; wait.Sleep(ctx, d.shared.Timers.Blame.Turn); {
		switch outage := d.outage(); {
		case outage == logged:
		case outage:
			logged = true
			d.log.Error("every message is failing, which is taken for an outage: failures cost no attempts, and retries are slowed until one succeeds")
		default:
			logged = false
			d.log.Info("the outage is over")
		}
	}
}

func (d *Durable) handleNext(ctx context.Context, w *handle.Worker) (more bool) {
	delivery, ok := d.Feed.Next(ctx)
	if ok {
		defer delivery.LeftWorker() // also after runtime.Goexit
		d.processor.process(ctx, delivery, w)
	}
	return ok
}

func (d *Durable) fault() error { return d.Stats().Fault }

func (d *Durable) drain(ctx context.Context) error {
	d.Feed.Drain(ctx)
	var handedBack, running int
	unfinished := d.workers.stop(ctx, func(unwind context.Context) int {
		handedBack, running = d.Feed.Sweep(unwind)
		return handedBack + running
	})
	if unfinished > 0 {
		return fmt.Errorf("%d messages were handed back, and %d handlers are still running", handedBack, running)
	}
	return nil
}
