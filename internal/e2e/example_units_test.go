//go:build unix

package e2e

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/socket"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// unitValues returns every value that a unit gives a key.
func unitValues(unit, key string) (values []string) {
	for _, m := range regexp.MustCompile("(?m)^"+key+"=(.*)$").FindAllStringSubmatch(unit, -1) {
		values = append(values, m[1])
	}
	return values
}

// testSystemdUnits has systemd check the units, and then plays its part as they say:
// it holds the socket, waits for READY=1, and starts a process once the last has gone.
func testSystemdUnits(t *testing.T, bin string) {
	dir := t.TempDir()
	socketUnit := readFile(t, "example/deploy/systemd/orders.socket")
	service := strings.Replace(readFile(t, "example/deploy/systemd/orders.service"), "/usr/local/bin/orders", bin, 1)
	verify := exec.Command(testkit.Program(t, "systemd-analyze", ""), "verify", writeFile(t, dir, "orders.socket", socketUnit), writeFile(t, dir, "orders.service", service))
	// An unknown key or a bad value is only a warning. Warnings may also be about the host's own units.
	if out, err := verify.CombinedOutput(); err != nil || strings.Contains(string(out), "orders.s") {
		t.Fatalf("systemd-analyze: %v\n%s", err, out)
	}

	listener, err := socket.Listen("127.0.0.1:0") // plain TCP like systemd's, where net.Listen's is multipath
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	held, err := listener.(*net.TCPListener).File()
	if err != nil {
		t.Fatal(err)
	}
	defer held.Close()
	notifyPath, awaitNotice := listenAsSystemd(t)

	start := func() *replica {
		cmd := exec.Command("sh", "-c", `LISTEN_PID=$$ exec "$0"`, unitValues(service, "ExecStart")[0])
		cmd.ExtraFiles = []*os.File{held}
		cmd.Env = testkit.Env(slices.Concat(isolated, unitValues(service, "Environment"), []string{
			"LISTEN_FDS=1", "LISTEN_FDNAMES=" + unitValues(socketUnit, "FileDescriptorName")[0], "NOTIFY_SOCKET=" + notifyPath,
			"WATCHDOG_USEC=" + unitValues(service, "WatchdogSec")[0] + "000000", "DATA_DIR=" + dir, "ADMIN_ADDR=127.0.0.1:0",
		})...)
		r := &replica{Process: testkit.StartCmd(t, cmd), t: t}
		awaitNotice("WATCHDOG=1", "READY=1")
		return r
	}
	stop := func(r *replica) {
		r.Signal(syscall.SIGTERM)
		awaitNotice("STOPPING=1")
		r.exitsCleanly()
	}

	r, addr := start(), listener.Addr().String()
	traffic := placeOrders(t, addr, steady)
	for range 3 {
		traffic.flow(20)
		stop(r)
		r = start()
	}
	traffic.flow(20)
	traffic.allStoredOnce(addr)
	stop(r)
}

// listenAsSystemd returns a NOTIFY_SOCKET, and a wait for notices in any order.
func listenAsSystemd(t *testing.T) (path string, await func(notices ...string)) {
	dir, err := os.MkdirTemp("", "notify") // t.TempDir can be too long for a socket's name
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	path = filepath.Join(dir, "socket")
	conn, err := net.ListenPacket("unixgram", path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return path, func(notices ...string) {
		t.Helper()
		_ = conn.SetReadDeadline(time.Now().Add(testkit.Patience))
		for packet := make([]byte, 4096); len(notices) > 0; {
			n, _, err := conn.ReadFrom(packet)
			if err != nil {
				t.Fatalf("waiting for %q: %v", notices, err)
			}
			notices = slices.DeleteFunc(notices, func(notice string) bool { return strings.Contains(string(packet[:n]), notice) })
		}
	}
}
