package fxdrain

import (
	"errors"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
	"github.com/fxgrace/fxgrace/internal/wiring"
)

// ErrDeadline is the [context.Cause] of a handler's or a hook's context that was
// cancelled because the stop ran out of time.
var ErrDeadline = errors.New("fxdrain: the stop's deadline has passed")

// Sequence is the app's one start and one stop. [Module] provides it. Its methods
// are safe to call at any time, from any goroutine.
//
// Apps use it to learn that a stop has begun, to begin one, and to read its [Report].
// It only passes those on: the hooks are run by goroutines that the start creates, so
// a Sequence does nothing in an app that is never started, and cannot start twice.
type Sequence struct {
	// These are set while the app is built, and only read after that.
	opts       Options
	wiring     *wiring.App
	log        *zap.Logger
	shutdowner fx.Shutdowner
	test       bool

	// Each of these guards its own state.
	progress     *progress
	budget       *budget
	outcome      *outcome
	exit         *lastResort
	signals      *signalHandler
	counters     counters
	readiness    list[func() bool]
	explanations list[func() []string]
	onOutcome    list[func(Report)]
}

func newSequence(test wiring.UnderTest) *Sequence {
	s := &Sequence{test: bool(test), budget: newBudget(), outcome: &outcome{}}
	s.progress = newProgress(s.budget)
	s.exit = &lastResort{budget: s.budget}
	s.signals = newSignalHandler(s.progress, s.budget, s.exit)
	return s
}

// Started returns a channel that is closed once every OnStart hook has succeeded.
// It stays open if the stop begins first.
func (s *Sequence) Started() <-chan struct{} { return s.progress.started }

// Draining returns a channel that is closed the moment a stop begins.
func (s *Sequence) Draining() <-chan struct{} { return s.progress.draining }

// Stop begins the stop, if it has not begun, and does not wait for it. An error
// fails the stop, even one that is under way: app.Stop returns every such error,
// and the process exits non-zero. Until the app has started, an error fails the
// start, and nil lets the start finish first.
func (s *Sequence) Stop(err error) {
	if err == nil {
		s.progress.stopOnceStarted(cause{name: "Sequence.Stop"})
		return
	}
	missedReport := s.outcome.failOnce(err)
	s.progress.beginStop(cause{name: redact.Error(err).Error(), failed: true})
	if missedReport {
		s.briefly(func() { s.log.Error("a failure came after the stop's report", zap.Error(redact.Error(err))) })
	}
}

// StopAndExit is [Sequence.Stop] for a caller that will not return, and may be
// main's goroutine. The process exits 1 just after the stop, or at once if the
// app is not running. A test binary is never made to exit.
func (s *Sequence) StopAndExit(err error) {
	s.Stop(err)
	s.exit.mainMayBeGone.Store(true)
	if !s.progress.running() {
		exit()
	}
}

// Report describes the stop. It returns false until the stop has finished.
func (s *Sequence) Report() (Report, bool) {
	if !event.Fired(s.progress.done) {
		return Report{}, false
	}
	return s.outcome.report(), true
}

// The methods below are for authors of modules.

// Delay is how long this stop waits for routing before it calls the hooks in
// [Servers]: [Options.Delay], more after a failure, or less if the stop skips it
// or is short of time. Call it from an OnStop hook.
func (s *Sequence) Delay() time.Duration { return s.budget.delay() }

// Unwind is how long an OnStop hook in [Consumers] or [Servers] may wait for the
// handlers that it cancelled when its context ended. The hook is abandoned after
// twice as long. Call it from that hook.
func (s *Sequence) Unwind() time.Duration { return s.budget.unwind() }

// Counter returns the counter behind the [Report]'s tally of this name. Modules
// that use the same name share it. The name is a plural noun, such as "jobs".
func (s *Sequence) Counter(name string) *Counter { return s.counters.get(name, s.progress.draining) }

// OnOutcome has f called with the report of the stop, or of a failed start's
// rollback: after the last hook, and before the report is logged and the log
// flushed. If f panics or overstays, the stop fails.
func (s *Sequence) OnOutcome(f func(Report)) { s.onOutcome.add(f) }

// ReadyWhen is for a module that has a readiness probe of its own, as fxhealth does.
// wasReady says whether that probe has ever passed, and must not block. Until the app
// has started and every such function returns true, nothing can have been routed
// here: a stop skips its delay, and systemd is not told READY=1.
func (s *Sequence) ReadyWhen(wasReady func() bool) { s.readiness.add(wasReady) }

// ExplainNotReady goes with [Sequence.ReadyWhen]. reasons returns a few words for each thing
// that keeps the app from being ready, which "systemctl status" shows to any user of the
// host. It must not block.
func (s *Sequence) ExplainNotReady(reasons func() []string) { s.explanations.add(reasons) }

// UnderTest says whether the app lists draintest.Option. A module should then
// default to free loopback ports, and not touch process-wide state such as signals.
func (s *Sequence) UnderTest() bool { return s.test }

func (s *Sequence) wasReady() bool {
	for _, holds := range s.readiness.all() {
		if !holds() {
			return false
		}
	}
	return event.Fired(s.progress.started)
}

// briefly waits only a moment for f, which calls something that may be stuck or
// may panic. If the logger is broken, the flush will say so.
func (s *Sequence) briefly(f func()) {
	returned := make(chan struct{})
	go usercode.Call(func() error { f(); return nil }, func(error) { close(returned) })
	select {
	case <-returned:
	case <-time.After(s.budget.unwind() / 5):
	}
}
