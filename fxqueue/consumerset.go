package fxqueue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
)

// maxOpening is how many consumers open at once.
const maxOpening = 64

// consumerSet is everything that takes messages. It is one hook, so that consumers
// and subscriptions drain side by side. It is filled before the app starts, and
// does not change after.
type consumerSet struct {
	conn     *connection
	seq      *fxdrain.Sequence
	report   *fxdrain.Counter
	probes   *fxhealth.Probes // nil without fxhealth.Module
	handlers *handlers
	outcomes *outcomes
	logging  atomic.Int64 // goroutines of logAbandoned

	durables    []*durable // sorted by stream and name
	subscribers []*subscriber
}

func newConsumerSet(conn *connection, letters *letterStore, seq *fxdrain.Sequence) *consumerSet {
	return &consumerSet{conn: conn, seq: seq, report: seq.Counter("messages"), handlers: &handlers{}, outcomes: newOutcomes(conn, letters)}
}

// fill is apart from newConsumerSet because consumers may depend on the Client.
func (s *consumerSet) fill(h *handlers, probes *fxhealth.Probes, consumers []Consumer, subscriptions []Subscription) error {
	s.handlers, s.probes = h, probes
	var errs []error
	seen := map[string]bool{}
	note := func(name string, shared bool, invalid error) {
		if invalid != nil {
			errs = append(errs, fmt.Errorf("%s: %w", name, invalid))
		} else if shared && seen[name] {
			errs = append(errs, fmt.Errorf("%s is provided twice, and its handlers would each get some of the messages: rename or remove one", name))
		}
		seen[name] = true
	}
	for _, consumer := range consumers {
		d := newDurable(s, consumer.withDefaults(s.conn.options))
		note(d.name, true, errors.Join(d.validate(), d.handler.err))
		s.durables = append(s.durables, d)
	}
	slices.SortFunc(s.durables, func(a, b *durable) int { return cmp.Or(cmp.Compare(a.Stream, b.Stream), cmp.Compare(a.Name, b.Name)) })
	for _, subscription := range subscriptions {
		sub := newSubscriber(s, subscription.withDefaults(s.conn.options))
		note(sub.name, sub.Queue != "", errors.Join(sub.validate(), sub.handler.err))
		s.subscribers = append(s.subscribers, sub)
	}
	return errors.Join(errs...)
}

// find returns nil if the app has no such consumer.
func (s *consumerSet) find(stream, name string) *durable {
	if i := slices.IndexFunc(s.durables, func(d *durable) bool { return d.Stream == stream && d.Name == name }); i >= 0 {
		return s.durables[i]
	}
	return nil
}

// warnUnmarked points out what is in the graph but not in its group. An app
// may provide one both ways, to replay it.
func (s *consumerSet) warnUnmarked(c Consumer, sub Subscription) {
	if c.Handle != nil && s.find(c.Stream, c.Name) == nil {
		s.conn.log.Warn("a consumer does not run: wrap its constructor in fxqueue.AsConsumer",
			zap.String("stream", c.Stream), zap.String("consumer", c.Name))
	}
	if sub.Handle != nil && !slices.ContainsFunc(s.subscribers, func(r *subscriber) bool { return r.Subject == sub.Subject && r.Queue == sub.Queue }) {
		s.conn.log.Warn("a subscription does not run: wrap its constructor in fxqueue.AsSubscription",
			zap.String("subscription", sub.Subject), zap.String("queue", sub.Queue))
	}
}

// showStates puts each consumer's state in the ready probe's answer.
func (s *consumerSet) showStates() {
	if s.probes == nil {
		return
	}
	for _, d := range s.durables {
		s.probes.AddDetail("consumer "+d.Stream+"/"+d.Name, func() string { return string(d.status().State) })
	}
}

// reserve makes the durables that would miss what is published before they exist.
// It runs before anything that depends on the Client can publish.
func (s *consumerSet) reserve(ctx context.Context) error {
	if s.conn.options.DisableConsumers {
		return nil
	}
	return s.openEach(ctx, func(ctx context.Context, d *durable) error { return d.binding.reserve(ctx) })
}

