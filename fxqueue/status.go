package fxqueue

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/consume"
	"github.com/fxgrace/fxgrace/fxqueue/internal/pull"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
)

// ErrUnknownConsumer is the error of a call that names a consumer which the app does not provide.
var ErrUnknownConsumer = errors.New("the app has no such consumer")

// ConsumerState says what a consumer is doing on this replica.
type ConsumerState string

// The states of a consumer.
const (
	// StateStarting lasts until the consumer has found its durable.
	StateStarting ConsumerState = "starting"
	// StateConsuming means that the consumer takes messages as they come.
	StateConsuming ConsumerState = "consuming"
	// StatePaused follows [Client.Pause], a pause on the server, or a check in Consumer.Needs that is not up.
	StatePaused ConsumerState = "paused"
	// StateStalled means that the server holds messages back from all replicas. The app stays ready.
	StateStalled ConsumerState = "stalled"
	// StateOutage means that several messages have failed here and none has succeeded since.
	// Their failures cost no attempts, and retries are slowed. The app stays ready.
	StateOutage ConsumerState = "outage"
	// StateDegraded means that good messages flow, and something is wrong with the
	// dead letters. The app stays ready.
	StateDegraded ConsumerState = "degraded"
	// StateFailing means that this replica cannot consume. The check "nats" fails.
	StateFailing ConsumerState = "failing"
	// StateStopping begins with the app's stop.
	StateStopping ConsumerState = "stopping"
	// StateDisabled follows from Options.DisableConsumers.
	StateDisabled ConsumerState = "disabled"
)

// ConsumerStatus describes one consumer of the app.
type ConsumerStatus struct {
	Stream, Name string
	State        ConsumerState
	// Reason says why the consumer is paused, stalled, in an outage, degraded or failing.
	Reason string
	// Lag is how many messages the server has yet to deliver, and PendingAcks how
	// many it has delivered that are not acked, those that wait for a retry
	// included. Both cover all replicas, and are normally at most five seconds old.
	Lag         uint64
	PendingAcks int
	// OldestAge is how long ago the stream stored the oldest of those messages, in whole
	// seconds, or zero. It can be too low if that message went to another replica.
	OldestAge time.Duration
}

// Consumers describes the app's consumers, in order of stream and name. It does not wait for the broker.
func (c *Client) Consumers() []ConsumerStatus {
	all := make([]ConsumerStatus, len(c.durables))
	for i, d := range c.durables {
		all[i] = c.statusOf(d)
	}
	return all
}

// Pause has a consumer on this replica start no more handlers, until
// [Client.Resume]. Running handlers finish, and buffered messages go back to the
// stream. Pause does not wait for either. It may be called before the start, from
// an OnStart hook. The route of [Client.Handler] pauses all replicas instead.
func (c *Client) Pause(stream, name string) error {
	return c.setPauseByName(stream, name, pausedByRequest)
}

const pausedByRequest = "paused by request"

// Resume undoes [Client.Pause]. The consumer still waits for its Needs, and for
// the end of a pause on the server.
func (c *Client) Resume(stream, name string) error { return c.setPauseByName(stream, name, "") }

func (c *Client) setPauseByName(stream, name, reason string) error {
	d, err := c.durable(stream, name)
	if err != nil {
		return fmt.Errorf("fxqueue: %w", err)
	}
	c.setPause(d, reason)
	return nil
}

// setPause pauses a consumer on this replica, or with no reason resumes it.
func (c *Client) setPause(d *consume.Durable, reason string) {
	if d.Feed.Pause(pull.PausedByRequest, reason) {
		c.log.Info("the consumer was paused or resumed by request", zap.String("stream", d.Stream), zap.String("consumer", d.Name), zap.Bool("paused", reason != ""))
	}
}

// setServerPause pauses or resumes a durable for all replicas, and waits for this one to see that.
func (c *Client) setServerPause(ctx context.Context, d *consume.Durable, paused bool) error {
	ctx, cancel := context.WithTimeout(ctx, c.options.PublishTimeout)
	defer cancel()
	if err := c.link.API(broker.Policy{RetryFor: c.options.PublishTimeout, Insist: true}).SetPaused(ctx, d.Stream, d.Name, paused); err != nil {
		return err
	}
	// A cluster answers before it has applied the change. A feed that is not open makes no looks.
	for d.Stats().Opened && wait.For(ctx, d.Feed.Look()) {
		if pausedOnServer(d) == paused {
			break
		}
	}
	return nil
}

func pausedOnServer(d *consume.Durable) bool {
	info := d.Feed.Info()
	return info != nil && info.Paused
}

// durable finds one of the app's consumers.
func (c *Client) durable(stream, name string) (*consume.Durable, error) {
	for _, d := range c.durables {
		if d.Stream == stream && d.Name == name {
			return d, nil
		}
	}
	return nil, fmt.Errorf("consumer %q of stream %q: %w", name, stream, ErrUnknownConsumer)
}

// statusOf picks the one state that an operator most needs to know, since several can hold at once.
func (c *Client) statusOf(d *consume.Durable) ConsumerStatus {
	stats := d.Stats()
	s := ConsumerStatus{Stream: d.Stream, Name: d.Name, State: StateConsuming, Lag: stats.Lag, PendingAcks: stats.PendingAcks, OldestAge: stats.OldestAge}
	switch {
	case c.options.DisableConsumers:
		s.State = StateDisabled
	case event.Fired(c.seq.Draining()):
		s.State = StateStopping
	case !stats.Opened:
		s.State = StateStarting
	case stats.Fault != nil:
		s.State, s.Reason = StateFailing, redact.Error(stats.Fault).Error()
	case stats.Paused != "":
		s.State, s.Reason = StatePaused, stats.Paused
	case stats.Stalled != "":
		s.State, s.Reason = StateStalled, stats.Stalled
	case stats.Outage:
		s.State, s.Reason = StateOutage, "every message is failing, at no cost in attempts: the log has their errors"
	case stats.Degraded != nil:
		s.State, s.Reason = StateDegraded, redact.Error(stats.Degraded).Error()
	}
	return s
}
