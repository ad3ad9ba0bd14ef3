package fxqueue_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/testkit"
)

// FXGRACE_PREVIOUS names a checkout of the previous release.
func TestReplicasOfThePreviousReleaseShareADurableThroughAnUpgradeAndARollback(t *testing.T) {
	checkout := os.Getenv("FXGRACE_PREVIOUS")
	if checkout == "" {
		t.Skip("needs the previous release; set FXGRACE_PREVIOUS")
	}
	s, b := setup(t)
	const attempts = 6
	current := newDeployment(t, testkit.Build(t, "./testdata/replica"), s.URL(),
		"WORKERS=2", "ACK_WAIT=30s", fmt.Sprint("QUEUE_MAX_ATTEMPTS=", attempts), "QUEUE_RETRY_DELAY=200ms", "QUEUE_MAX_RETRY_DELAY=200ms")
	previous := *current
	previous.command = []string{filepath.Join(t.TempDir(), "previous")}
	if output, err := exec.Command("go", "build", "-C", checkout, "-o", previous.command[0], "./fxqueue/testdata/replica").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}

	// Each step replaces the older of two replicas, while messages of every kind are between attempts.
	var actions []string
	send := func(action string) {
		time.Sleep(20 * time.Millisecond)
		b.instruct("orders.billing.new", fmt.Sprint(len(actions)), action, 5)
		actions = append(actions, action)
	}
	replicas := []*testkit.Process{previous.start(), previous.start()}
	for _, next := range []*deployment{current, current, &previous, &previous} {
		for i := range 50 {
			send([]string{"fail", "ok", "ok", "flaky", "ok"}[i%5])
		}
		replicas = append(replicas, next.start())
		current.stop(replicas[len(replicas)-3])
	}
	b.awaitSettled()
	for _, replica := range replicas[len(replicas)-2:] {
		current.stop(replica)
	}

	handled, failed, letters := current.tally("handled"), current.tally("failed"), b.deadLetterErrors()
	exact := 0
	for i, action := range actions {
		// A new replica excuses failures until it has witnesses, and none may count more than happened.
		id, bad := fmt.Sprint(i), action == "fail"
		if bad && (failed[id] < attempts || letters[id] != "declined") || !bad && (handled[id] != 1 || letters[id] != "") {
			t.Errorf("%s (%s) was handled %d times and failed %d times, and its letter says %q", id, action, handled[id], failed[id], letters[id])
		}
		if failed[id] == attempts {
			exact++
		}
	}
	for _, replica := range replicas {
		if strings.Contains(replica.Output(), noHistory) {
			t.Error("a replica could not read another's record")
		}
	}
	t.Logf("%d messages made %d letters, %d of them after exactly %d failures", len(actions), len(letters), exact, attempts)
}
