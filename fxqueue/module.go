package fxqueue

import (
	"cmp"
	"fmt"
	"slices"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
	"github.com/fxgrace/fxgrace/internal/meters"
	"github.com/fxgrace/fxgrace/internal/wiring"
)

// Module provides [Options] and a [*Client], and runs every [Consumer] and
// [Subscription] in the graph. It needs fxdrain.Module. A value that is provided
// without its helper, such as [AsConsumer], or hidden by fx.Private, fails the start.
var Module = fx.Module("fxqueue",
	fxdrain.In(fxdrain.Resources),
	fx.Provide(
		fx.Annotate(newOptions, fx.ParamTags(`optional:"true"`)),
		provideClient,
		// For fxops, which would link NATS into every app if it imported this package.
		fx.Annotate((*Client).Handler, fx.ResultTags(`name:"fxqueue.routes"`)),
		fxhealth.AsCheck((*Client).check),
	),
	wiring.Options[Options](),
	wiring.Receives[Consumer]("fxqueue.AsConsumer or fxqueue.AsConsumers"),
	wiring.Receives[Subscription]("fxqueue.AsSubscription"),
	wiring.Receives[Stream]("fxqueue.AsStream"),
	wiring.Receives[Middleware]("fxqueue.AsMiddleware"),
	fx.Module("fxqueue.consumers", fxdrain.In(fxdrain.Consumers), fx.Invoke(register)),
	fx.Module("fxqueue.replays", fxdrain.In(fxdrain.Consumers), fx.Invoke(awaitReplays)),
)

// AsConsumer marks a constructor that returns a [Consumer], for fx.Provide.
func AsConsumer(constructor any) any {
	return wiring.As[Consumer]("fxqueue.AsConsumer", "fxqueue.consumers", constructor)
}

// AsConsumers marks a constructor that returns a []Consumer, such as one for each partition.
func AsConsumers(constructor any) any {
	return wiring.As[[]Consumer]("fxqueue.AsConsumers", "fxqueue.consumerLists", constructor)
}

// AsSubscription marks a constructor that returns a [Subscription], for fx.Provide.
func AsSubscription(constructor any) any {
	return wiring.As[Subscription]("fxqueue.AsSubscription", "fxqueue.subscriptions", constructor)
}

// AsStream marks a constructor that returns a [Stream], for fx.Provide.
func AsStream(constructor any) any {
	return wiring.As[Stream]("fxqueue.AsStream", "fxqueue.streams", constructor)
}

// AsMiddleware marks a constructor that returns a [Middleware], for fx.Provide.
func AsMiddleware(constructor any) any {
	return wiring.As[Middleware]("fxqueue.AsMiddleware", "fxqueue.middleware", constructor)
}

type clientParams struct {
	fx.In

	Lifecycle  fx.Lifecycle
	Options    Options
	Sequence   *fxdrain.Sequence
	Streams    []Stream `group:"fxqueue.streams"`
	Logging    fxdrain.Logging
	Tracers    trace.TracerProvider          `optional:"true"`
	Propagator propagation.TextMapPropagator `optional:"true"`
	Timers     *timers                       `optional:"true"` // only from tests
}

// provideClient appends its hook at once, so that the connection opens before,
// and closes after, every resource that depends on it.
func provideClient(p clientParams) (*Client, error) {
	tracing, t := handle.NewTracing(p.Tracers, p.Propagator, subjectsOf(p.Streams)), cmp.Or(p.Timers, new(defaultTimers()))
	c, err := newClient(p.Options.withDefaults(), p.Streams, p.Sequence, tracing, p.Logging.Logger("fxqueue"), *t)
	if err != nil {
		return nil, fmt.Errorf("fxqueue: %w", err)
	}
	p.Lifecycle.Append(fx.Hook{OnStart: c.open, OnStop: c.close})
	p.Sequence.OnOutcome(c.closeIfNeverOpened)
	if !c.options.DisableConsumers {
		p.Lifecycle.Append(fx.Hook{OnStop: c.group.Finish})
	}
	return c, nil
}

func awaitReplays(lc fx.Lifecycle, c *Client) { lc.Append(fx.Hook{OnStop: c.replayer.Drain}) }

type registerParams struct {
	fx.In

	Lifecycle     fx.Lifecycle
	Client        *Client
	Middleware    []Middleware     `group:"fxqueue.middleware"`
	Probes        *fxhealth.Probes `optional:"true"`
	Consumers     []Consumer       `group:"fxqueue.consumers"`
	ConsumerLists [][]Consumer     `group:"fxqueue.consumerLists"`
	Subscriptions []Subscription   `group:"fxqueue.subscriptions"`
	Meters        meters.Providers
}

// register runs once every constructor has, and gives the Client its consumers.
func register(p registerParams) (err error) {
	c := p.Client
	r := registrar{client: c, probes: p.Probes}
	if err := p.Meters.Each(r.durations.Add); err != nil {
		return fmt.Errorf("fxqueue: %w", err)
	}
	r.middleware, err = sortMiddleware(p.Middleware)
	if err == nil {
		err = r.addAll(append(slices.Concat(p.ConsumerLists...), p.Consumers...), p.Subscriptions)
	}
	if err != nil {
		return fmt.Errorf("fxqueue: %w", err)
	}
	if !c.options.DisableConsumers {
		p.Lifecycle.Append(fx.Hook{OnStart: c.startConsumers, OnStop: c.drainConsumers})
	}
	return p.Meters.Each(func(m metric.MeterProvider) error { return observe(m.Meter(handle.Scope), c) })
}
