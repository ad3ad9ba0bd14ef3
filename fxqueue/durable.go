package fxqueue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
)

// durable runs a Consumer. It wires these parts together, starts them and stops
// them. Each part owns its state, and calls only those below it.
//
//	workerPool  the goroutines that take messages from the ledger
//	dropWatcher keeps the messages that the server gives up on
//	outcome     runs the handler on a worker, and decides what its result means
//	needs       follows the checks in Consumer.Needs
//	monitor     logs faults, stalls and settings that are not the code's
//	source      decides when to pull, and when to hand messages back
//	inbox       takes the server's deliveries, statuses and confirmations
//	puller      the one open pull
//	pauses      why the consumer is paused
//	acker       sends acks, NAKs and heartbeats
//	binding     follows the durable on the server
//	ledger      each message in hand, from delivery to confirmed ack
type durable struct {
	Consumer
	name string // for errors
	conn *connection
	seq  *fxdrain.Sequence
	log  *zap.Logger

	handler *handler
	workers *workerPool
	drops   *dropWatcher
	outcome *outcome
	needs   *needs
	monitor *monitor
	source  *source
	inbox   *inbox
	puller  *puller
	pauses  *pauses
	acks    *acker
	binding *binding
	ledger  *ledger

	stopSource   context.CancelFunc
	logAbandoned func(*workerPool)
}

func newDurable(set *consumerSet, c Consumer) *durable {
	conn := set.conn
	log := conn.log.With(zap.String("stream", c.Stream), zap.String("consumer", c.Name))
	d := &durable{Consumer: c, name: fmt.Sprintf("consumer %q of stream %q", c.Name, c.Stream), conn: conn, seq: set.seq, log: log, logAbandoned: set.logAbandoned}

	d.ledger = newLedger(2 * (c.Workers + maxAhead))
	d.binding = newBinding(conn, c, d.ledger, log)
	d.acks = &acker{conn: conn, ledger: d.ledger, binding: d.binding, report: set.report}
	d.pauses = &pauses{ledger: d.ledger, changed: make(chan struct{}, 1)}
	d.puller = newPuller(conn, c)
	d.source = &source{
		conn: conn, binding: d.binding, ledger: d.ledger, acks: d.acks, puller: d.puller, pauses: d.pauses,
		pace: &pace{}, workers: c.Workers, log: log, stopped: make(chan struct{}),
	}
	d.monitor = &monitor{consumer: c, log: log}
	d.needs = &needs{
		names: c.Needs, probes: set.probes, log: log, wake: make(chan struct{}, 1),
		setPause: func(reason string) { d.pauses.set(pausedByNeeds, reason) },
	}
	d.outcome = set.outcomes.forConsumer(c, d.acks, d.source.pace, d.needs.excuses, log)
	d.drops = &dropWatcher{outcome: d.outcome}
	d.inbox = &inbox{binding: d.binding, ledger: d.ledger, acks: d.acks, puller: d.puller, filter: c.ownFilter(), expect: d.outcome.expect, log: log}
	d.handler = set.handlers.forConsumer(c)
	d.workers = newWorkerPool(d.handler, c.Workers, c.Timeout, log)
	return d
}

// open does all that can fail, and asks for no message. stream is nil if we could not look at it.
func (d *durable) open(ctx context.Context, stream *jetstream.StreamConfig) error {
	if err := d.needs.open(); err != nil {
		return err
	}
	if err := d.binding.open(ctx); err != nil {
		return err
	}
	d.observe()
	if info, _ := d.binding.state(); stream != nil {
		auditStream(d.log, *stream, info.Config)
	}
	if err := d.outcome.open(ctx); err != nil {
		return err
	}
	d.watchRights()
	return d.inbox.subscribe(d.conn.conn)
}

// watchRights lasts as long as the connection. A denied pull or ack gets no answer but this.
func (d *durable) watchRights() {
	d.conn.denials.onPublish(d.puller.right, func(e *deniedError) { d.puller.fail(e) })
	for _, subject := range ackSubjects(d.Consumer) {
		d.conn.denials.onPublish(subject, func(e *deniedError) {
			if e.operation == opPublish && d.acks.denied.CompareAndSwap(nil, e) {
				signal(d.pauses.changed)
				d.binding.lookSoon() // which has the monitor log it
			}
		})
	}
}

