package fxqueue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/consume"
	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/fxqueue/internal/history"
	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// Client is the app's one connection to NATS, and the way to its consumers and
// dead letters. [Module] provides it. It is open from before the first OnStart hook
// of whatever depends on it until after the last OnStop, and reconnects for as
// long as that. It is safe for concurrent use.
type Client struct {
	options Options
	hosts   string // the brokers, without their secrets
	streams []Stream
	seq     *fxdrain.Sequence
	tracing *handle.Tracing // nil without a tracer
	log     *zap.Logger

	link     *broker.Link
	opened   atomic.Bool // its start hook has run
	letters  *letters.Store
	replayer *letters.Replayer
	group    *consume.Group
	starting *broker.Step // of the group

	// These are added after newClient, since consumers may depend on the Client, and before the start.
	durables    []*consume.Durable // sorted by stream and name
	subscribers []*consume.Subscriber
}

// timers are the fixed waits of the internal packages. Only this package's tests change them.
type timers struct {
	Broker  broker.Timers
	History history.Timers
	Consume consume.Timers
	Letters letters.Timers
}

func defaultTimers() timers {
	return timers{broker.DefaultTimers(), history.DefaultTimers(), consume.DefaultTimers(), letters.DefaultTimers()}
}

// newClient gives each internal package its share of the options. It reads the files that they name, and dials nothing.
func newClient(o Options, streams []Stream, seq *fxdrain.Sequence, tracing *handle.Tracing, log *zap.Logger, t timers) (*Client, error) {
	if err := errors.Join(o.validate(), validateStreams(streams)); err != nil {
		return nil, err
	}
	dial, err := o.natsOptions()
	if err != nil {
		return nil, err
	}
	c := &Client{options: o, streams: streams, seq: seq, tracing: tracing, log: log}
	if c.hosts, err = hosts(dial.Servers); err != nil {
		return nil, err
	}
	var declared []broker.Stream
	for _, s := range streams {
		declared = append(declared, broker.Stream(s))
	}
	c.link = broker.New(broker.Config{
		NATS: dial, Hosts: c.hosts, Domain: o.Domain, Streams: declared, Optional: o.OptionalCheck,
		ConnectTimeout: o.ConnectTimeout, PublishTimeout: o.PublishTimeout, MaxPendingPublishes: o.MaxPendingPublishes,
		TraceSend: tracing.StartSend, Stopping: seq.Draining(), Fail: seq.Stop, Log: log, Timers: t.Broker,
	})
	report := seq.Counter("messages")
	lettersConfig := letters.Config{Stream: o.DeadLetterStream, Domain: o.Domain, Timeout: o.PublishTimeout, Log: log, Timers: t.Letters}
	if !o.DisableHistory {
		lettersConfig.History = new(history.SideStream(o.DeadLetterStream + "_HISTORY"))
	}
	c.letters = letters.NewStore(c.link, lettersConfig)
	c.replayer = letters.NewReplayer(c.letters, letters.ReplayConfig{Consumer: c.consumerOf, Stopping: seq.Draining(), Unwind: seq.Unwind, Report: report})
	c.group = consume.NewGroup(consume.Config{
		Link: c.link, Letters: c.letters, Stop: seq, Report: report, ExitWhenHung: o.ExitWhenHung, Log: log, Timers: t.Consume,
		History: history.New(c.link, history.Config{
			Stream: o.DeadLetterStream + "_HISTORY", ProgressStream: o.DeadLetterStream + "_PROGRESS",
			Disabled: o.DisableHistory, Timeout: o.PublishTimeout, Log: log, Timers: t.History,
		}),
	})
	return c, nil
}

// Conn returns the connection, for core NATS calls. Do not close or drain it.
// A constructor may call Conn, which then dials without waiting for the start.
func (c *Client) Conn() *nats.Conn { return c.link.Conn() }

// JetStream returns the JetStream API on [Client.Conn], for key-value buckets
// and other calls of the app's own.
func (c *Client) JetStream() jetstream.JetStream { return c.link.JetStream() }

func (c *Client) open(ctx context.Context) error {
	c.opened.Store(true)
	c.log.Info("options", append(c.options.fields(), zap.String("brokers", c.hosts))...)
	settings.Warn(c.log, Options{})
	var consumed []string
	for _, d := range c.durables {
		consumed = append(consumed, d.Stream)
	}
	return c.link.Open(ctx, slices.Compact(consumed), func(ctx context.Context) error {
		if c.options.DisableConsumers {
			return nil
		}
		return c.group.Reserve(ctx)
	})
}

func (c *Client) startConsumers(ctx context.Context) (err error) {
	c.starting, err = c.link.Step(ctx, c.group.Start)
	return err
}

func (c *Client) drainConsumers(ctx context.Context) error {
	if !c.starting.End() {
		return nil // an optional broker never came
	}
	return c.group.Drain(ctx)
}

func (c *Client) close(ctx context.Context) error {
	if err := c.link.Close(ctx, c.group.Unconfirmed); err != nil {
		return fmt.Errorf("fxqueue: %w", err)
	}
	return nil
}

// closeIfNeverOpened ends a connection that a constructor dialled, when the start
// failed before it came to our hook. fx then runs neither open nor close.
func (c *Client) closeIfNeverOpened(fxdrain.Report) {
	if !c.opened.Load() {
		c.link.Disconnect()
	}
}

func (c *Client) check() fxhealth.Check {
	return fxhealth.Check{Name: "nats", Optional: c.options.OptionalCheck, Run: func(ctx context.Context) error {
		if err := c.link.Check(ctx); err != nil {
			return err
		}
		return c.group.Check()
	}}
}
