//go:build unix

package main

import (
	"encoding/json"
	"errors"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/fxgrace/fxgrace/internal/testkit"
)

// programs are built once, for all the subtests.
type programs struct{ drill, plain, graceful string }

func TestDrill(t *testing.T) {
	p := programs{testkit.Build(t, "."), testkit.Build(t, "./testdata/plain"), testkit.Build(t, "./testdata/graceful")}
	for name, test := range map[string]func(*testing.T){
		"passes a graceful service":     p.passes,
		"fails bad stops":               p.fails,
		"explains why it cannot run":    p.cannotRun,
		"prints a timeline and a list":  p.prints,
		"leaves no process behind":      p.leavesNothing,
		"spares what it did not start":  p.sparesOthers,
		"skips probes that are not set": p.skips,
		"blames cut handlers":           p.blamesCutHandlers,
		"sees refused streams":          p.seesRefusedStreams,
		"keeps a client idle":           p.keepsAClientIdle,
		"tells a drain from a death":    p.tellsADrainFromADeath,
		"gives up on an unknown probe":  p.givesUpOnAnUnknownProbe,
		"hints at the protocol":         p.hintsAtTheProtocol,
		"sends the chosen signal":       p.sendsTheChosenSignal,
		"finds the host":                p.findsTheHost,
		"ignores a last-moment flip":    p.ignoresALastMomentFlip,
		"sees fxhttp send away once":    p.seesFxhttpSendAwayOnce,
		"flags clients sent in circles": p.flagsClientsSentInCircles,
		"spares a service that rotates": p.sparesAServiceThatRotates,
		"holds a stream that is silent": p.holdsASilentStream,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t)
		})
	}
}

// published is the JSON as a script sees it. It shares no type with the drill,
// so that renaming a field there fails here.
type published struct {
	Verdict, Error           string
	Requests, Failed, Unsent int
	Failures                 map[string]int
	SentAway                 publishedSentAway
	Checks                   []struct {
		Name, Verdict, Detail string
		Advice                []struct{ Cause, Fix string }
	}
	Rounds []struct {
		Round, Requests, Failed, Unsent, ExitCode int
		Verdict                                   string
		Failures                                  map[string]int
		SentAway                                  publishedSentAway
		FirstSentAwayMs, LastSentAwayMs           *int
		NotReadyMs, NotLiveMs, LastAnswerMs       *int
		UnroutedMs, ListenerClosedMs, ExitedMs    int
		Killed                                    bool
	}

	stderr string
}

type publishedSentAway struct {
	Streams, Connections struct{ Clients, Times, Most int }
}

func (p published) checks(verdict string) (names []string) {
	for _, c := range p.Checks {
		if c.Verdict == verdict {
			names = append(names, c.Name)
		}
	}
	return names
}

func (p programs) text(t *testing.T, wantCode int, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, errOut strings.Builder
	cmd := exec.Command(p.drill, append([]string{"-rounds", "1", "-warmup", "0"}, args...)...)
	cmd.Env, cmd.Stdout, cmd.Stderr = testkit.Env(), &out, &errOut
	if code := testkit.StartCmd(t, cmd).Wait(); code != wantCode {
		t.Fatalf("exit code %d, want %d\n%s\n%s", code, wantCode, &errOut, &out)
	}
	return out.String(), errOut.String()
}

func (p programs) json(t *testing.T, wantCode int, args ...string) (rep published) {
	t.Helper()
	stdout, stderr := p.text(t, wantCode, append([]string{"-json"}, args...)...)
	t.Logf("%s\n%s", stderr, stdout)
	dec := json.NewDecoder(strings.NewReader(stdout))
	dec.DisallowUnknownFields()
	if err := dec.Decode(&rep); err != nil {
		t.Fatal(err)
	}
	if want := []string{"pass", "fail", "error"}[wantCode]; rep.Verdict != want {
		t.Errorf("verdict %q, want %q", rep.Verdict, want)
	}
	rep.stderr = stderr
	return rep
}

func (p programs) passes(t *testing.T) {
	rep := p.json(t, 0, "-rounds", "2", "-lag", "500ms", "-think", "20ms", "-request", "POST /orders", "-body", "{}", "--", "env", "DRAIN_DELAY=2s", "HTTP_IDLE_GRACE=1s", p.graceful)
	if len(rep.checks("pass")) != 5 || len(rep.Rounds) != 2 || rep.Failed != 0 || rep.Requests != rep.Rounds[0].Requests+rep.Rounds[1].Requests {
		t.Fatal("want two rounds that add up, and five checks that pass")
	}
	for _, r := range rep.Rounds {
		if r.Requests == 0 || r.NotLiveMs != nil || *r.LastAnswerMs > r.ExitedMs || r.UnroutedMs != 500 ||
			!slices.IsSorted([]int{*r.NotReadyMs, r.ListenerClosedMs, r.ExitedMs}) || r.ListenerClosedMs < 2000 {
			t.Errorf("round %d has the wrong timeline", r.Round)
		}
	}
}

