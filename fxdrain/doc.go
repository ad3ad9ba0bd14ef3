// Package fxdrain gives an fx app an ordered stop with a time budget.
//
// List [Module] directly in fx.New and go on using fx.Lifecycle and app.Run. The
// other fxgrace modules need it.
//
// # Order
//
// Hooks run by [Phase], whatever the order of the modules. A hook that names no
// phase is a resource: it starts before any server or consumer and stops after
// them all. [In] puts a module's hooks into another phase. An OnStop may be
// appended until the stop begins, but an OnStart only before the start does.
//
// # Time
//
// A stop takes at most [Options.Timeout]. Servers keep serving for
// [Options.Delay] and then drain until the work deadline, which is
// [Options.Reserve] before the end. Only then are handlers cancelled, with the
// cause [ErrDeadline]. A hook that overstays is abandoned, its stack is logged,
// and the next one runs. A hook's panic is an error.
//
// # Causes
//
// SIGTERM, SIGINT, fx.Shutdowner, app.Stop, [Sequence.Stop] and a failed start
// all begin the same stop, once. SIGINT skips the delay. During a stop, SIGINT
// moves the work deadline to now and one more exits at once. [Options.Signals]
// makes SIGINT, SIGHUP or SIGQUIT the same as SIGTERM.
//
// Two SIGINTs within 200 ms count as one, since timeout and npm repeat a Ctrl-C. As in plain
// fx, fx.Shutdowner waits for the start to finish and stops nothing under fxtest, and
// app.Stop stops nothing if its context has already ended. If that context ends sooner
// than the timeout, every step of the stop shrinks in proportion.
//
// # Outcome
//
// The stop is logged as one [Report], and the log is flushed. app.Stop returns an
// error, and app.Run exits 1, if anything but [Telemetry] failed or was abandoned. A process that
// is still there at the timeout exits 1 if it was signalled, or if nothing
// has called app.Stop. A test binary is never made to exit; see also package
// draintest. Under systemd, NOTIFY_SOCKET hears of the start and the stop.
//
// # Writing a module
//
// The other fxgrace modules use nothing but this package's exported names, so
// yours can do all that they do. [In] gives it a phase, [Logging] the app's logger,
// and [Sequence] the events and times of the stop and a [Counter] in its report.
//
// # How it works
//
// The module decorates fx.Lifecycle, so it sees every hook, and gives fx only one for
// the whole start and one for the whole stop. fx's log shows those, and the [Report]
// has the time of each real one. The stop runs in a goroutine of its own, because fx
// skips the remaining hooks when its context ends and stalls when its logger does.
//
//	signal, app.Stop ─ signalHandler ─┐                        ┌─ budget: how long each hook has
//	Sequence.Stop ────────────────────┴─ progress ── stopper ──┴─ outcome ── fxBridge ── fx
//
// progress, budget and outcome each have one lock, and run none of the app's code under
// it; only progress holds its own while it takes another's, the budget's. The stop's
// goroutine waits for those of the signal handler, of each draining module and of each
// hook, or reports a hook as abandoned. Calls that may block for ever, to the logger or
// to systemd, get a goroutine that is given up on after a moment. lastResort's timers
// exit a process whose main will not.
//
// The package knows hooks and times, and nothing of requests or messages. It cannot
// end a goroutine: an abandoned hook runs on until the process exits.
package fxdrain
