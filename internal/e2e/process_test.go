//go:build unix

package e2e

import (
	"cmp"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/testkit"
)

// A process that should be gone by a timeout of 4 s may take this much longer to
// be reaped on a busy machine. Every fault that these tests look for takes an hour.
const (
	shortBudget = "DRAIN_TIMEOUT=4s"
	deadline    = 4*time.Second + 3*time.Second
	noDelay     = "DRAIN_DELAY=0s"
)

// scenario is a run of the program in ./scenario.
type scenario struct {
	*testkit.Process
	t *testing.T
}

// exits checks the exit code, and that the output holds the texts in this order.
func (s scenario) exits(code int, texts ...string) {
	s.t.Helper()
	if got := s.Wait(); got != code {
		s.t.Errorf("exit code %d, want %d", got, code)
	}
	rest := s.Output()
	for _, text := range texts {
		var found bool
		if _, rest, found = strings.Cut(rest, text); !found {
			s.t.Fatalf("the output lacks %q, or has it too early", text)
		}
	}
}

func (s scenario) exitsOnTime(since time.Time, texts ...string) {
	s.t.Helper()
	s.exits(1, texts...)
	if took := time.Since(since); took > deadline {
		s.t.Errorf("the process lived for %v", took)
	}
}

// crashes checks what Kubernetes would show of a crash under FallbackToLogsOnError:
// the termination log, or if that is empty the last 2,048 bytes of the output.
func crashes(t *testing.T, bin, name string, texts ...string) {
	path := filepath.Join(t.TempDir(), "termination-log")
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	s := scenario{testkit.Start(t, bin, "SCENARIO="+name, "TERMINATION_LOG="+path), t}
	s.Await("mark: running")
	s.Signal(syscall.SIGHUP)
	s.exits(2)
	written, _ := os.ReadFile(path)
	out := s.Output()
	message := cmp.Or(string(written), out[max(0, len(out)-2048):])
	for _, text := range texts {
		if !strings.Contains(message, text) {
			t.Errorf("the pod's message lacks %q:\n%s", text, message)
		}
	}
}

// fakeSystemd returns the variable that names its socket, and a wait for a message with a
// prefix. That skips the messages that repeat, and fails at any other.
func fakeSystemd(t *testing.T) (env string, hears func(prefix string)) {
	dir, err := os.MkdirTemp("", "notify") // t.TempDir's is too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	path := filepath.Join(dir, "socket")
	systemd, err := net.ListenPacket("unixgram", path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { systemd.Close() })
	return "NOTIFY_SOCKET=" + path, func(prefix string) {
		t.Helper()
		_ = systemd.SetReadDeadline(time.Now().Add(testkit.Patience))
		for packet := make([]byte, 4096); ; {
			n, _, err := systemd.ReadFrom(packet)
			got := string(packet[:n])
			if strings.HasPrefix(got, prefix) {
				return
			}
			if got != "WATCHDOG=1" && !strings.HasPrefix(got, "EXTEND_TIMEOUT_USEC=") {
				t.Fatalf("systemd heard %q (error: %v), want %q", got, err, prefix)
			}
		}
	}
}