// lookUpStreams returns the settings of the consumed streams, or nil for one that it cannot see.
func (s *consumerSet) lookUpStreams(ctx context.Context) map[string]*jetstream.StreamConfig {
	streams := map[string]*jetstream.StreamConfig{}
	for _, d := range s.durables {
		if _, seen := streams[d.Stream]; !seen {
			_ = s.conn.callOnce(ctx, func(ctx context.Context) (err error) { // they are only for warnings
				streams[d.Stream], err = d.binding.stream(ctx)
				return err
			})
		}
	}
	return streams
}

// openEach calls open for the durables side by side, since on a cluster each new
// one waits for an election. Each gets ConnectTimeout, and the first error ends all.
func (s *consumerSet) openEach(ctx context.Context, open func(context.Context, *durable) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		all    sync.WaitGroup
		failed sync.Once
		first  error
	)
	turns := make(chan struct{}, maxOpening)
	for _, d := range s.durables {
		turns <- struct{}{}
		all.Go(func() {
			defer func() { <-turns }()
			own, release := s.conn.limitStart(ctx)
			defer release()
			if err := open(own, d); err != nil {
				failed.Do(func() { first = fmt.Errorf("fxqueue: %s: %w", d.name, err) })
				cancel()
			}
		})
	}
	all.Wait()
	return first
}

// start does all that can fail before it lets any handler run.
func (s *consumerSet) start(ctx context.Context) error {
	streams := s.lookUpStreams(ctx)
	if err := s.openEach(ctx, func(ctx context.Context, d *durable) error { return d.open(ctx, streams[d.Stream]) }); err != nil {
		return err
	}
	ctx, cancel := s.conn.limitStart(ctx)
	defer cancel()
	for _, sub := range s.subscribers {
		if err := sub.open(ctx); err != nil {
			return fmt.Errorf("fxqueue: %s: %w", sub.name, err)
		}
	}
	budget := newByteBudget(len(s.durables), s.conn.conn.MaxPayload())
	for _, d := range s.durables {
		d.start(budget)
	}
	for _, sub := range s.subscribers {
		sub.start()
	}
	return nil
}

func (s *consumerSet) drain(ctx context.Context) error {
	errs := make([]error, len(s.durables)+len(s.subscribers))
	var all sync.WaitGroup
	for i, d := range s.durables {
		all.Go(func() { errs[i] = d.drain(ctx) })
	}
	for i, sub := range s.subscribers {
		all.Go(func() { errs[len(s.durables)+i] = sub.drain(ctx) })
	}
	all.Wait()
	return errors.Join(append(errs, s.outcomes.close(ctx))...)
}

// logAbandoned logs the stacks of the handlers that a drain gave up on. Reading
// them can take longer than the hook has left, so it waits only a moment, and
// leaves the rest to finish.
func (s *consumerSet) logAbandoned(workers *workerPool) {
	s.logging.Add(1)
	logged := make(chan struct{})
	go func() {
		defer close(logged)
		defer s.logging.Add(-1)
		workers.logAbandoned()
	}()
	select {
	case <-logged:
	case <-time.After(s.seq.Unwind() / 4):
	}
}

// finish runs just before the connection closes.
func (s *consumerSet) finish(ctx context.Context) error {
	var errs []error
	for _, d := range s.durables {
		errs = append(errs, d.finish(ctx))
	}
	// If this gives up, the drain's error has already counted the handlers.
	ctx, cancel := context.WithTimeout(ctx, replyTimeout)
	defer cancel()
	until(ctx, func() bool { return s.logging.Load() == 0 })
	return errors.Join(errs...)
}

// unconfirmed counts the acks that the server has yet to confirm.
func (s *consumerSet) unconfirmed() (acks int) {
	for _, d := range s.durables {
		acks += d.ledger.unconfirmed()
	}
	return acks
}

// reportHung stops the app if it has asked for that. Readiness fails in any case.
func reportHung(conn *connection, name string) {
	if conn.options.ExitWhenHung {
		conn.stop(fmt.Errorf("fxqueue: %s: %w", name, errHung))
	}
}

// health joins the faults that keep this replica from consuming.
func (s *consumerSet) health() error {
	errs := []error{s.conn.denials.inboxError()}
	for _, sub := range s.subscribers {
		if err := sub.fault(); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", sub.name, err))
		}
	}
	for _, d := range s.durables {
		if err := d.fault(); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", d.name, err))
		}
	}
	return errors.Join(errs...)
}
