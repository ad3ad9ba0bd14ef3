package fxqueue

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/settings"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// Client is the app's one connection to NATS. It is open from before the first
// OnStart hook of whatever depends on it until after the last OnStop.
type Client struct {
	*connection
	consumers *consumerSet
	letters   *letterStore
	replayer  *replayer

	slots chan struct{} // one for each pending PublishAsync
}

func newClient(o Options, streams []Stream, seq *fxdrain.Sequence, tracing *tracing, log *zap.Logger) (*Client, error) {
	if err := errors.Join(o.validate(), validateStreams(streams)); err != nil {
		return nil, err
	}
	c, err := newConnection(o, streams, seq, tracing, log)
	if err != nil {
		return nil, err
	}
	letters := newLetterStore(c)
	return &Client{
		connection: c, consumers: newConsumerSet(c, letters, seq), letters: letters, replayer: newReplayer(letters, seq, log),
		slots: make(chan struct{}, o.MaxPendingPublishes),
	}, nil
}

// Conn returns the connection, for core NATS calls. Do not close or drain it.
// A constructor may call Conn, which then dials without waiting for the start.
func (c *Client) Conn() *nats.Conn {
	_ = c.dial() // the start reports it
	return c.conn
}

// JetStream returns the JetStream API on [Client.Conn], for key-value buckets
// and other calls of the app's own.
func (c *Client) JetStream() jetstream.JetStream {
	_ = c.dial() // the start reports it
	return c.js
}

func (c *Client) open(ctx context.Context) error {
	c.log.Info("options", append(c.options.fields(), zap.String("brokers", c.brokers))...)
	settings.Warn(c.log, Options{})
	if err := c.dial(); err != nil {
		return fmt.Errorf("fxqueue: %w", err)
	}
	ctx, cancel := c.limitStart(ctx)
	defer cancel()
	err := c.awaitBroker(ctx)
	if err == nil {
		c.checkVersion(c.conn)
		err = c.openStreams(ctx)
	}
	if err != nil {
		c.disconnect()
		return fmt.Errorf("fxqueue: %w", err)
	}
	c.background.Go(c.watchStreams)
	return nil
}

// close waits for what the broker has yet to confirm, and reports what it never did.
func (c *Client) close(ctx context.Context) error {
	until(ctx, func() bool {
		acks, publishes := c.unconfirmed()
		return acks+publishes == 0 && !c.pulling()
	})
	// In this order, a publish that is failing just now is counted at least once.
	acks, publishes := c.unconfirmed()
	publishes += int(c.lostInDrain.Load())

	// nats.go blocks every call while it dials or writes to a dead link.
	closed := usercode.Go(func() error {
		defer c.disconnect()
		return c.flush(ctx)
	})
	var err error
	select {
	case err = <-closed:
	case <-ctx.Done():
		err = ctx.Err()
	}
	// nats.go reports a failed publish only after it has stopped counting it as pending.
	publishes = max(publishes, int(c.lostInDrain.Load()))
	switch {
	case acks+publishes > 0:
		return fmt.Errorf("fxqueue: NATS at %s did not confirm %d acks, whose messages will be delivered again, and %d publishes, which may be lost",
			c.brokers, acks, publishes)
	case err != nil:
		return fmt.Errorf("fxqueue: the last writes may not have reached NATS at %s: %w", c.brokers, err)
	}
	return nil
}

func (c *Client) unconfirmed() (acks, publishes int) {
	return c.consumers.unconfirmed(), int(c.publishing.Load()) + c.js.PublishAsyncPending()
}

func (c *Client) check() fxhealth.Check {
	return fxhealth.Check{Name: "nats", Optional: c.options.OptionalCheck, Run: func(ctx context.Context) error {
		// A round trip, since a black-holed link reads as connected.
		if err := c.callOnce(ctx, c.ping); err != nil {
			return fmt.Errorf("NATS at %s: %w", c.brokers, err)
		}
		return errors.Join(load(&c.streamErr), c.consumers.health())
	}}
}
