package fxdrain

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// stopper carries out the stop. It calls the logger and the app's hooks only in
// goroutines that it can give up on.
type stopper struct {
	seq   *Sequence
	cause cause
	// troubles writes the record of each hook that needs one of its own. They wait for the
	// report, so that a logger that blocks holds up no hook.
	troubles list[func()]
}

// carryOutStop waits for a stop to begin, and returns when it is over.
func carryOutStop(startCtx context.Context, s *Sequence, cancelStart func()) {
	st := &stopper{seq: s, cause: s.progress.awaitStop()}
	began := time.Now()
	s.exit.unlessMainKnows()
	if st.cause.interrupted {
		s.exit.mainKnowsAfter(startCtx)
		if !st.cause.failed {
			s.outcome.fail(fmt.Errorf("the start was interrupted by %s %s", st.cause.name, placeInStart(s.progress)))
		}
		cancelStart()
	}
	s.briefly(st.skipDelayIfNeverReady)
	st.wakeMain()
	s.briefly(func() {
		s.log.Info("draining", zap.String("cause", st.cause.name), zap.Duration("delay", s.budget.delay()))
	})

	phases := st.startedHooks()
	st.stopEach(phases[Readiness], forReadiness)
	st.drain(slices.Concat(phases[Consumers], phases[Servers]))
	st.stopEach(slices.Concat(phases[Workers], phases[Resources]), forClosing)
	st.stopEach(phases[Telemetry], forTelemetry(time.Now()))
	st.conclude(time.Since(began))
}

// skipDelayIfNeverReady spares an app to which nothing has been routed the wait for routing.
func (st *stopper) skipDelayIfNeverReady() {
	s := st.seq
	usercode.Call(func() error {
		if !s.wasReady() {
			s.budget.skipDelay()
		}
		return nil
	}, func(crash error) {
		if crash != nil {
			s.outcome.fail(fmt.Errorf("a function given to Sequence.ReadyWhen: %w", crash))
		}
	})
}

// wakeMain makes app.Run and app.Wait return if the stop did not come through fx.
func (st *stopper) wakeMain() {
	if st.cause.ctx != nil {
		return
	}
	var code []fx.ShutdownOption // with none, fx keeps any that the app has given it
	if st.cause.failed || st.cause.interrupted {
		code = append(code, fx.ExitCode(1))
	}
	_ = st.seq.shutdowner.Shutdown(code...) // it fails only if main is awake already
}

// startedHooks returns the hooks that have something to stop, in stop order. It
// first waits for an OnStart that is still running.
func (st *stopper) startedHooks() map[Phase][]*hook {
	now := time.Now()
	phases := map[Phase][]*hook{}
	for _, h := range slices.Backward(st.seq.progress.launchedHooks()) {
		if !st.seq.budget.wait(h.start.returned, func(p plan) time.Time { return halfway(now, p.last()) }) {
			report := HookReport{Name: h.startName, AppendedBy: h.caller, Phase: h.owner.phase, Elapsed: time.Since(now), Err: errAbandoned, Abandoned: true}
			st.record("OnStart", h.start, report)
		} else if h.start.err == nil && h.onStop != nil {
			phases[h.owner.phase] = append(phases[h.owner.phase], h)
		}
	}
	return phases
}

// drain stops the modules in Consumers and Servers side by side.
func (st *stopper) drain(hooks []*hook) {
	modules := map[*lifecycle][]*hook{}
	for _, h := range hooks {
		modules[h.owner] = append(modules[h.owner], h)
	}
	// Routing starts to catch up only once the Readiness hooks have told it to.
	unready := time.Now()
	var wg sync.WaitGroup
	for module, hooks := range modules {
		wg.Go(func() {
			if module.phase == Servers {
				st.seq.budget.wait(nil, func(p plan) time.Time { return unready.Add(p.delay) })
			}
			st.stopEach(hooks, forDraining)
		})
	}
	wg.Wait()
}

func (st *stopper) stopEach(hooks []*hook, allowed allowance) {
	for _, h := range hooks {
		began, c := time.Now(), newCall()
		abandoned, err := st.bounded(allowed, c, h.onStop)
		st.record("OnStop", c, HookReport{Name: h.stopName, AppendedBy: h.caller, Phase: h.owner.phase, Elapsed: time.Since(began), Err: err, Abandoned: abandoned})
	}
}

// bounded runs one step of the stop, as c, for as long as the plan allows.
func (st *stopper) bounded(allowed allowance, c *call, step func(context.Context) error) (abandoned bool, err error) {
	began, budget := time.Now(), st.seq.budget
	cancelAt := func(p plan) time.Time { at, _ := allowed(p, began); return at }
	abandonAt := func(p plan) time.Time { _, at := allowed(p, began); return at }

	base := context.Background()
	if st.cause.ctx != nil {
		base = context.WithoutCancel(st.cause.ctx)
	}
	base, cancelEarly := context.WithCancelCause(base)
	defer cancelEarly(nil)
	first, _ := budget.current()
	ctx, cancel := context.WithDeadlineCause(base, cancelAt(first), ErrDeadline)
	defer cancel()

	c.launch(func() error { return step(ctx) }, func(error) {})
	if !budget.wait(c.returned, cancelAt) {
		if time.Now().Before(cancelAt(first)) { // the plan has shrunk
			cancelEarly(ErrDeadline)
		}
		<-ctx.Done()
		if !budget.wait(c.returned, abandonAt) {
			return true, errAbandoned
		}
	}
	return false, c.err
}

// record adds a hook to the outcome. kind is "OnStop", or "OnStart" for one that was abandoned.
func (st *stopper) record(kind string, c *call, h HookReport) {
	st.seq.outcome.addHook(h)
	if h.Err == nil {
		return
	}
	log, fields := st.seq.log, []zap.Field{zap.String("hook", h.Name), zap.String("appendedBy", h.AppendedBy)}
	if h.Abandoned {
		fields = append(fields, c.stacks())
	}
	if kind == "OnStop" && h.Phase == Telemetry { // spans and metrics are not the service's work
		fields = append(fields, zap.Error(redact.Error(h.Err)), usercode.Stack(h.Err))
		st.troubles.add(func() { log.Warn("a Telemetry hook did not finish, so spans or metrics may be missing", fields...) })
		return
	}
	st.seq.outcome.fail(fmt.Errorf("%s hook %s (appended by %s): %w", kind, h.Name, h.AppendedBy, h.Err))
	if h.Abandoned {
		st.troubles.add(func() { log.Error("a hook was abandoned", fields...) })
	}
}

// conclude gives the report to those who asked for it, logs it and flushes the log.
func (st *stopper) conclude(elapsed time.Duration) {
	s := st.seq
	s.outcome.seal(Report{Cause: st.cause.name, Elapsed: elapsed, Tallies: s.counters.tallies()})

	// Side by side, so that however many there are, the log keeps its share of the time.
	var observers sync.WaitGroup
	for _, observe := range s.onOutcome.all() {
		observers.Go(func() {
			if _, err := st.bounded(forClosing, newCall(), func(context.Context) error { observe(s.outcome.report()); return nil }); err != nil {
				s.outcome.fail(fmt.Errorf("a function given to Sequence.OnOutcome: %w", err))
			}
		})
	}
	observers.Wait()

	_, err := st.bounded(forClosing, newCall(), func(context.Context) error {
		for _, write := range st.troubles.all() {
			write()
		}
		s.outcome.report().log(s.log, s.outcome.crashStacks())
		return flush(s.log)
	})
	if err != nil {
		s.outcome.fail(fmt.Errorf("flushing the log: %w", err))
	}
}
