package platforms

import (
	"encoding/json"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
)

// port is the ListenStream of orders.socket.
const port = "127.0.0.1:8080"

// documented returns the block of commands in docs/systemd.md that begins with a word.
func documented(t *testing.T, word string) string {
	page, err := os.ReadFile("docs/systemd.md")
	if err != nil {
		t.Fatal(err)
	}
	block := regexp.MustCompile("(?s)```sh\n(" + word + " .*?)```").FindSubmatch(page)
	if block == nil {
		t.Fatalf("docs/systemd.md has no block that begins with %s", word)
	}
	return string(block[1])
}

func property(t *testing.T, name string) string {
	t.Helper()
	return sh(t, "systemctl show --value -p "+name+" orders.service")
}

func awaitProperty(t *testing.T, name, prefix string) {
	t.Helper()
	until(t, name+" is "+prefix, func() bool { return strings.HasPrefix(property(t, name), prefix) })
}

// override adds settings to a unit until the test ends. They apply from the unit's next start.
func override(t *testing.T, unit, settings string) {
	dir := "/run/systemd/system/" + unit + ".d"
	sh(t, "mkdir -p "+dir+"; echo '"+settings+"' >"+dir+"/test.conf; systemctl daemon-reload")
	t.Cleanup(func() { sh(t, "rm -r "+dir+"; systemctl daemon-reload") })
}

// TestSystemdSetUp comes before the reboot.
func TestSystemdSetUp(t *testing.T) {
	skipOutsideTheGuest(t)
	sh(t, "echo HTTP_UNENCRYPTED_HTTP2=true >/etc/orders.env")
	sh(t, documented(t, "install"))
	if _, err := load.Once(t.Context(), anOrder(port)); err != nil {
		t.Error(err)
	}
}

func TestSystemdAfterAReboot(t *testing.T) {
	skipOutsideTheGuest(t)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(sh(t, "journalctl -b -u orders -n 60 | cut -c-400"))
		}
		sh(t, "systemctl stop orders.socket orders.service") // Kubernetes needs the processor
	})
	t.Run("the service runs though no client has connected", func(t *testing.T) {
		awaitProperty(t, "StatusText", "ready")
	})
	t.Run("restarts under load lose nothing", restartsLoseNothing)
	t.Run("connections wait while the start fails", connectionsOutlastFailedStarts)
	t.Run("a bad variable is in the status and the journal", badVariableIsShown)
	t.Run("a slow start and a slow stop get the time that they need", timeoutsAreExtended)
	t.Run("two ListenStream lines are both served", func(t *testing.T) {
		override(t, "orders.socket", "[Socket]\nListenStream=127.0.0.1:8082")
		sh(t, "systemctl stop orders.socket orders.service; systemctl start orders.service")
		for _, addr := range []string{port, "127.0.0.1:8082"} {
			if _, err := load.Once(t.Context(), anOrder(addr)); err != nil {
				t.Error(err)
			}
		}
	})
}

type totals struct{ Orders, Deliveries int }

// report asks the example what it has stored.
func report(t *testing.T) (stored totals) {
	t.Helper()
	body, err := load.Once(t.Context(), load.Config{Addr: port, Path: "/reports"})
	if err == nil {
		err = json.Unmarshal(body, &stored)
	}
	if err != nil {
		t.Fatal(err)
	}
	return stored
}

func restartsLoseNothing(t *testing.T) {
	before, orders := report(t), placeOrders(t, port)
	for range 10 {
		sh(t, "systemctl restart orders.service")
		orders.flow(t)
	}
	accepted, failed := orders.stop(t, "10 restarts")
	if failed > 0 {
		t.Errorf("%d requests failed", failed)
	}
	until(t, "every order is stored", func() bool { return report(t).Orders >= before.Orders+accepted })
	if got, want := report(t), (totals{before.Orders + accepted, before.Deliveries + accepted}); got != want {
		t.Errorf("the service has %+v, want %+v", got, want)
	}
	if log := sh(t, "journalctl -b -u orders"); strings.Contains(log, "Failed with result") {
		t.Error("a stop was not clean")
	}
}

// connectionsOutlastFailedStarts deploys a program that fails at once, so that even this
// slow guest passes systemd's default limit of five starts in ten seconds.
func connectionsOutlastFailedStarts(t *testing.T) {
	orders := placeOrders(t, port)
	sh(t, "install /bin/false /usr/local/bin/orders")
	for range 8 {
		if exec.Command("systemctl", "restart", "orders.service").Run() == nil {
			t.Error("the broken program started")
		}
	}
	time.Sleep(10 * time.Second) // systemd goes on trying by itself
	sh(t, "install orders /usr/local/bin/orders")
	if socket := sh(t, "systemctl show --value -p ActiveState orders.socket"); socket != "active" {
		t.Fatalf("the socket is %s", socket)
	}
	orders.flow(t)
	if _, failed := orders.stop(t, "a broken deploy"); failed > 0 {
		t.Errorf("%d requests failed", failed)
	}
}

func badVariableIsShown(t *testing.T) {
	const cause = `DRAIN_TIMEOUT="soon" is not valid`
	override(t, "orders.service", "[Service]\nEnvironment=DRAIN_TIMEOUT=soon")
	sh(t, "systemctl restart --no-block orders.service")
	awaitProperty(t, "StatusText", "cannot start: "+cause)
	until(t, "the documented filter shows the error", func() bool {
		out, _ := exec.Command("sh", "-c", documented(t, "journalctl")).Output() // it exits 1 until a line matches
		if strings.Contains(string(out), `"level":"info"`) {
			t.Fatalf("the filter lets other records through:\n%s", out)
		}
		return strings.Contains(string(out), strings.ReplaceAll(cause, `"`, `\"`))
	})
}

func timeoutsAreExtended(t *testing.T) {
	sh(t, "systemctl stop orders.service; rm -f /run/warm")
	override(t, "orders.service", "[Service]\nExecStart=\nExecStart=/opt/fixture\nEnvironment=FIXTURE=slow\nTimeoutStartSec=10\nTimeoutStopSec=3")
	sh(t, "systemctl start --no-block orders.service")
	awaitProperty(t, "StatusText", "not ready: held for a cold cache")
	process := property(t, "MainPID")
	time.Sleep(35 * time.Second) // past the unit's timeout, and past the first extension
	if state := property(t, "ActiveState"); state != "activating" {
		t.Errorf("the held service is %s", state)
	}
	sh(t, "touch /run/warm")
	awaitProperty(t, "ActiveState", "active")
	if property(t, "MainPID") != process {
		t.Error("systemd killed the slow start")
	}
	sh(t, "systemctl stop orders.service")
	if result := property(t, "Result"); result != "success" {
		t.Errorf("the slow stop ended in %s", result)
	}
}
