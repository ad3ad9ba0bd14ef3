package fxdrain

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"

	"github.com/fxgrace/fxgrace/internal/wiring"
)

// Module takes over the order and the timing of the app's hooks, and provides
// [Options] and [*Sequence]. List it once, directly in fx.New.
var Module = fx.Options(
	fx.Module("fxdrain",
		// newSequence depends on nothing of the app's. Every user of fx.Lifecycle waits for it,
		// so a logger that is one of them would be built twice.
		fx.Provide(newOptions, fx.Annotate(newSequence, fx.ParamTags(`optional:"true"`)), newBridge),
		fx.Provide(func(b *fxBridge, _ fx.Lifecycle) *wiring.App { return wiring.Read(b.fx) }), // the decorator sets b.fx
		wiring.Options[Options](),
		fx.Invoke(configure),
	),
	fx.Decorate(func(lc fx.Lifecycle, b *fxBridge) fx.Lifecycle { return b.adopt(lc) }),
	// fx skips the remaining hooks when its timeout ends. Options.Timeout is the budget.
	fx.StopTimeout(10*365*24*time.Hour),
	fx.ErrorHook(statusOnFailure{}),
	fx.Module("fxdrain.placement", fx.WithLogger(explainNesting)),
)

// In puts the hooks of the fx.Module that lists it into a phase. It covers that
// module's constructors and invokes, and those of the modules inside it.
//
//	fx.Module("grpc", fxdrain.In(fxdrain.Servers), fx.Invoke(serveGRPC))
func In(phase Phase) fx.Option {
	if phase < Readiness || phase > Telemetry {
		return fx.Error(fmt.Errorf("fxdrain.In: %v is not a phase", phase))
	}
	// Asking for fx.Lifecycle makes the root decorator run first.
	decorate := func(_ fx.Lifecycle, p presence) (fx.Lifecycle, error) {
		if p.Bridge == nil {
			return nil, errors.New("fxdrain.Module is missing: list it directly in fx.New")
		}
		return &lifecycle{seq: p.Bridge.seq, phase: phase}, nil
	}
	return fx.Options(fx.Decorate(decorate), fx.Invoke(func(fx.Lifecycle) {}))
}

// presence finds out what is in the graph without failing if it is not.
type presence struct {
	fx.In

	Bridge     *fxBridge     `optional:"true"`
	Shutdowner fx.Shutdowner `optional:"true"`
}

// explainNesting adds the fix to fx's refusal of a nested Module, which speaks
// only of fx.StopTimeout. After refusing an option fx provides nothing, not even
// its Shutdowner, and the constructors of event loggers are all that it still runs.
func explainNesting(p presence) (fxevent.Logger, error) {
	if p.Shutdowner == nil {
		return nil, errors.New("if the refused option is fx.StopTimeout, move fxdrain.Module out of its fx.Module and list it directly in fx.New")
	}
	return fxevent.NopLogger, nil
}

type params struct {
	fx.In

	Sequence   *Sequence
	Options    Options
	Lifecycle  fx.Lifecycle // so that the decorator runs in an app with no other hook
	Shutdowner fx.Shutdowner
	Logging    Logging
	Wiring     *wiring.App
}

func configure(p params) error {
	s := p.Sequence
	s.opts, s.log, s.shutdowner = p.Options.withDefaults(), p.Logging.Logger("fxdrain"), p.Shutdowner
	s.wiring = p.Wiring
	return s.opts.validate()
}
