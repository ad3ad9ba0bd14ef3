package fxdrain

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/fxgrace/fxgrace/internal/redact"
)

// Report describes a finished stop. It is also logged, as one record.
type Report struct {
	// Cause is a signal's name such as "SIGTERM", "app.Stop or fx.Shutdowner",
	// "Sequence.Stop", or the text of the error that began the stop.
	Cause string
	// Err joins every failure but those of Telemetry hooks. It is nil if the stop was clean.
	Err error
	// Elapsed runs from the beginning of the stop to the end of its last hook.
	Elapsed time.Duration
	// Hooks lists the OnStop hooks in the order that they ended, after an OnStart
	// hook that was abandoned, if there is one.
	Hooks []HookReport
	// Tallies has the count of each [Sequence.Counter] by its name: "requests" from
	// fxhttp, "calls" from fxgrpc, "messages" from fxqueue, and those of your own modules.
	Tallies map[string]Tally
}

// HookReport is one hook's part in a stop.
type HookReport struct {
	// Name and AppendedBy are the hook's function and the one that called Append.
	Name, AppendedBy string
	Phase            Phase
	Elapsed          time.Duration
	// Err is not nil if the hook failed, panicked or was abandoned.
	Err error
	// Abandoned says that the stop went on while the hook was still running.
	Abandoned bool
}

// abandoned is the error of a report whose tallies show work that was cut short.
func (r Report) abandoned() error {
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(r.Tallies)) {
		if n := r.Tallies[name].Abandoned; n > 0 {
			errs = append(errs, fmt.Errorf("%d %s were abandoned", n, name))
		}
	}
	return errors.Join(errs...)
}

func (r Report) log(log *zap.Logger, crashStacks zap.Field) {
	level, msg := zap.InfoLevel, "stopped"
	if r.Err != nil {
		level, msg = zap.ErrorLevel, "stopped with failures"
	}
	hooks := make([]zapcore.ObjectMarshalerFunc, len(r.Hooks))
	for i, h := range r.Hooks {
		hooks[i] = h.encode
	}
	var tallies []zap.Field
	for _, name := range slices.Sorted(maps.Keys(r.Tallies)) {
		tallies = append(tallies, r.Tallies[name].field(name))
	}
	log.Log(level, msg, zap.String("cause", r.Cause), zap.Duration("elapsed", r.Elapsed), zap.Error(redact.Error(r.Err)), crashStacks,
		zap.Dict("tallies", tallies...), zap.Objects("hooks", hooks))
}

func (h HookReport) encode(enc zapcore.ObjectEncoder) error {
	outcome := "ok"
	if h.Abandoned {
		outcome = "abandoned"
	} else if h.Err != nil {
		outcome = "failed"
	}
	enc.AddString("phase", h.Phase.String())
	enc.AddString("name", path.Base(h.Name))
	enc.AddDuration("elapsed", h.Elapsed)
	enc.AddString("outcome", outcome)
	return nil
}
