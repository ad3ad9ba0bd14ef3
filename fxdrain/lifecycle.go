package fxdrain

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"runtime"
	"strings"
	"sync/atomic"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
)

// lifecycle is the fx.Lifecycle that one module sees. It keeps each hook for the
// Sequence to run, in the module's phase.
type lifecycle struct {
	seq   *Sequence
	phase Phase
}

// hook is a user's fx.Hook, and what became of it.
type hook struct {
	owner               *lifecycle
	onStart, onStop     func(context.Context) error
	startName, stopName string
	caller              string // the function that appended it

	start *call // of onStart
}

func (l *lifecycle) Append(given fx.Hook) {
	// This hook has the names that fx would have logged, in private fields.
	named := fx.StartStopHook(given.OnStart, given.OnStop)
	pc, _, _, _ := runtime.Caller(1)
	h := &hook{
		owner: l, onStart: given.OnStart, onStop: given.OnStop,
		startName: cmp.Or(nameIn(given, "onStartName"), nameIn(named, "onStartName")),
		stopName:  cmp.Or(nameIn(given, "onStopName"), nameIn(named, "onStopName")),
		caller:    runtime.FuncForPC(pc).Name(),
		start:     newCall(),
	}

	switch s := l.seq; {
	case s.progress.add(h):
	case event.Fired(s.Started()) || event.Fired(s.Draining()):
		s.log.Warn("a hook was appended too late, and will never run: append it in a constructor or an fx.Invoke", zap.String("appendedBy", h.caller))
	default:
		s.Stop(fmt.Errorf("OnStart hook %s was appended by %s after the start began, and would never run: append it in a constructor or an fx.Invoke", h.startName, h.caller))
	}
}

func nameIn(h fx.Hook, field string) string {
	return strings.TrimSuffix(strings.TrimSuffix(reflect.ValueOf(h).FieldByName(field).String(), "()"), "-fm")
}

// fxBridge gives fx one hook for the whole start and one for the whole stop.
//
// fx cannot be left to run the app's hooks, because it skips the rest when its context
// ends, and stalls when its logger does. Nor is it given a stand-in for each: it times
// a hook from when it asks for it, so its log would charge a pool with the whole drain.
type fxBridge struct {
	seq *Sequence
	fx  fx.Lifecycle // fx's own
	// given is how many of the outcome's failures fx has had.
	given atomic.Int64
}

func newBridge(s *Sequence) *fxBridge { return &fxBridge{seq: s} }

// adopt takes fx's own lifecycle and returns the one that the app will see.
func (b *fxBridge) adopt(lc fx.Lifecycle) fx.Lifecycle {
	b.fx = lc
	lc.Append(fx.Hook{OnStop: b.returnToMain})
	// Apart, and in this order, so that fx also passes on an app.Stop that comes during the start.
	lc.Append(fx.Hook{OnStop: b.drainAndStopAllHooks})
	lc.Append(fx.Hook{OnStart: b.startAllHooks})
	return &lifecycle{seq: b.seq, phase: Resources}
}

// startAllHooks returns after the rollback if the start cannot go on.
func (b *fxBridge) startAllHooks(ctx context.Context) error {
	st, err := beginStart(ctx, b.seq)
	if err != nil || st.run() {
		return err
	}
	return b.awaitFailures(0)
}

// drainAndStopAllHooks returns the failures that fx had not had when it was called. So an
// app.Stop that interrupts the start fails as app.Start does, and fx's rollback repeats nothing.
func (b *fxBridge) drainAndStopAllHooks(ctx context.Context) error {
	given := b.given.Load()
	b.seq.signals.requestStop(ctx)
	return b.awaitFailures(int(given))
}

// awaitFailures waits for the stop to end, and returns its failures but the first skip.
func (b *fxBridge) awaitFailures(skip int) error {
	<-b.seq.progress.done
	count, err := b.seq.outcome.since(skip)
	b.given.Store(int64(count))
	return err
}

// returnToMain is a hook of its own because fx logs between two hooks. If its logger is
// stuck by then, main will never have the outcome, and the process must be made to exit.
func (b *fxBridge) returnToMain(context.Context) error {
	b.seq.exit.mainKnows.Store(true)
	return nil
}
