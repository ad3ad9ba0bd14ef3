package outbox

import (
	"cmp"
	"database/sql"
	"fmt"
	"regexp"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/meters"
	"github.com/fxgrace/fxgrace/internal/settings"
	"github.com/fxgrace/fxgrace/internal/wiring"
)

// Module provides [Options] and [*Outbox]. It takes the graph's *sql.DB, makes its table
// if that is missing, and relays. It needs fxdrain.Module and fxqueue.Module.
var Module = fx.Module("outbox",
	fxdrain.In(fxdrain.Resources),
	fx.Provide(newOptions, provideOutbox),
	wiring.Options[Options](),
	fx.Module("outbox.flush", fxdrain.In(fxdrain.Workers), fx.Invoke(register)),
)

// Options configures the module. Override it with fx.Decorate. A zero field takes its default.
type Options struct {
	// Table names the table. Services that share a database need one each.
	// Default fxgrace_outbox; OUTBOX_TABLE.
	Table string `env:"OUTBOX_TABLE"`
	// PollInterval is how often an idle relay looks at the table. It looks sooner just
	// after this process has added an event. Default 100ms; OUTBOX_POLL_INTERVAL.
	PollInterval time.Duration `env:"OUTBOX_POLL_INTERVAL"`
}

func newOptions() (Options, error) { return settings.FromEnv(Options{}.withDefaults()) }

func (o Options) withDefaults() Options {
	return Options{Table: cmp.Or(o.Table, defaultTable), PollInterval: cmp.Or(o.PollInterval, 100*time.Millisecond)}
}

// tableName needs no quoting, and leaves room for the names of the indexes.
var tableName = regexp.MustCompile(`^[a-z_][a-z0-9_]{0,49}$`)

func (o Options) validate() error {
	const interval = "Options.PollInterval (OUTBOX_POLL_INTERVAL)"
	switch {
	case !tableName.MatchString(o.Table):
		return fmt.Errorf("Options.Table (OUTBOX_TABLE) is %s: use up to 50 of a-z, 0-9 and _, and choose a schema with search_path", settings.Quote(o.Table))
	case o.PollInterval < 0:
		return fmt.Errorf("%s is %v: use a positive duration", interval, o.PollInterval)
	}
	return settings.CheckUnit(interval, o.PollInterval)
}

type params struct {
	fx.In

	Lifecycle  fx.Lifecycle
	Options    Options
	DB         *sql.DB
	Client     *fxqueue.Client
	Sequence   *fxdrain.Sequence
	Logging    fxdrain.Logging
	Propagator propagation.TextMapPropagator `optional:"true"`
}

// provideOutbox appends its hook at once, so that the table is there before, and is flushed
// after, every resource that depends on the Outbox.
func provideOutbox(p params) (*Outbox, error) {
	o := p.Options.withDefaults()
	if err := o.validate(); err != nil {
		return nil, fmt.Errorf("outbox: %w", err)
	}
	if p.Propagator == nil {
		p.Propagator = propagation.TraceContext{}
	}
	r := newRelay(&table{db: p.DB, name: o.Table}, p.Client, o.PollInterval, p.Sequence.Counter("events"), p.Logging.Logger("outbox"))
	p.Lifecycle.Append(fx.StartStopHook(r.open, r.close))
	return &Outbox{relay: r, insert: r.table.sql(insertSQL), propagator: p.Propagator}, nil
}

type registerParams struct {
	fx.In

	Lifecycle fx.Lifecycle
	Outbox    *Outbox
	Probes    *fxhealth.Probes `optional:"true"`
	Meters    meters.Providers
}

func register(p registerParams) error {
	r := p.Outbox.relay
	// An earlier flush than close's, for a pool whose hook an Invoke appended, and which so closes before it.
	p.Lifecycle.Append(fx.StopHook(r.flush))
	if p.Probes != nil {
		p.Probes.AddDetail("outbox", r.state)
	}
	return p.Meters.Each(func(m metric.MeterProvider) error { return observe(m, r.table) })
}