// start leaves goroutines that the connection waits for as it closes.
func (d *durable) start(budget byteBudget) {
	d.log.Info("consuming", zap.Int("workers", d.Workers))
	d.workers.start(d.handleNext)
	ctx, background := d.conn.ctx, &d.conn.background
	var pulling context.Context
	pulling, d.stopSource = context.WithCancel(ctx)
	background.Go(func() { d.source.run(pulling, budget) })
	background.Go(func() { d.acks.run(ctx) })
	background.Go(func() { d.binding.watch(ctx, d.observe) })
	background.Go(func() { d.needs.watch(ctx, d.conn.draining) })
	background.Go(func() { d.workers.watch(ctx, func() { reportHung(d.conn, d.name) }) })
}

func (d *durable) handleNext(w *worker) bool {
	m := d.ledger.start()
	if m == nil {
		select {
		case <-d.ledger.startable:
			return true
		case <-d.workers.ctx.Done():
			return false
		}
	}
	defer d.ledger.returned(m)
	d.outcome.process(d.workers.ctx, m, w)
	return true
}

// drain lets the open pull end and the workers finish. Pulling stopped when the
// stop began. Acks are confirmed, and late messages handed back, until the
// connection closes.
func (d *durable) drain(ctx context.Context) error {
	select {
	case <-d.source.stopped:
	case <-ctx.Done():
	}
	d.stopSource()
	d.ledger.close()

	unwind, cancel := context.WithTimeout(context.WithoutCancel(ctx), d.seq.Unwind())
	defer cancel()
	d.workers.stop(unwind)
	until(unwind, func() bool { return d.ledger.backlog().settling == 0 })

	back, handedBack, stuck := d.ledger.sweep()
	var delay time.Duration
	if open, _ := d.puller.state(); open {
		delay = pullExpiry // or our own pull would bring them straight back
	}
	d.acks.nak(delay, back...)
	if handedBack+stuck == 0 {
		return nil
	}
	d.acks.report.AddAbandoned(handedBack + stuck)
	d.logAbandoned(d.workers)
	return fmt.Errorf("fxqueue: %s did not finish in time: %d messages were handed back, and %d handlers are still running", d.name, handedBack, stuck)
}

// finish waits for a pull that outlasted drain, and reports the messages that
// the server may take to be with us. They would wait for its AckWait. It also
// waits for the letters of messages that the server has given up on.
func (d *durable) finish(ctx context.Context) error {
	until(ctx, func() bool { open, _ := d.puller.state(); return !open })
	if b := d.ledger.backlog(); b.busy() == 0 {
		d.source.unpin(ctx)
	}
	var errs []error
	if open, lost := d.puller.state(); open || lost {
		errs = append(errs, fmt.Errorf("fxqueue: %s: %w, so any messages that it took wait for AckWait", d.name, errUnanswered))
	}
	if n := d.source.unconfirmed.Load(); n > 0 {
		errs = append(errs, fmt.Errorf("fxqueue: %s: the server did not confirm that %d messages were handed back, so they may wait for AckWait", d.name, n))
	}
	if err := d.drops.finish(ctx); err != nil {
		errs = append(errs, fmt.Errorf("fxqueue: %s: %w", d.name, err))
	}
	return errors.Join(errs...)
}

// brokerFault says what on the broker's side keeps this replica from consuming, or is nil.
func (d *durable) brokerFault() error {
	_, lookup := d.binding.state()
	return cmp.Or(d.acks.denial(), lookup, d.source.pullFault())
}

// fault says why this replica cannot consume, or is nil.
func (d *durable) fault() error { return cmp.Or(d.brokerFault(), d.workers.fault()) }

func (d *durable) observe() {
	d.drops.listen(d.binding.terms())
	info, _ := d.binding.state()
	d.monitor.observe(info, d.brokerFault(), d.ledger.backlog().busy() == 0 && d.pauses.reason() == "")
}