func (p programs) fails(t *testing.T) {
	for mode, c := range map[string]struct {
		flags    []string
		checks   []string
		kinds    []string
		exitCode int
		advice   string
	}{
		"shutdown":  {[]string{"-lag", "3s"}, []string{"readiness", "requests"}, []string{"keepalive", "refused"}, 0, "DRAIN_DELAY"},
		"sleep":     {[]string{"-lag", "100ms"}, []string{"requests"}, []string{"keepalive"}, 0, "Connection: close"},
		"ignore":    {[]string{"-lag", "0", "-grace", "1s"}, []string{"readiness", "requests", "exit", "grace"}, []string{"keepalive"}, 137, "ignores the signal"},
		"hang":      {[]string{"-lag", "0", "-grace", "5s"}, []string{"requests", "exit", "grace"}, nil, 137, "DRAIN_TIMEOUT"},
		"unhandled": {[]string{"-lag", "0"}, []string{"readiness", "requests", "exit"}, nil, 143, "no handler"},
		"panicky":   {[]string{"-lag", "100ms"}, []string{"liveness", "requests", "exit"}, []string{"status_503"}, 3, "Fail only the readiness probe"},
	} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			rep := p.json(t, 1, append(c.flags, "--", p.plain, mode)...)
			if got := rep.checks("fail"); !slices.Equal(got, c.checks) {
				t.Errorf("%v failed, want %v", got, c.checks)
			}
			for _, kind := range c.kinds {
				if rep.Failures[kind] == 0 {
					t.Errorf("no failure of kind %s", kind)
				}
			}
			if r := rep.Rounds[0]; r.ExitCode != c.exitCode || r.Killed != (c.exitCode == 137) || r.Verdict != "fail" || !maps.Equal(r.Failures, rep.Failures) {
				t.Errorf("got %+v, want exit code %d", r, c.exitCode)
			}
			var all string
			for _, check := range rep.Checks {
				if (check.Verdict == "fail") != (len(check.Advice) > 0) {
					t.Errorf("%s: a check has advice if, and only if, it failed", check.Name)
				}
				for _, a := range check.Advice {
					all += a.Cause + a.Fix
				}
			}
			// On a stalled machine, dying of the signal can take as long as a drain.
			slowDeath := mode == "unhandled" && rep.Rounds[0].ExitedMs >= 200
			if !strings.Contains(all, c.advice) && !slowDeath {
				t.Errorf("the advice lacks %q", c.advice)
			}
		})
	}
}

func (p programs) skips(t *testing.T) {
	rep := p.json(t, 1, "-ready", "", "-live", "", "-exit-code", "143", "-lag", "0", "--", p.plain, "unhandled")
	if !slices.Equal(rep.checks("skip"), []string{"readiness", "liveness"}) || !slices.Equal(rep.checks("fail"), []string{"requests"}) {
		t.Error("want both probes skipped, and the exit code accepted")
	}
}

func (p programs) cannotRun(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { taken.Close() })
	_, port, _ := net.SplitHostPort(taken.Addr().String())

	for _, c := range []struct {
		args         []string
		want, output string
	}{
		{[]string{"-lag", "5", p.plain}, "with its unit", ""},
		{[]string{"no-such-program"}, "write ./name", ""},
		{[]string{"-port", port, p.plain, "sleep"}, "not free", ""},
		{[]string{"sh", "-c", "echo no database; exit 7"}, "exit status 7", "no database"},
		{[]string{"-timeout", "200ms", "sleep", "300"}, "listen on $PORT", ""},
		{[]string{"-timeout", "3s", "-ready", "/nowhere", p.plain, "sleep"}, "/nowhere gives status 404", ""},
		{[]string{"-live", "/nowhere", p.plain, "sleep"}, "-live", ""},
		{[]string{"-stream", "/nowhere", p.plain, "sleep"}, "the stream /nowhere failed before any signal: status_404", ""},
		{[]string{"-stream", "/", p.plain, "sleep"}, "the stream / ended before any signal", ""},
		{[]string{"-request", "PUT /echo", "-body", `{"a":"%s"}`, "-header", "X-Tenant: 7", p.plain, "sleep"}, "before any signal: status_418: `no tea`", `got application/json 7 {"a":"%s"}`},
	} {
		t.Run(c.want, func(t *testing.T) {
			t.Parallel()
			rep := p.json(t, 2, c.args...)
			if !strings.Contains(rep.Error, c.want) || !strings.Contains(rep.stderr, c.want) || !strings.Contains(rep.stderr, c.output) || strings.Contains(rep.stderr, "\x1b") {
				t.Errorf("%q: want the error %q and the output %q, with no escape codes", c.args, c.want, c.output)
			}
		})
	}
}

