package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/fxgrace/fxgrace/internal/load"
)

var wasKilled = advice{
	"SIGKILL cut the service off.",
	"Make it stop within the grace period (below).",
}

// interrupted stands for the failures of any kind that were cut in their handlers.
const interrupted load.Kind = "interrupted"

// commonestFirst returns the kinds that occurred.
func commonestFirst(counts map[load.Kind]int) []load.Kind {
	kinds := slices.DeleteFunc(slices.Collect(maps.Keys(counts)), func(kind load.Kind) bool { return counts[kind] == 0 })
	slices.SortFunc(kinds, func(a, b load.Kind) int { return cmp.Or(counts[b]-counts[a], cmp.Compare(a, b)) })
	return kinds
}

// adviseOnFailures explains the rounds' failed requests, the commonest cause first.
func adviseOnFailures(cfg config, rounds []round) (all []advice) {
	causes, killed := map[load.Kind]int{}, false
	for _, r := range rounds {
		if r.Killed { // that brings failures of every kind, which say nothing about the drain
			killed = killed || r.Failed > 0
			continue
		}
		for kind, n := range r.Failures {
			causes[kind] += n - r.interrupted[kind]
			causes[interrupted] += r.interrupted[kind]
		}
	}
	for _, cause := range commonestFirst(causes) {
		a := adviseOn(cfg, cause)
		if cause != interrupted {
			a.Cause = fmt.Sprintf("%s: %s", cause, a.Cause)
		} else {
			a.Cause = fmt.Sprintf("%s of these %s", count(causes[cause]), a.Cause)
		}
		all = append(all, a)
	}
	if killed {
		all = append(all, wasKilled)
	}
	return all
}

func adviseOn(cfg config, cause load.Kind) advice {
	const waitForHandlers = "Wait for running handlers before closing connections or exiting."
	advisoryGoAway := fmt.Sprintf("Once routing has caught up with %v, send each connection a GOAWAY with the largest stream ID, serve the streams that cross it, and let clients close, as fxhttp and fxgrpc do.", cfg.signal)
	switch {
	case cause == interrupted:
		return advice{"were in their handlers when the service hung up.", waitForHandlers}
	case cause == load.Truncated:
		return advice{"a response broke off, because the service did not wait for its handlers.", waitForHandlers}
	case cause == load.Refused:
		return advice{
			"the listener closed while the router still sent new connections.",
			fmt.Sprintf("Go on accepting after %v for longer than the lag of %v (fxdrain: %s).", cfg.signal, cfg.lag, delaySettings(cfg)),
		}
	case cause == load.KeepAlive:
		return advice{
			"the service closed a connection that a client was still using. Sleeping before the shutdown does not prevent this.",
			fmt.Sprintf(`From %v on, answer with "Connection: close" and leave idle connections open until clients retire them (fxhttp: HTTP_IDLE_GRACE, above -think).`, cfg.signal),
		}
	case cause == load.RefusedStream:
		return advice{"requests crossed a final GOAWAY. A proxy that has passed on a request's body cannot send it again.", advisoryGoAway}
	case cause == load.Dropped && cfg.protocol != http1:
		return advice{"the service closed a connection, or reset a stream, with a request on its way.", advisoryGoAway + " Close the listener only once new connections have stopped."}
	case cause == load.Dropped:
		return advice{
			"a new connection was closed with no answer, in the listener's backlog or just after it.",
			"Close the listener only once new connections have stopped, and answer those already accepted (fxhttp: HTTP_QUIET_PERIOD).",
		}
	case cause == load.TimedOut:
		return advice{
			fmt.Sprintf("a request had no answer within %v.", cfg.timeout),
			"Go on serving every open connection during the stop, or raise -timeout.",
		}
	}
	return advice{
		"the service turned requests away, or closed something that its handlers need.",
		"Fail only the readiness probe, and close pools after the last handler has returned.",
	}
}

// delaySettings names what gives an fxdrain service a delay after the signal.
func delaySettings(cfg config) string {
	if cfg.signal == stopSignal(syscall.SIGTERM) {
		return "DRAIN_DELAY"
	}
	return "DRAIN_DELAY, and DRAIN_SIGNALS for this signal"
}

// adviseOnExit explains a round whose exit code was not the one expected.
func adviseOnExit(cfg config, r round) advice {
	bySignal := r.ExitCode == cfg.signal.exitCode()
	switch {
	case r.Killed:
		return wasKilled
	case bySignal && (!r.signalled || r.showedDrain()):
		return advice{
			fmt.Sprintf("The service handled %v, and then ended with the code that stands for it, as the JVM and some frameworks do.", cfg.signal),
			fmt.Sprintf("If your platform takes that for a clean stop, use -exit-code %d. If not, exit with 0.", r.ExitCode),
		}
	case bySignal:
		return advice{
			fmt.Sprintf("%v ended the process at once. It has no handler, or it is a wrapper (sh -c, go run, npm start) that does not pass the signal on.", cfg.signal),
			fmt.Sprintf("%s If it drains and then raises the signal again, use -exit-code %d.", handleSignal(cfg), r.ExitCode),
		}
	}
	return advice{
		"The service crashed, or reported that its stop went wrong.",
		"Read the end of its output. If this code means success, give it with -exit-code.",
	}
}

func handleSignal(cfg config) string {
	how := ""
	if cfg.signal != stopSignal(syscall.SIGTERM) {
		how = " (fxdrain: DRAIN_SIGNALS)"
	}
	return fmt.Sprintf("Handle %v%s, and start the program itself, or with exec in a script.", cfg.signal, how)
}

// adviseOnKill explains a round that outlasted the grace period.
func adviseOnKill(cfg config, r round) advice {
	const deadline = "Give the whole stop a deadline a few seconds inside the grace period (fxdrain: DRAIN_TIMEOUT)."
	listening := r.ListenerClosed >= millis(cfg.grace)
	switch {
	case listening && r.NotReady == nil:
		return advice{fmt.Sprintf("The service showed no sign of having got %v. It ignores the signal, or a wrapper keeps it.", cfg.signal), handleSignal(cfg)}
	case !listening && r.idleAtKill > 0:
		return advice{
			"The service had closed its listener, and still held an idle client's connection. It may have been waiting for that client to leave.",
			deadline + " Close idle connections before it (fxhttp: HTTP_IDLE_GRACE).",
		}
	}
	return advice{"The stop began but did not end: a handler or a cleanup hangs, or the service's budget is longer than -grace.", deadline}
}
