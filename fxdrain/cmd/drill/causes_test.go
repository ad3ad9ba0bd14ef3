//go:build unix

package main

import (
	"net"
	"slices"
	"strings"
	"testing"
)

// advice returns the causes and fixes of a check, in order.
func (p published) advice(name string) (all []string) {
	for _, c := range p.Checks {
		for _, a := range c.Advice {
			if c.Name == name {
				all = append(all, a.Cause+" "+a.Fix)
			}
		}
	}
	return all
}

func (p published) wantFirstAdvice(t *testing.T, name, want string) {
	t.Helper()
	if all := p.advice(name); len(all) == 0 || !strings.Contains(all[0], want) {
		t.Errorf("%s: got the advice %q, want %q first", name, all, want)
	}
}

func (p programs) blamesCutHandlers(t *testing.T) {
	// The warm-up spreads the clients' starts. In step, they could all be between requests at the signal.
	rep := p.json(t, 1, "-warmup", "2s", "-lag", "0", "-idle", "0", "-request", "/slow", "--", p.plain, "impatient")
	rep.wantFirstAdvice(t, "requests", "Wait for running handlers")
}

func (p programs) seesRefusedStreams(t *testing.T) {
	for _, flags := range [][]string{
		{"-protocol", "http2", "--", "env"},
		{"-protocol", "http2", "-tls", "--", "env", "TLS=1"},
		{"-protocol", "grpc", "--", "env"},
	} {
		t.Run(strings.Join(flags, " "), func(t *testing.T) {
			t.Parallel()
			// The pauses spread the clients. In step, on a busy machine, all could read the GOAWAY along with a response.
			rep := p.json(t, 1, slices.Concat([]string{"-lag", "100ms", "-rtt", "200ms", "-think", "200ms"}, flags, []string{p.plain, "sleep"})...)
			if !slices.Equal(rep.checks("fail"), []string{"requests"}) || rep.Failures["refused_stream"] == 0 {
				t.Error("want only the requests to fail, by refused streams")
			}
			rep.wantFirstAdvice(t, "requests", "largest stream ID")
		})
	}
}

func (p programs) keepsAClientIdle(t *testing.T) {
	// The service's idle grace ends long after its delay, and after the platform's patience.
	service := []string{"-lag", "0", "-grace", "6s", "-request", "POST /orders", "--", "env", "DRAIN_DELAY=1s", "HTTP_IDLE_GRACE=9s", p.graceful}
	t.Run("without one", func(t *testing.T) {
		t.Parallel()
		p.json(t, 0, append([]string{"-idle", "0"}, service...)...)
	})
	t.Run("with one", func(t *testing.T) {
		t.Parallel()
		p.json(t, 1, service...).wantFirstAdvice(t, "grace", "idle client")
	})
}

func (p programs) tellsADrainFromADeath(t *testing.T) {
	rep := p.json(t, 1, "-lag", "0", "--", p.plain, "reraise")
	rep.wantFirstAdvice(t, "exit", "-exit-code 143")
	if all := rep.advice("exit"); strings.Contains(strings.Join(all, ""), "no handler") {
		t.Errorf("got the advice %q", all)
	}
}

func (p programs) givesUpOnAnUnknownProbe(t *testing.T) {
	rep := p.json(t, 2, "-ready", "/nowhere", "--", p.plain, "sleep")
	if !strings.Contains(rep.Error, "answers, but /nowhere gives status 404") || !strings.Contains(rep.Error, "-ready") {
		t.Errorf("got %q", rep.Error)
	}
}

func (p programs) hintsAtTheProtocol(t *testing.T) {
	rep := p.json(t, 2, "-tls", "-timeout", "6s", "--", p.plain, "sleep")
	if !strings.Contains(rep.Error, "-protocol and -tls") {
		t.Errorf("got %q", rep.Error)
	}
}

func (p programs) sendsTheChosenSignal(t *testing.T) {
	stdout, stderr := p.text(t, 1, "-signal", "int", "-lag", "0", "--", p.plain, "shutdown")
	if !strings.Contains(stderr, "got interrupt") || !strings.Contains(stdout, "SIGINT sent") || !strings.Contains(stdout, "DRAIN_SIGNALS") || strings.Contains(stdout, "SIGTERM") {
		t.Errorf("got:\n%s\n%s", stderr, stdout)
	}
}

func (p programs) findsTheHost(t *testing.T) {
	ln, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		t.Skip("this machine has no IPv6 loopback")
	}
	ln.Close()
	for _, host := range []string{"[::1]", "localhost"} {
		if rep := p.json(t, 1, "-host", host, "-lag", "0", "--", "env", "LISTEN_ON=::1", p.plain, "shutdown"); len(rep.Rounds) != 1 {
			t.Errorf("-host %s: the round did not run", host)
		}
	}
}

func (p programs) ignoresALastMomentFlip(t *testing.T) {
	// The wrong -exit-code fails the drill whatever the probes saw.
	rep := p.json(t, 1, "-lag", "0", "-clients", "1", "-exit-code", "9", "--", p.plain, "lastmoment")
	// On a stalled machine the service's last moment can be a long one.
	if r := rep.Rounds[0]; r.ListenerClosedMs < 100 && (!slices.Contains(rep.checks("fail"), "readiness") || !slices.Contains(rep.checks("pass"), "liveness")) {
		t.Error("want readiness to fail and liveness to pass")
	}
}