func TestProcess(t *testing.T) {
	t.Parallel()
	bin := testkit.Build(t, "./scenario")
	launch := func(t *testing.T, name string, env ...string) scenario {
		return scenario{testkit.Start(t, bin, append(env, "SCENARIO="+name)...), t}
	}
	start := func(t *testing.T, name string, env ...string) scenario {
		s := launch(t, name, env...)
		s.Await("mark: running")
		return s
	}
	// startPiped returns the reading end of the program's output, and a wait for its marks.
	startPiped := func(t *testing.T, name string) (scenario, *os.File, func(string)) {
		r, w, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { r.Close() })
		defer w.Close()
		marks := filepath.Join(t.TempDir(), "marks")
		cmd := exec.Command(bin)
		cmd.Env, cmd.Stdout, cmd.Stderr = testkit.Env("SCENARIO="+name, "MARKS="+marks, shortBudget, noDelay), w, w
		await := func(mark string) {
			testkit.Until(t, mark, func() bool { b, _ := os.ReadFile(marks); return strings.Contains(string(b), mark) })
		}
		s := scenario{testkit.StartCmd(t, cmd), t}
		await("running")
		return s, r, await
	}
	terminationLog := func(t *testing.T) (string, func(...string)) {
		path := filepath.Join(t.TempDir(), "termination-log")
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		return "TERMINATION_LOG=" + path, func(texts ...string) {
			got, _ := os.ReadFile(path)
			for _, text := range texts {
				if !strings.Contains(string(got), text) {
					t.Errorf("the termination log lacks %q:\n%s", text, got)
				}
			}
		}
	}

	for name, test := range map[string]func(t *testing.T){
		"SIGTERM waits out the delay, and repeats change nothing": func(t *testing.T) {
			s := start(t, "server", "DRAIN_DELAY=1s")
			signalled := time.Now()
			s.Signal(syscall.SIGTERM)
			for !strings.Contains(s.Output(), `"msg":"stopped"`) && time.Since(signalled) < testkit.Patience {
				s.Signal(syscall.SIGTERM)
				time.Sleep(time.Millisecond)
			}
			s.Signal(syscall.SIGTERM)
			s.exits(0, "unready", "server drained", "pool closed", `"msg":"stopped","cause":"SIGTERM"`)
			if took := time.Since(signalled); took < time.Second {
				t.Errorf("gone after %v", took)
			}
		},
		"SIGINT skips the delay and is not taken for a second one": func(t *testing.T) {
			for range 10 { // fx hears the signal too, and may be first
				s := start(t, "server", "DRAIN_TIMEOUT=1h", "DRAIN_DELAY=30m")
				s.Signal(os.Interrupt)
				s.exits(0, "server drained", `"msg":"stopped","cause":"SIGINT"`)
			}
		},
		"SIGINT during a stop moves the work deadline to now": func(t *testing.T) {
			s := start(t, "patient", "DRAIN_TIMEOUT=1h", "DRAIN_DELAY=30m")
			s.Signal(syscall.SIGTERM)
			s.Await("unready")
			s.Signal(os.Interrupt)
			s.exits(0, "cancelled: fxdrain: the stop's deadline has passed", "pool closed")
		},
		"one more SIGINT exits at once": func(t *testing.T) {
			s := start(t, "stuck-pool", "DRAIN_TIMEOUT=1h")
			s.Signal(syscall.SIGTERM)
			s.Await("closing the leaky pool")
			s.Signal(os.Interrupt)
			s.Await("hurrying")
			testkit.Until(t, "a press is not taken for an echo", func() bool { s.Signal(os.Interrupt); return s.Exited() })
			s.exits(1)
		},
		"a stuck handler and a stuck closer are both named": func(t *testing.T) {
			s := start(t, "stuck-handler", "HTTP_ADDR=127.0.0.1:0", "DRAIN_TIMEOUT=4s", "DRAIN_RESERVE=3500ms", noDelay)
			conn, err := net.Dial("tcp", strings.TrimPrefix(s.Await("mark: address "), "mark: address "))
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			if _, err := io.WriteString(conn, "GET /stuck HTTP/1.1\r\nHost: test\r\n\r\n"); err != nil {
				t.Fatal(err)
			}
			s.Await("handling")
			signalled := time.Now()
			s.Signal(syscall.SIGTERM)
			s.exitsOnTime(signalled, "pool closed", "a hook was abandoned", `main.closeLeakyPool\n`, "scenario/main.go:", "stopped with failures", "GET /stuck", "main.closeLeakyPool", `"requests":{"finished":0,"abandoned":1}`)
		},
		"a buffered log is flushed": func(t *testing.T) {
			s := start(t, "idle", "BUFFERED=1")
			s.Signal(syscall.SIGTERM)
			s.exits(0, "last words", `"msg":"stopped"`)
		},
		"a full pipe that nobody reads": func(t *testing.T) {
			s, output, await := startPiped(t, "flood")
			s.Signal(syscall.SIGHUP)
			// Once the flood has begun, its writer holds the logger's lock for good.
			if _, err := io.CopyN(io.Discard, output, 1<<20); err != nil {
				t.Fatal(err)
			}
			signalled := time.Now()
			s.Signal(syscall.SIGTERM)
			s.exitsOnTime(signalled)
			await("pool closed")
		},
		"a pipe whose reader has gone": func(t *testing.T) {
			s, output, await := startPiped(t, "idle")
			output.Close()
			s.Signal(syscall.SIGTERM)
			s.exits(0)
			await("pool closed")
		},
		"a signal during the start": func(t *testing.T) {
			s := launch(t, "slow-start")
			s.Await("migrating")
			s.Signal(syscall.SIGTERM)
			s.exits(1, "pool closed", `"msg":"stopped with failures"`, "the start was interrupted by SIGTERM in OnStart hook", `"hooks":`)
			if strings.Contains(s.Output(), "unready") {
				t.Error("a Readiness hook ran")
			}
		},
		"a start that times out": func(t *testing.T) {
			launch(t, "start-timeout").exits(1, "the start timed out in OnStart hook main.hang", "pool closed")
		},
		"fx.Shutdowner and its exit code": func(t *testing.T) {
			s := start(t, "shutdowner")
			s.Signal(syscall.SIGHUP)
			s.exits(3, "unready", "pool closed", `"cause":"app.Stop or fx.Shutdowner"`)
		},
		"logger.Fatal in a worker": func(t *testing.T) {
			env, holds := terminationLog(t)
			s := start(t, "fatal", env)
			s.Signal(syscall.SIGHUP)
			s.exits(1, "unready", "pool closed", `"cause":"logger.Fatal: no disk"`)
			holds("logger.Fatal: no disk")
			if strings.Contains(s.Output(), "Fatal returned") {
				t.Error("Fatal returned to its caller")
			}
		},
		"logger.Fatal before the start": func(t *testing.T) {
			env, holds := terminationLog(t)
			launch(t, "fatal-in-constructor", env, "DRAIN_TIMEOUT=1h").exits(1, "no config")
			holds("no config")
		},
		"logger.Fatal in main": func(t *testing.T) {
			launch(t, "no-run-no-start", "DRAIN_TIMEOUT=1h").exits(1, "pool closed", "no start")
			launch(t, "no-run-fatal", "DRAIN_TIMEOUT=1h").exits(1, "in main", "pool closed")
		},
		"a pipe that fills during a stop that no signal began": func(t *testing.T) {
			s, _, await := startPiped(t, "flood-in-stop")
			began := time.Now()
			s.Signal(syscall.SIGHUP)
			s.exitsOnTime(began)
			await("pool closed")
		},
		"a failure during a stop": func(t *testing.T) {
			s := start(t, "fail-in-stop")
			s.Signal(syscall.SIGTERM)
			s.exits(1, "fatal error", "pool closed")
		},
		"a failure in a main that waits for nothing": func(t *testing.T) {
			s := start(t, "no-run", shortBudget, noDelay)
			failed := time.Now()
			s.Signal(syscall.SIGHUP)
			s.exitsOnTime(failed, "pool closed")
		},
		"the exit code of app.Wait after a failure": func(t *testing.T) {
			s := start(t, "no-run-wait")
			s.Signal(syscall.SIGHUP)
			s.exits(1)
		},
		"a panic in an unsupervised goroutine": func(t *testing.T) {
			crashes(t, bin, "unsupervised", "panic: nobody recovers this", "scenario/main.go")
		},
		"a concurrent map write": func(t *testing.T) {
			if runtime.NumCPU() == 1 {
				t.Skip("the runtime notices it only between two CPUs")
			}
			crashes(t, testkit.BuildWithoutRace(t, "./scenario"), "map-race", "fatal error: concurrent map writes")
		},
		"a job that finishes, and one that a signal interrupts": func(t *testing.T) {
			for sig, code := range map[os.Signal]int{syscall.SIGHUP: 0, syscall.SIGTERM: 1} {
				s := launch(t, "once")
				s.Await("migrating")
				s.Signal(sig)
				s.exits(code, "pool closed")
			}
		},
		"a job that succeeds while the trace collector is down": func(t *testing.T) {
			launch(t, "dead-collector", "DRAIN_TIMEOUT=1h").exits(0, "pool closed", "a Telemetry hook did not finish", "TracerProvider", `"msg":"stopped"`)
		},
		"DRAIN_SIGNALS makes each a normal stop, which a repeat does not hurry": func(t *testing.T) {
			for name, sig := range map[string]os.Signal{"SIGINT": os.Interrupt, "SIGHUP": syscall.SIGHUP, "SIGQUIT": syscall.SIGQUIT} {
				s := start(t, "server", "DRAIN_SIGNALS=INT, sighup,Quit", "DRAIN_DELAY=500ms")
				testkit.Until(t, "it has stopped", func() bool { s.Signal(sig); return strings.Contains(s.Output(), `"msg":"stopped`) })
				s.exits(0, `"cause":"`+name+`","delay":0.5`, "server drained", `"msg":"stopped"`)
				if strings.Contains(s.Output(), "hurrying") {
					t.Errorf("%s hurried the stop", name)
				}
			}
		},
		"one Ctrl-C under timeout, which passes it on, counts once": func(t *testing.T) {
			cmd := exec.Command("timeout", "--verbose", "1h", bin)
			cmd.Env, cmd.SysProcAttr = testkit.Env("SCENARIO=slow-request", "DRAIN_TIMEOUT=1h", "LC_ALL=C"), &syscall.SysProcAttr{Setpgid: true}
			if cmd.Err != nil {
				t.Skip(cmd.Err)
			}
			s := scenario{testkit.StartCmd(t, cmd), t}
			t.Cleanup(func() { _ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) })
			pid, _ := strconv.Atoi(strings.TrimPrefix(s.Await("mark: pid "), "mark: pid "))
			s.Await("mark: running")
			_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) // as a terminal does
			s.Await("sending signal INT")
			s.Await("unready")
			_ = syscall.Kill(pid, syscall.SIGHUP)
			s.exits(0, `"msg":"stopped","cause":"SIGINT"`)
		},
		"a second Ctrl-C hurries": func(t *testing.T) {
			s := start(t, "slow-request", "DRAIN_TIMEOUT=1h")
			testkit.Until(t, "the stop is hurried", func() bool { s.Signal(os.Interrupt); return strings.Contains(s.Output(), "hurrying") })
			s.exits(1)
		},
		"the first probe after the process was frozen": func(t *testing.T) {
			s := start(t, "checked", "HTTP_ADDR=127.0.0.1:0", "HEALTH_INTERVAL=100ms", "HEALTH_TIMEOUT=2s", "HEALTH_MAX_AGE=2500ms", "HEALTH_FAILURE_THRESHOLD=1")
			conn, err := net.Dial("tcp", strings.TrimPrefix(s.Await("mark: address "), "mark: address "))
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			s.Await("check is up")
			s.Signal(syscall.SIGSTOP)
			time.Sleep(3 * time.Second) // the freeze itself, longer than both limits
			_, _ = io.WriteString(conn, "GET /health/ready HTTP/1.0\r\n\r\n")
			before := strings.Count(s.Output(), "checking")
			s.Signal(syscall.SIGCONT)
			answer, _ := io.ReadAll(conn)
			testkit.Until(t, "a whole run has followed", func() bool { return strings.Count(s.Output(), "checking") >= before+2 })
			if !strings.HasPrefix(string(answer), "HTTP/1.0 200") || strings.Contains(s.Output(), "check is down") {
				t.Errorf("the probe answered %s", answer)
			}
		},
		"systemd hears what the app waits for, READY=1 only once it can serve, and why it stops": func(t *testing.T) {
			env, hears := fakeSystemd(t)
			s := launch(t, "warming", env, "WATCHDOG_USEC=60000")
			for range 2 {
				hears("EXTEND_TIMEOUT_USEC=30000000\nSTATUS=not ready: held for warming")
				hears("WATCHDOG=1")
			}
			s.Signal(syscall.SIGHUP)
			hears("READY=1\nSTATUS=ready")
			s.Signal(syscall.SIGHUP)
			hears("STOPPING=1\nEXTEND_TIMEOUT_USEC=30000000\nSTATUS=stopping: broken READY=1")
			s.exits(1)
		},
		"systemd hears which hook or check holds up the start": func(t *testing.T) {
			for name, status := range map[string]string{"slow-start": "starting: in OnStart hook main.", "check-down": "not ready: check db is down"} {
				env, hears := fakeSystemd(t)
				launch(t, name, env)
				hears("EXTEND_TIMEOUT_USEC=30000000\nSTATUS=" + status)
			}
		},
		"a bad variable is the start of systemd's status and of the termination log": func(t *testing.T) {
			const cause = `HEALTH_INTERVAL="soon" is not valid`
			env, hears := fakeSystemd(t)
			path := writeFile(t, t.TempDir(), "termination-log", "")
			launch(t, "warming", env, "TERMINATION_LOG="+path, "HEALTH_INTERVAL=soon").exits(1)
			hears("STATUS=cannot start: " + cause)
			if got, _ := os.ReadFile(path); !strings.HasPrefix(string(got), cause) {
				t.Errorf("the termination log is %q", got)
			}
		},
	} {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t) })
	}
}
