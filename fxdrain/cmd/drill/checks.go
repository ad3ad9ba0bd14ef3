package main

import (
	"fmt"
	"slices"
	"strings"
)

// checklist judges one round or several.
func checklist(cfg config, rounds []round) []check {
	checks := []check{
		checkReadiness(cfg, rounds),
		checkLiveness(cfg, rounds),
		checkRequests(cfg, rounds),
		checkExit(cfg, rounds),
		checkGrace(cfg, rounds),
	}
	// On HTTP/1.1 a request's client is sent away by a response, which costs it nothing.
	if cfg.stream != "" || cfg.protocol != http1 {
		checks = append(checks, checkSentAway(cfg, rounds))
	}
	return checks
}

func overall(checks []check) verdict {
	if slices.ContainsFunc(checks, func(c check) bool { return c.Verdict == fail }) {
		return fail
	}
	return pass
}

func (c check) with(v verdict, detail string, advice ...advice) check {
	c.Verdict, c.Detail, c.Advice = v, detail, advice
	return c
}

// where returns the rounds that are bad, and words for how many those are.
func where(rounds []round, isBad func(round) bool) (bad []round, howOften string) {
	bad = slices.DeleteFunc(slices.Clone(rounds), func(r round) bool { return !isBad(r) })
	if len(rounds) > 1 {
		howOften = fmt.Sprintf(" in %d of %d rounds", len(bad), len(rounds))
	}
	return bad, howOften
}

func checkReadiness(cfg config, rounds []round) check {
	c := check{Name: "readiness", title: "Readiness flipped"}
	if cfg.ready == "" {
		return c.with(skipped, "no -ready path")
	}
	if bad, howOften := where(rounds, func(r round) bool { return r.NotReady == nil }); len(bad) > 0 {
		_, no := cfg.ready.answers()
		return c.with(fail, fmt.Sprintf("ready until the listener closed, or to within %v of that%s", leastNotice, howOften), advice{
			"A load balancer that checks health gets no warning, and sends traffic to the end.",
			fmt.Sprintf("From %v on, answer %s on %s and go on serving, as fxhealth does (fxdrain: %s).", cfg.signal, no, cfg.ready, delaySettings(cfg)),
		})
	}
	var latest millis
	for _, r := range rounds {
		latest = max(latest, *r.NotReady)
	}
	return c.with(pass, fmt.Sprintf("within %v of %v", latest, cfg.signal))
}

func checkLiveness(cfg config, rounds []round) check {
	c := check{Name: "liveness", title: "Liveness held"}
	if cfg.live == "" {
		return c.with(skipped, "no -live path")
	}
	if bad, howOften := where(rounds, func(r round) bool { return r.NotLive != nil }); len(bad) > 0 {
		yes, _ := cfg.live.answers()
		return c.with(fail, "it failed or hung during the stop"+howOften, advice{
			"Liveness shares the state of readiness, or asks a dependency that has closed. A supervisor may kill the service in mid-drain.",
			fmt.Sprintf("Answer %s on %s for as long as the listener is open, as fxhealth does.", yes, cfg.live),
		})
	}
	return c.with(pass, "until the listener closed")
}

func checkRequests(cfg config, rounds []round) check {
	c := check{Name: "requests", title: "No request failed"}
	total := sum(rounds)
	detail := fmt.Sprintf("%s of %s after %v", count(total.Failed), count(total.Requests), cfg.signal)
	if total.Failed == 0 {
		if total.Unsent > 0 {
			detail += fmt.Sprintf("; %s met a GOAWAY before leaving the client, which no server can prevent", count(total.Unsent))
		}
		return c.with(pass, detail)
	}
	var kinds []string
	for _, kind := range commonestFirst(total.Failures) {
		kinds = append(kinds, fmt.Sprintf("%s %s", count(total.Failures[kind]), kind))
	}
	return c.with(fail, detail+": "+strings.Join(kinds, ", "), adviseOnFailures(cfg, rounds)...)
}

func checkExit(cfg config, rounds []round) check {
	c := check{Name: "exit", title: fmt.Sprintf("Exit code %d", cfg.exitCode)}
	bad, howOften := where(rounds, func(r round) bool { return r.ExitCode != cfg.exitCode })
	if len(bad) == 0 {
		return c.with(pass, "in every round")
	}
	return c.with(fail, fmt.Sprintf("it was %d%s", bad[0].ExitCode, howOften), adviseOnExit(cfg, bad[0]))
}

func checkGrace(cfg config, rounds []round) check {
	c := check{Name: "grace", title: "Stopped in time"}
	bad, howOften := where(rounds, func(r round) bool { return r.Killed })
	if len(bad) == 0 {
		return c.with(pass, fmt.Sprintf("at most %v of the %v grace period", slowest(rounds).Exited, cfg.grace))
	}
	return c.with(fail, fmt.Sprintf("killed after %v%s", cfg.grace, howOften), adviseOnKill(cfg, bad[0]))
}
