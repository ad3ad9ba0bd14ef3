package natstest

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/fxgrace/fxgrace/internal/testkit"
)

// process is a server that runs as a program of its own.
type process struct {
	tb    testing.TB
	run   *testkit.Process
	ports struct{ Nats, Cluster, Monitoring []string } // URLs
}

func startProcess(tb testing.TB, program, configFile string, clustered bool) instance {
	tb.Helper()
	portsDir := tb.TempDir()
	cmd := exec.Command(program, "--config", configFile, "--ports_file_dir", portsDir)
	if clustered {
		// 2.10.29 starts the goroutine that sends Raft messages before it stores the
		// account that they need. If that goroutine runs first, the server never sends
		// one. With a single thread it runs second.
		cmd.Env = testkit.Env("GOMAXPROCS=1")
	}
	p := &process{tb: tb, run: testkit.StartCmd(tb, cmd)}
	p.run.Await("Server is ready")
	testkit.Until(tb, "the NATS server has written its ports", func() bool {
		files, _ := filepath.Glob(filepath.Join(portsDir, "*.ports"))
		if len(files) == 0 {
			return false
		}
		text, err := os.ReadFile(files[0])
		return err == nil && json.Unmarshal(text, &p.ports) == nil
	})
	return p
}

func (p *process) addrs() (clients, routes, monitor string) {
	host := func(urls []string) (addr string) {
		if len(urls) > 0 {
			_, addr, _ = strings.Cut(urls[0], "://")
		}
		return addr
	}
	return host(p.ports.Nats), host(p.ports.Cluster), host(p.ports.Monitoring)
}

func (p *process) reload() {
	p.tb.Helper()
	reloads := func() int { return strings.Count(p.run.Output(), "Reloaded server configuration") }
	before := reloads()
	p.run.Signal(syscall.SIGHUP)
	testkit.Until(p.tb, "the NATS server has reloaded", func() bool { return reloads() > before })
}

func (p *process) lameDuck() { p.run.Signal(syscall.SIGUSR2) }
func (p *process) wait()     { p.run.Wait() }
func (p *process) crash()    { p.end(syscall.SIGKILL) }
func (p *process) stop()     { p.end(syscall.SIGINT) }

func (p *process) end(signal os.Signal) {
	p.run.Signal(signal)
	p.run.Wait()
}
