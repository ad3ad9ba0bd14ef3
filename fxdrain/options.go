package fxdrain

import (
	"cmp"
	"fmt"
	"time"

	"github.com/fxgrace/fxgrace/internal/settings"
)

// Options is the time budget of a stop, and what begins one. Override it with fx.Decorate.
type Options struct {
	// Timeout is the whole budget. Keep it a few seconds below the time after
	// which the platform sends SIGKILL. DRAIN_TIMEOUT; default 25s.
	Timeout time.Duration `env:"DRAIN_TIMEOUT"`
	// Delay is how long servers go on serving after readiness flips, while routing
	// catches up. Zero is no wait. A stop that a failure began waits twice as long, since
	// probes have to notice it first, but takes at most a third of the drain's time for
	// that. DRAIN_DELAY; default 5s.
	Delay time.Duration `env:"DRAIN_DELAY" zero:"ok"`
	// Reserve is the end of the budget, kept for closing resources. Handlers that
	// still run when it begins are cancelled. DRAIN_RESERVE; default a fifth of Timeout.
	Reserve time.Duration `env:"DRAIN_RESERVE"`
	// Signals lists, with commas, the signals to treat just as SIGTERM: any of INT,
	// HUP and QUIT. DRAIN_SIGNALS; none by default.
	Signals string `env:"DRAIN_SIGNALS"`
}

const (
	defaultTimeout = 25 * time.Second
	defaultDelay   = 5 * time.Second
)

func newOptions(seq *Sequence) (Options, error) {
	o, err := settings.FromEnv(Options{Timeout: defaultTimeout, Delay: defaultDelay})
	if seq.UnderTest() {
		o.Delay = 0
	}
	return o, err
}

func (o Options) withDefaults() Options {
	o.Timeout = cmp.Or(o.Timeout, defaultTimeout)
	o.Reserve = cmp.Or(o.Reserve, o.Timeout/5)
	return o
}

func (o Options) validate() error {
	if err := settings.CheckUnits("fxdrain: Options", o); err != nil {
		return err
	}
	all := fmt.Sprintf("Timeout (DRAIN_TIMEOUT) is %v, Delay (DRAIN_DELAY) is %v and Reserve (DRAIN_RESERVE) is %v", o.Timeout, o.Delay, o.Reserve)
	switch {
	case min(o.Timeout, o.Delay, o.Reserve) < 0:
		return fmt.Errorf("fxdrain: %s: none may be negative, since a stop always has a deadline", all)
	case o.Delay >= o.Timeout-o.Reserve:
		return fmt.Errorf("fxdrain: %s: that leaves no time to drain; make Timeout longer than Delay plus Reserve", all)
	}
	_, err := parseSignals(o.Signals)
	return err
}