func (p programs) prints(t *testing.T) {
	stdout, stderr := p.text(t, 1, "-lag", "0", "--", p.plain, "panicky")
	rest := stdout
	for _, want := range []string{
		"SIGTERM sent", "readiness flipped", "listener closed", "exit 3",
		"✓ Readiness flipped", "✗ Liveness held", "why", "fix", "✗ No request failed", "status_503", "✗ Exit code 0", "✓ Stopped in time", "FAIL",
	} {
		var found bool
		if _, rest, found = strings.Cut(rest, want); !found {
			t.Fatalf("%q is missing or out of order in:\n%s", want, stdout)
		}
	}
	for line := range strings.SplitSeq(stdout, "\n") {
		if len([]rune(line)) > 80 || strings.Contains(line, "\x1b") {
			t.Errorf("too wide, or not plain: %q", line)
		}
	}
	if !strings.Contains(stderr, "✗ round 1/1") || !strings.Contains(stderr, "the pool would not close") {
		t.Errorf("want the progress and the service's output, got:\n%s", stderr)
	}
	if usage, _ := p.text(t, 0, "-h"); !strings.Contains(usage, "-lag time") {
		t.Errorf("got the usage:\n%s", usage)
	}
}

// family starts a child and an orphan, records them and itself, and becomes its arguments.
const family = `
sleep 300 & echo $! >> started
$DETACH sh -c 'sleep 300 & echo $! >> started'
echo $$ >> started
mv started pids
exec "$@"`

func (p programs) leavesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		service []string
		after   string // the file that says when to signal the drill
		signal  os.Signal
		code    int
	}{
		"after a round":        {[]string{p.plain, "shutdown"}, "pids", nil, 1},
		"after a failed start": {[]string{"false"}, "pids", nil, 2},
		"on Ctrl-C in a start": {[]string{"sleep", "300"}, "pids", os.Interrupt, 2},
		"on Ctrl-C in a stop":  {[]string{p.plain, "ignore"}, "signalled", os.Interrupt, 2},
		"on SIGTERM":           {[]string{p.plain, "ignore"}, "signalled", syscall.SIGTERM, 2},
		"on a closed terminal": {[]string{p.plain, "ignore"}, "signalled", syscall.SIGHUP, 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cmd := exec.Command(p.drill, append([]string{"-rounds", "1", "-warmup", "0", "-lag", "0", "-grace", "5m", "-timeout", "5m", "--", "sh", "-c", family, "sh"}, c.service...)...)
			cmd.Dir, cmd.Env = t.TempDir(), testkit.Env("GOT_SIGNAL=signalled")
			if runtime.GOOS == "linux" {
				cmd.Env = append(cmd.Env, "DETACH=setsid")
			}
			drill := testkit.StartCmd(t, cmd)
			testkit.Until(t, "the service gets that far", func() bool {
				_, err := os.Stat(filepath.Join(cmd.Dir, c.after))
				return err == nil
			})
			if c.signal != nil {
				drill.Signal(c.signal)
			}
			if code := drill.Wait(); code != c.code {
				t.Errorf("exit code %d, want %d", code, c.code)
			}
			pids := readPids(t, cmd.Dir)
			if len(pids) != 3 {
				t.Errorf("got %v, want three processes", pids)
			}
			for _, pid := range pids {
				if wasAlive(pid) {
					t.Errorf("process %d of %v was left behind", pid, pids)
				}
			}
		})
	}
}

func (p programs) sparesOthers(t *testing.T) {
	cmd := exec.Command("sh", "-c", `sleep 300 >/dev/null 2>&1 & echo $! > pids; exec "$@"`, "sh", p.drill, "false")
	cmd.Dir, cmd.Env = t.TempDir(), testkit.Env()
	testkit.StartCmd(t, cmd).Wait()
	if !wasAlive(readPids(t, cmd.Dir)[0]) {
		t.Error("the drill killed a child that it inherited from the shell")
	}
}

func readPids(t *testing.T, dir string) (pids []int) {
	text, err := os.ReadFile(filepath.Join(dir, "pids"))
	if err != nil {
		t.Fatal(err)
	}
	for word := range strings.FieldsSeq(string(text)) {
		pid, err := strconv.Atoi(word)
		if err != nil {
			t.Fatal(err)
		}
		pids = append(pids, pid)
	}
	return pids
}

// wasAlive kills a process of the test's own, and says whether there was one.
func wasAlive(pid int) bool { return !errors.Is(syscall.Kill(pid, syscall.SIGKILL), syscall.ESRCH) }
