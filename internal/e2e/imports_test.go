package e2e

import (
	"os/exec"
	"strings"
	"testing"
)

// depguard sees only direct imports. This sees all that gets linked.
func TestWhatTheModulesLink(t *testing.T) {
	t.Parallel()
	for pkgs, banned := range map[string][]string{
		"fxdrain fxfatal fxhealth fxhttp": {"nats-io", "database/sql"},
		"fxops":                           {"nats-io", "expvar", "net/http/pprof"},
		"fxqueue fxqueue/outbox":          {"nats-server", "pgx", "sqlite", "otel/sdk"},
	} {
		cmd := exec.CommandContext(t.Context(), "go", strings.Fields("list -deps ./"+strings.ReplaceAll(pkgs, " ", " ./"))...)
		cmd.Dir = "../.."
		deps, err := cmd.Output()
		if err != nil {
			t.Fatal(err)
		}
		for _, name := range banned {
			if strings.Contains(string(deps), name) {
				t.Errorf("%s links %s", pkgs, name)
			}
		}
	}
}
