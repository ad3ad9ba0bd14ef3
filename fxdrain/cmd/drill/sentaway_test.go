//go:build unix

package main

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestALongerLagExcusesMoreReconnections(t *testing.T) {
	for lag, fair := range map[time.Duration]int{0: 2, time.Second: 2, 1500 * time.Millisecond: 3, 4 * time.Second: 5} {
		for most, want := range map[int]verdict{fair: pass, fair + 1: fail} {
			cfg, often := defaults(), sendings{Clients: 1, Times: most, Most: most}
			cfg.lag = lag
			for _, sent := range []sentAway{{Streams: often}, {Connections: often}} {
				if c := checkSentAway(cfg, []round{{}, {tally: tally{SentAway: sent}}, {}}); c.Verdict != want {
					t.Errorf("a lag of %v, and %+v: got %s, want %s", lag, sent, c.Verdict, want)
				}
			}
		}
	}
}

func (p programs) seesFxhttpSendAwayOnce(t *testing.T) {
	rep := p.json(t, 0, "-protocol", "http2", "-lag", "200ms", "-think", "20ms", "-clients", "8", "-idle", "0", "-request", "POST /orders", "-stream", "/feed", "-streams", "5",
		"--", "env", "DRAIN_DELAY=2s", "HTTP_UNENCRYPTED_HTTP2=true", "HTTP_STREAM_GRACE=2s", p.graceful)
	if s, c := rep.SentAway.Streams, rep.SentAway.Connections; s.Clients != 5 || s.Most != 1 || c.Clients != 2 || c.Most != 1 {
		t.Error("want five streams and two connections, each sent away once")
	}
	if first := rep.Rounds[0].FirstSentAwayMs; first == nil || *first < 2000 {
		t.Error("want nobody sent away during the delay")
	}
}

// The eager service sends clients away from the signal on, and again whenever they come back.
func (p programs) flagsClientsSentInCircles(t *testing.T) {
	t.Run("streams", func(t *testing.T) {
		t.Parallel()
		rep := p.json(t, 1, "-clients", "1", "-idle", "0", "-stream", "/feed", "-streams", "3", "--", p.plain, "eager")
		r := rep.Rounds[0]
		if s := r.SentAway.Streams; !slices.Contains(rep.checks("fail"), "reconnects") || s.Clients != 3 || s.Most <= 2 || s.Times <= s.Most ||
			rep.SentAway != r.SentAway || rep.SentAway.Connections.Times != 0 || *r.FirstSentAwayMs >= *r.LastSentAwayMs {
			t.Error("want three streams sent away again and again, and the check to fail")
		}
		rep.wantFirstAdvice(t, "reconnects", "Keep streams open")
	})
	t.Run("connections", func(t *testing.T) {
		t.Parallel()
		stdout, _ := p.text(t, 1, "-protocol", "http2", "-clients", "1", "-idle", "0", "--", p.plain, "eager")
		words := strings.Join(strings.Fields(stdout), " ")
		for _, want := range []string{"first client sent away", "✗ Few reconnections HTTP/2 clients were sent away up to", "a lag of 1s excuses twice", "sends GOAWAY"} {
			if !strings.Contains(words, want) {
				t.Errorf("%q is missing from:\n%s", want, stdout)
			}
		}
	})
}

func (p programs) sparesAServiceThatRotates(t *testing.T) {
	// The wrong -exit-code fails the drill whatever became of the requests.
	rep := p.json(t, 1, "-protocol", "http2", "-clients", "1", "-idle", "0", "-warmup", "1s", "-exit-code", "9", "--", p.plain, "rotating")
	if rep.SentAway.Connections.Most <= 2 || !slices.Contains(rep.checks("pass"), "reconnects") {
		t.Error("want many GOAWAYs counted, and the check to pass")
	}
}

func (p programs) holdsASilentStream(t *testing.T) {
	rep := p.json(t, 1, "-lag", "0", "-clients", "1", "-exit-code", "9", "-stream", "/silent", "-streams", "2", "--", p.plain, "sleep")
	if s := rep.SentAway.Streams; s.Clients != 2 || s.Most != 1 || !slices.Contains(rep.checks("pass"), "reconnects") {
		t.Error("want each stream sent away once, and the check to pass")
	}
}
