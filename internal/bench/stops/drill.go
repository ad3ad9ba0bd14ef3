package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/fxgrace/fxgrace/internal/bench/measure"
)

// programs is the folder that holds the drill and the servers.
type programs string

// build compiles the drill and these servers, unless they are there already.
func (p programs) build(servers ...server) error {
	args := []string{"build", "-o", string(p), "github.com/fxgrace/fxgrace/fxdrain/cmd/drill"}
	for _, srv := range servers {
		args = append(args, "github.com/fxgrace/fxgrace/internal/bench/stops/"+srv.program)
	}
	cmd := exec.Command("go", args...)
	cmd.Stderr = os.Stderr
	return cmd.Run()
}

func (p programs) path(name string) string { return filepath.Join(string(p), name) }

// scenario is the drill's flags, and fxgrace's delay, which the peers ignore.
type scenario struct{ flags, delay string }

func (s scenario) String() string {
	return fmt.Sprintf("`drill %s`, with `DRAIN_DELAY=%s`", s.flags, s.delay)
}

// round is what we use of the drill's JSON.
type round struct {
	Requests, Failed, Unsent, ExitCode int
	Failures                           map[string]int
	ExitedMs                           float64
	SentAway                           struct{ Connections struct{ Most int } }
}

func (p programs) drill(s scenario, proto protocol, srv server, rounds int) ([]round, error) {
	cmd := exec.Command(p.path("drill"), slices.Concat(strings.Fields(s.flags), proto.request,
		[]string{"-protocol", proto.name, "-rounds", strconv.Itoa(rounds), "-live=", "-json", "--", p.path(srv.program), srv.mode})...)
	cmd.Env = append(os.Environ(), "DRAIN_DELAY="+s.delay, "HTTP_ADDR=", "GRPC_ADDR=", "HTTP_UNENCRYPTED_HTTP2="+strconv.FormatBool(proto.name == "http2"))
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil && cmd.ProcessState.ExitCode() != 1 { // 1 is a result
		return nil, fmt.Errorf("drill against %s on %s: %w\n%s", srv.name, proto.name, err, &stderr)
	}
	var report struct{ Rounds []round }
	return report.Rounds, json.Unmarshal(out, &report)
}

func printHeader(title string) {
	fmt.Printf("%s:\n\n", title)
	fmt.Println("| protocol | server | stops | clean stops | requests after SIGTERM | failed | by kind | unsent | most times that a client was sent away | ms to exit |")
	fmt.Println(strings.Repeat("| --- ", 10) + "|")
}

// printRow counts a stop as clean if no request failed and the exit code was 0.
func printRow(protocol, server string, rounds []round) {
	var clean, requests, failed, unsent, sentAway int
	var exits measure.Sample
	failures := map[string]int{}
	for _, r := range rounds {
		if r.Failed == 0 && r.ExitCode == 0 {
			clean++
		}
		requests, failed, unsent, exits = requests+r.Requests, failed+r.Failed, unsent+r.Unsent, append(exits, r.ExitedMs)
		sentAway = max(sentAway, r.SentAway.Connections.Most)
		for kind, n := range r.Failures {
			failures[kind] += n
		}
	}
	most := "" // on HTTP/1.1 a response sends the client away, and the drill does not count those
	if protocol != "http1" {
		most = strconv.Itoa(sentAway)
	}
	fmt.Printf("| %s | %s | %d | %d | %d | %d | %s | %d | %s | %s |\n",
		protocol, server, len(rounds), clean, requests, failed, list(failures, ", "), unsent, most, exits)
}

// list writes counts in the order of their names.
func list(counts map[string]int, separator string) string {
	var items []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		items = append(items, fmt.Sprintf("%d %s", counts[name], name))
	}
	return strings.Join(items, separator)
}
