package main

import (
	"cmp"
	"encoding/json"
	"slices"
	"strconv"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
)

// The JSON names in this file are a promise to the scripts that read them.

type verdict string

const (
	pass    verdict = "pass"
	fail    verdict = "fail"
	skipped verdict = "skip"  // of a check
	broken  verdict = "error" // of a drill that could not run
)

type report struct {
	Verdict verdict `json:"verdict"`
	Error   string  `json:"error,omitempty"`
	tally
	Checks []check `json:"checks"`
	Rounds []round `json:"rounds"`
}

// tally counts the requests that ended after the signal, and the clients that were sent away.
type tally struct {
	Requests int               `json:"requests"`
	Failed   int               `json:"failed"`
	Failures map[load.Kind]int `json:"failures"`
	Unsent   int               `json:"unsent,omitempty"`
	SentAway sentAway          `json:"sentAway,omitzero"`
}

type sentAway struct {
	Streams     sendings `json:"streams,omitzero"`
	Connections sendings `json:"connections,omitzero"` // of HTTP/2 and gRPC
}

// sendings says how often the clients of one kind were sent away. Each round has its own clients.
type sendings struct {
	Clients int `json:"clients"`
	Times   int `json:"times"`
	Most    int `json:"most"` // for one client
}

// round is one stop. Its times count from the signal; nil is never.
type round struct {
	Round   int     `json:"round"`
	Verdict verdict `json:"verdict"`
	tally
	NotReady       *millis `json:"notReadyMs"`
	NotLive        *millis `json:"notLiveMs"`
	Unrouted       millis  `json:"unroutedMs"`
	FirstSentAway  *millis `json:"firstSentAwayMs"`
	LastSentAway   *millis `json:"lastSentAwayMs"`
	LastAnswer     *millis `json:"lastAnswerMs"`
	ListenerClosed millis  `json:"listenerClosedMs"`
	Exited         millis  `json:"exitedMs"`
	ExitCode       int     `json:"exitCode"`
	Killed         bool    `json:"killed"`

	signalled   bool // the service did not exit: a signal ended it
	rotates     bool // the service ended an HTTP/2 connection before the signal, as one does that limits their age
	output      string
	interrupted map[load.Kind]int // see load.Result
	lastOpen    millis            // when the listener was last known to be open
	idleAtKill  int               // idle connections that the service still held when -grace ended
}

// showedDrain says whether the service acted on the signal, and did not just die of it.
func (r round) showedDrain() bool {
	const noticeable = millis(2 * leastNotice)
	return r.NotReady != nil || r.Failed == 0 && r.Requests > 0 || r.lastOpen >= noticeable || r.Exited-r.ListenerClosed >= noticeable
}

type check struct {
	Name    string   `json:"name"`
	Verdict verdict  `json:"verdict"`
	Detail  string   `json:"detail"`
	Advice  []advice `json:"advice,omitempty"`

	title string
}

type advice struct {
	Cause string `json:"cause"`
	Fix   string `json:"fix"`
}

// millis is a duration that is shown to the millisecond.
type millis time.Duration

func (m millis) String() string { return time.Duration(m).Round(time.Millisecond).String() }

func (m millis) MarshalJSON() ([]byte, error) {
	return json.Marshal(time.Duration(m).Round(time.Millisecond).Milliseconds())
}

func newReport(cfg config, rounds []round, err error) report {
	rep := report{tally: sum(rounds), Checks: []check{}, Rounds: append([]round{}, rounds...)}
	if err != nil {
		rep.Verdict, rep.Error = broken, err.Error()
		return rep
	}
	rep.Checks = checklist(cfg, rounds)
	rep.Verdict = overall(rep.Checks)
	return rep
}

func sum(rounds []round) tally {
	total := tally{Failures: map[load.Kind]int{}}
	for _, r := range rounds {
		total.Requests += r.Requests
		total.Failed += r.Failed
		total.Unsent += r.Unsent
		total.SentAway.Streams = total.SentAway.Streams.plus(r.SentAway.Streams)
		total.SentAway.Connections = total.SentAway.Connections.plus(r.SentAway.Connections)
		for kind, n := range r.Failures {
			total.Failures[kind] += n
		}
	}
	return total
}

// worst is the first round that failed, or else the slowest.
func (rep report) worst() round {
	if i := slices.IndexFunc(rep.Rounds, func(r round) bool { return r.Verdict == fail }); i >= 0 {
		return rep.Rounds[i]
	}
	return slowest(rep.Rounds)
}

func slowest(rounds []round) round {
	return slices.MaxFunc(rounds, func(a, b round) int { return cmp.Compare(a.Exited, b.Exited) })
}

// count writes n with commas.
func count(n int) string {
	s := strconv.Itoa(n)
	for i := len(s) - 3; i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}
