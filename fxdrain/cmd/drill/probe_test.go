package main

import (
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
)

func TestANoCountsOnlyIfTheListenerOutlivesIt(t *testing.T) {
	no := refusal("status 503")
	for name, c := range map[string]struct {
		answers       []error // 60 ms apart
		flipped, down bool
	}{
		"ready to the end":      {[]error{nil, nil, nil}, false, false},
		"no as it closes":       {[]error{nil, nil, no}, false, false},
		"no, and then cut off":  {[]error{nil, no, io.EOF}, false, false},
		"no in good time":       {[]error{nil, no, no, no}, true, true},
		"no, and then yes":      {[]error{no, no, no, nil}, false, true},
		"cut off, but never no": {[]error{io.EOF, io.EOF, io.EOF}, false, false},
	} {
		var h history
		for i, answer := range c.answers {
			at := time.Unix(1, 0).Add(time.Duration(i) * 60 * time.Millisecond)
			h.record(at, at, answer)
		}
		if flipped, down := h.counts(h.noSince), h.counts(h.firstDown); flipped != c.flipped || down != c.down {
			t.Errorf("%s: flipped %t and down %t", name, flipped, down)
		}
	}
}

func TestTheCommonestFailureComesFirst(t *testing.T) {
	r := round{tally: tally{Requests: 200, Failed: 111, Failures: map[load.Kind]int{load.Dropped: 1, load.KeepAlive: 10, load.Refused: 100}}}
	r.interrupted = map[load.Kind]int{load.KeepAlive: 10}
	c := checkRequests(defaults(), []round{r})
	var causes []string
	for _, a := range c.Advice {
		causes = append(causes, a.Cause[:7])
	}
	if c.Detail != "111 of 200 after SIGTERM: 100 refused, 10 keepalive, 1 dropped" || !slices.Equal(causes, []string{"refused", "10 of t", "dropped"}) {
		t.Errorf("got %+v", c)
	}
}

func TestTheClientsOwnRaceFailsNoService(t *testing.T) {
	if c := checkRequests(defaults(), []round{{tally: tally{Requests: 200, Unsent: 2}}}); c.Verdict != pass || c.Detail == "0 of 200 after SIGTERM" {
		t.Errorf("got %+v, want a pass that mentions the two", c)
	}
}

func TestOnlyADeathWithNoSignOfADrainIsBlamedOnAMissingHandler(t *testing.T) {
	const ms = millis(time.Millisecond)
	for name, c := range map[string]struct {
		edit   func(*round)
		blamed bool
	}{
		"it died at once":          {func(*round) {}, true},
		"it exited with that code": {func(r *round) { r.signalled = false }, false},
		"readiness flipped":        {func(r *round) { r.NotReady = new(ms) }, false},
		"no request failed":        {func(r *round) { r.Failed = 0 }, false},
		"it went on listening":     {func(r *round) { r.lastOpen, r.ListenerClosed, r.Exited = 300*ms, 310*ms, 310*ms }, false},
		"it outlived its listener": {func(r *round) { r.Exited = 300 * ms }, false},
	} {
		r := round{tally: tally{Requests: 20, Failed: 20}, ExitCode: 143, signalled: true, ListenerClosed: 10 * ms, Exited: 20 * ms}
		c.edit(&r)
		if a := adviseOnExit(defaults(), r); strings.Contains(a.Cause, "no handler") != c.blamed || !strings.Contains(a.Fix, "-exit-code 143") {
			t.Errorf("%s: got %+v", name, a)
		}
	}
}
