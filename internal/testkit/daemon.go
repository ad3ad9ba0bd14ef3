//go:build unix

package testkit

import (
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
)

// Program finds a tool where Debian puts it, or else on the PATH. Without it the
// test is skipped, or fails if CI is set.
func Program(tb testing.TB, name, debian string) string {
	tb.Helper()
	if found, _ := filepath.Glob(debian); len(found) > 0 {
		return found[len(found)-1]
	}
	path, err := exec.LookPath(name)
	if err != nil {
		const advice = "%s is missing: run .ci/run install"
		if os.Getenv("CI") != "" {
			tb.Fatalf(advice, name)
		}
		tb.Skipf(advice, name)
	}
	return path
}

// Daemon is a server that can be stopped and started again at the same address.
type Daemon struct {
	Addr string

	tb      testing.TB
	command func() *exec.Cmd
	ready   string
	process *Process
}

// StartDaemon returns once the command has written ready, and stops it when the test ends.
func StartDaemon(tb testing.TB, addr, ready string, command func() *exec.Cmd) *Daemon {
	d := &Daemon{Addr: addr, tb: tb, command: command, ready: ready}
	d.Start()
	return d
}

// Start starts the server again after Stop.
func (d *Daemon) Start() {
	d.process = StartCmd(d.tb, d.command())
	d.tb.Cleanup(d.Stop) // before the kill, which would orphan PostgreSQL's children
	d.process.Await(d.ready)
}

// Stop ends the server, which cuts its clients off.
func (d *Daemon) Stop() {
	d.process.Signal(syscall.SIGINT)
	d.process.Wait()
}

// StartPostgres starts a new PostgreSQL server that trusts everyone. Its superuser is "app".
func StartPostgres(tb testing.TB) *Daemon {
	initdb := Program(tb, "initdb", "/usr/lib/postgresql/*/bin/initdb")
	dir, command := Unprivileged(tb)
	if out, err := command(initdb, "--no-sync", "--no-locale", "-E", "UTF8", "-U", "app", "-A", "trust", "-D", dir).CombinedOutput(); err != nil {
		tb.Fatalf("initdb: %v\n%s", err, out)
	}
	addr := FreeAddr(tb)
	host, port, _ := net.SplitHostPort(addr)
	return StartDaemon(tb, addr, "ready to accept connections", func() *exec.Cmd {
		return command(filepath.Join(filepath.Dir(initdb), "postgres"), "-h", host, "-p", port, "-k", "", "-F", "-N", "200", "-D", dir)
	})
}

// Unprivileged is for servers that refuse to run as root. It returns a temporary folder,
// and a maker of commands that run in it as its owner: nobody, if the test runs as root.
func Unprivileged(tb testing.TB) (dir string, command func(bin string, args ...string) *exec.Cmd) {
	dir, err := os.MkdirTemp("", "server") // another user cannot reach into tb.TempDir
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { os.RemoveAll(dir) })
	var as *syscall.Credential
	if os.Geteuid() == 0 {
		nobody, err := user.Lookup("nobody")
		if err != nil {
			tb.Fatal(err)
		}
		id, _ := strconv.Atoi(nobody.Uid)
		as = &syscall.Credential{Uid: uint32(id), Gid: uint32(id)}
		if err := os.Chown(dir, id, id); err != nil {
			tb.Fatal(err)
		}
	}
	return dir, func(bin string, args ...string) *exec.Cmd {
		cmd := exec.Command(bin, args...)
		cmd.Dir, cmd.SysProcAttr = dir, &syscall.SysProcAttr{Credential: as}
		return cmd
	}
}
