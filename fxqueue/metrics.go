package fxqueue

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
)

var consumerStates = [...]ConsumerState{StateStarting, StateConsuming, StatePaused, StateStalled, StateOutage, StateDegraded, StateFailing, StateStopping, StateDisabled}

// observe reports snapshots of counts that are kept anyway, so a message pays nothing for it.
func observe(meter metric.Meter, c *Client) error {
	var (
		all  []metric.Observable
		errs []error
	)
	keep := func(instrument metric.Int64Observable, err error) metric.Int64Observable {
		all, errs = append(all, instrument), append(errs, err)
		return instrument
	}
	about, unit := metric.WithDescription, metric.WithUnit("{message}")
	var (
		inFlight      = keep(meter.Int64ObservableUpDownCounter("fxgrace.queue.in_flight", about("Handlers that are running."), unit))
		handled       = keep(meter.Int64ObservableCounter("fxgrace.queue.handled", about("Messages whose handler succeeded."), unit))
		failed        = keep(meter.Int64ObservableCounter("fxgrace.queue.failed", about("Attempts that ended in an error or a panic."), unit))
		retried       = keep(meter.Int64ObservableCounter("fxgrace.queue.retried", about("Failed messages that were scheduled for another attempt."), unit))
		deadLettered  = keep(meter.Int64ObservableCounter("fxgrace.queue.dead_lettered", about("Messages stored as dead letters."), unit))
		lost          = keep(meter.Int64ObservableCounter("fxgrace.queue.lost", about("Messages that a stream removed unhandled, or that a widened filter skipped. Replicas count the same removals."), unit))
		dropped       = keep(meter.Int64ObservableCounter("fxgrace.queue.dropped", about("Core NATS messages that were received and never handled."), unit))
		publishFailed = keep(meter.Int64ObservableCounter("fxgrace.queue.publish_failed", about("Publishes that no stream confirmed."), unit))
		status        = keep(meter.Int64ObservableUpDownCounter("fxgrace.queue.consumer.status",
			about("1 for the state that the consumer is in on this replica, and 0 for the others."), metric.WithUnit("{consumer}")))
		// What the server counts is a gauge, since every replica reports the same number.
		lag     = keep(meter.Int64ObservableGauge("fxgrace.queue.consumer.lag", about("Messages that the server has yet to deliver to any replica."), unit))
		pending = keep(meter.Int64ObservableGauge("fxgrace.queue.consumer.pending_acks",
			about("Messages that are delivered and not acked, on all replicas, including those that wait for a retry."), unit))
		age = keep(meter.Int64ObservableGauge("fxgrace.queue.consumer.oldest_age",
			about("Time since the stream stored the oldest message that is not acked. Take the highest of the replicas."), metric.WithUnit("s")))
		stored = keep(meter.Int64ObservableGauge("fxgrace.queue.dead_letters.stored",
			about("Dead letters in their stream."), unit))
	)
	if err := errors.Join(errs...); err != nil {
		return err
	}
	_, err := meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		observeRuns := func(runs handle.Stats, labels metric.ObserveOption) {
			o.ObserveInt64(inFlight, runs.Running, labels)
			o.ObserveInt64(handled, runs.Handled, labels)
			o.ObserveInt64(failed, runs.Failed, labels)
		}
		o.ObserveInt64(publishFailed, c.link.FailedPublishes())
		for _, s := range c.subscribers {
			labels := metric.WithAttributes(attribute.String("subscription", s.Subject), attribute.String("queue", s.Queue))
			observeRuns(s.Handler.Stats(), labels)
			o.ObserveInt64(dropped, s.Dropped(), labels)
		}
		letterCounts := c.countLetters(ctx)
		for _, d := range c.durables {
			labels, stats, now := consumerLabels(d.Stream, d.Name), d.Stats(), c.statusOf(d)
			observeRuns(d.Handler.Stats(), labels)
			o.ObserveInt64(retried, stats.Retried, labels)
			o.ObserveInt64(deadLettered, stats.DeadLettered, labels)
			o.ObserveInt64(lost, stats.Lost, labels)
			for _, state := range consumerStates {
				var is int64
				if now.State == state {
					is = 1
				}
				o.ObserveInt64(status, is, consumerLabels(d.Stream, d.Name, attribute.String("state", string(state))))
			}
			if now.State != StateStarting && now.State != StateDisabled { // which have not heard from the server
				o.ObserveInt64(lag, int64(now.Lag), labels)
				o.ObserveInt64(pending, int64(now.PendingAcks), labels)
				o.ObserveInt64(age, int64(now.OldestAge.Seconds()), labels)
			}
			if letterCounts != nil {
				o.ObserveInt64(stored, int64(letterCounts[placeOf(d)]), labels)
			}
		}
		return nil
	}, all...)
	return err
}

func consumerLabels(stream, name string, more ...attribute.KeyValue) metric.ObserveOption {
	return metric.WithAttributes(append(more, attribute.String("stream", stream), attribute.String("consumer", name))...)
}
