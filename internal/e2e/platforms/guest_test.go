package platforms

import (
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
)

// patience bounds each wait. It matters only when a test is about to fail.
const patience = 5 * time.Minute

func skipOutsideTheGuest(t *testing.T) {
	if _, err := os.Stat("/etc/systemd/system/fxgrace-guest.service"); err != nil {
		t.Skip("this runs only in the guest of .ci/run platforms")
	}
}

// sh runs a script that must succeed, and returns its standard output.
func sh(t *testing.T, script string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command("sh", "-ec", script)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", script, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// until polls slowly, since each look takes the guest's processor from what is awaited.
func until(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Second) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func startLoad(t *testing.T, cfg load.Config) *load.Run {
	t.Helper()
	cfg.MaxDuration = 20 * time.Minute
	run, err := load.Start(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { run.Stop() })
	return run
}

func anOrder(addr string) load.Config {
	return load.Config{Addr: addr, Method: http.MethodPost, Path: "/orders", Timeout: 2 * time.Minute,
		Body: func(int) []byte { return []byte(`{"item":"tea","quantity":1}`) }}
}

// traffic is about five orders a second, by protocol, from clients that never retry. Most keep
// their connections, and one for each protocol opens a new one for every order.
type traffic map[string]*load.Run

func placeOrders(t *testing.T, addr string) traffic {
	runs := traffic{}
	for protocol, http2 := range map[string]bool{"HTTP/1.1": false, "HTTP/2": true} {
		cfg := anOrder(addr)
		cfg.HTTP2, cfg.Clients, cfg.RoundTrip = http2, 4, 10*time.Millisecond
		cfg.Think, cfg.Jitter, cfg.Trickle = time.Second, 2*time.Second, 2*time.Second
		runs[protocol] = startLoad(t, cfg)
	}
	runs.flow(t)
	return runs
}

// flow returns when each protocol has had five more answers.
func (tr traffic) flow(t *testing.T) {
	t.Helper()
	for protocol, run := range tr {
		before := run.Result().OK
		until(t, protocol+" is served", func() bool { return run.Result().OK >= before+5 })
	}
}

// stop ends the traffic, logs its figures and returns their sums.
func (tr traffic) stop(t *testing.T, during string) (ok, failed int) {
	t.Helper()
	for protocol, run := range tr {
		result := run.Stop()
		t.Logf("%s, %s: %v", during, protocol, result)
		ok, failed = ok+result.OK, failed+result.Failed
	}
	return ok, failed
}
