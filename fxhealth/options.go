package fxhealth

import (
	"cmp"
	"fmt"
	"path"
	"strings"
	"time"

	"github.com/fxgrace/fxgrace/internal/settings"
)

// Options holds the probes' paths, and the settings of each [Check] that has
// none of its own. Override it with fx.Decorate. A zero field takes its default.
type Options struct {
	// LivePath serves the liveness probe. HEALTH_LIVE_PATH; default /health/live.
	LivePath string `env:"HEALTH_LIVE_PATH"`
	// ReadyPath serves the readiness probe. HEALTH_READY_PATH; default /health/ready.
	ReadyPath string `env:"HEALTH_READY_PATH"`
	// StartupPath serves the startup probe. HEALTH_STARTUP_PATH; default /health/startup.
	StartupPath string `env:"HEALTH_STARTUP_PATH"`

	// Interval is the pause between two runs of a check. HEALTH_INTERVAL; default 2s.
	Interval time.Duration `env:"HEALTH_INTERVAL"`
	// Timeout is how long a run may take before it counts as failed.
	// HEALTH_TIMEOUT; default 2s.
	Timeout time.Duration `env:"HEALTH_TIMEOUT"`
	// FailureThreshold is how many failures in a row take a check down.
	// HEALTH_FAILURE_THRESHOLD; default 3.
	FailureThreshold int `env:"HEALTH_FAILURE_THRESHOLD"`
	// SuccessThreshold is how many passes in a row bring a check back up. The first
	// run needs only itself. HEALTH_SUCCESS_THRESHOLD; default 1.
	SuccessThreshold int `env:"HEALTH_SUCCESS_THRESHOLD"`
	// MaxAge is how long a check stays up without a new pass, which matters when a
	// run hangs. Negative lifts the limit. HEALTH_MAX_AGE; default
	// FailureThreshold × (Interval + Timeout).
	MaxAge time.Duration `env:"HEALTH_MAX_AGE"`
}

func newOptions() (Options, error) { return settings.FromEnv(Options{}.withDefaults()) }

func (o Options) withDefaults() Options {
	o.LivePath = cmp.Or(o.LivePath, "/health/live")
	o.ReadyPath = cmp.Or(o.ReadyPath, "/health/ready")
	o.StartupPath = cmp.Or(o.StartupPath, "/health/startup")
	o.Interval = cmp.Or(o.Interval, 2*time.Second)
	o.Timeout = cmp.Or(o.Timeout, 2*time.Second)
	o.FailureThreshold = cmp.Or(o.FailureThreshold, 3)
	o.SuccessThreshold = cmp.Or(o.SuccessThreshold, 1)
	return o
}

func (o Options) validate() error {
	taken := map[string]string{}
	for _, p := range []struct{ name, path string }{
		{"LivePath (HEALTH_LIVE_PATH)", o.LivePath},
		{"ReadyPath (HEALTH_READY_PATH)", o.ReadyPath},
		{"StartupPath (HEALTH_STARTUP_PATH)", o.StartupPath},
	} {
		// Anything else would be a pattern, or a whole subtree, to a router.
		if p.path == "/" || p.path != path.Clean("/"+p.path) || strings.ContainsAny(p.path, " \t{}*?#%") {
			return fmt.Errorf("fxhealth: %s is %s: use a plain path with no slash at its end, such as /healthz", p.name, settings.Quote(p.path))
		}
		if other, ok := taken[p.path]; ok {
			return fmt.Errorf("fxhealth: %s and %s are both %q: give each probe its own path", other, p.name, p.path)
		}
		taken[p.path] = p.name
	}
	if err := (Check{}).withDefaults(o).validateTiming(); err != nil {
		return fmt.Errorf("fxhealth: %w", err)
	}
	return nil
}
