package fxqueue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxqueue/internal/consume"
	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/fxqueue/internal/pull"
	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// registrar checks an app's consumers and subscriptions, and adds them to its Client.
type registrar struct {
	client     *Client
	middleware []Middleware // outermost first
	durations  handle.Histograms
	probes     *fxhealth.Probes // nil without fxhealth.Module
}

// addAll reports every mistake at once.
func (r registrar) addAll(consumers []Consumer, subscriptions []Subscription) error {
	var errs []error
	seen := map[string]bool{}
	note := func(name string, sharesMessages bool, invalid error) {
		if invalid != nil {
			errs = append(errs, fmt.Errorf("%s: %w", name, invalid))
		} else if sharesMessages && seen[name] {
			errs = append(errs, fmt.Errorf("%s is provided twice, and its handlers would each get some of the messages: rename or remove one", name))
		}
		seen[name] = true
	}
	slices.SortFunc(consumers, func(a, b Consumer) int { return cmp.Or(cmp.Compare(a.Stream, b.Stream), cmp.Compare(a.Name, b.Name)) })
	for _, c := range consumers {
		note(fmt.Sprintf("consumer %q of stream %q", c.Name, c.Stream), true, r.addConsumer(c.withDefaults(r.client.options)))
	}
	for _, s := range subscriptions {
		note(fmt.Sprintf("subscription to %q in queue %q", s.Subject, s.Queue), s.Queue != "", r.addSubscription(s.withDefaults(r.client.options)))
	}
	return errors.Join(errs...)
}

func (r registrar) addConsumer(c Consumer) error {
	handler, err := r.newHandler(handle.Origin{Stream: c.Stream, Consumer: c.Name}, subject.FilterOf(c.Config), c.Timeout, c.Handle)
	if err = errors.Join(c.validate(), err); err != nil {
		return err
	}
	d := r.client.group.AddDurable(consume.DurableConfig{
		Durable: pull.Durable{Stream: c.Stream, Name: c.Name, Config: c.Config, Update: c.Update, MustExist: c.MustExist},
		Retry:   consume.RetryPolicy{MaxAttempts: c.MaxAttempts, Delay: c.RetryDelay, MaxDelay: c.MaxRetryDelay},
		Handler: handler, Workers: c.Workers, Needs: c.Needs, Probes: r.probes,
	})
	r.client.durables = append(r.client.durables, d)
	if r.probes != nil {
		r.probes.AddDetail("consumer "+c.Stream+"/"+c.Name, func() string { return string(r.client.statusOf(d).State) })
	}
	return nil
}

func (r registrar) addSubscription(s Subscription) error {
	handler, err := r.newHandler(handle.Origin{Subscription: s.Subject, Queue: s.Queue}, nil, s.Timeout, func(ctx context.Context, m *Message) error {
		return handle.Answer(ctx, func() ([]byte, error) { return s.Handle(ctx, m) })
	})
	if err = errors.Join(s.validate(), err); err != nil {
		return err
	}
	r.client.subscribers = append(r.client.subscribers, r.client.group.AddSubscriber(consume.SubscriberConfig{
		Subject: s.Subject, Queue: s.Queue, Handler: handler, Workers: s.Workers, MaxPending: s.MaxPending,
	}))
	return nil
}

func (r registrar) newHandler(origin handle.Origin, filter subject.Filter, timeout time.Duration, f HandlerFunc) (*handle.Handler, error) {
	f, err := chain(r.middleware, f)
	return handle.New(handle.Config{
		Func:   func(ctx context.Context, m *handle.Message) error { return f(ctx, (*Message)(m)) },
		Origin: origin, Filter: filter, Timeout: timeout, Stopping: r.client.seq.Draining(), Tracing: r.client.tracing, Durations: r.durations,
	}), err
}
