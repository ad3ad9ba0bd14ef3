package fxhealth

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/internal/event"
)

// Probes answers the live, ready and startup probes from results that it already
// has. [Module] provides it, and fxhttp serves it.
type Probes struct {
	opts              Options
	born              time.Time
	started, draining <-chan struct{}
	mounted           atomic.Bool
	clock             runClock

	mu        sync.Mutex
	checks    map[string]*watched
	holds     map[string]int
	details   map[string]func() string
	everReady bool
	seen      Status        // what watchers were last told of
	changed   chan struct{} // closed and replaced when that is out of date
}

type watched struct {
	optional bool
	rechecks chan<- chan<- bool // to its monitor
	result   result
}

// The bodies of the answers. No error's text goes into one.
type (
	liveness struct {
		Status   string `json:"status"`
		UptimeMs int64  `json:"uptimeMs"`
	}
	readiness struct {
		Status  string                 `json:"status"`
		Checks  map[string]checkStatus `json:"checks,omitempty"`
		Holds   []string               `json:"holds,omitempty"`
		Details map[string]string      `json:"details,omitempty"`
	}
	checkStatus struct {
		Status   state `json:"status"`
		Optional bool  `json:"optional,omitempty"`
	}
	startup struct {
		Status string `json:"status"`
	}
)

func (r readiness) ready() bool { return r.Status == "ready" }

func newProbes(o Options, started, draining <-chan struct{}) *Probes {
	return &Probes{
		opts: o, born: time.Now(), started: started, draining: draining,
		checks: map[string]*watched{}, holds: map[string]int{}, details: map[string]func() string{}, changed: make(chan struct{}),
	}
}

// Hold keeps the app not ready until release is called, as while a cache warms.
// The reason is shown in the ready probe's answer. Releasing twice is harmless.
func (p *Probes) Hold(reason string) (release func()) {
	p.change(func() { p.holds[reason]++ })
	return sync.OnceFunc(func() {
		p.change(func() {
			if p.holds[reason]--; p.holds[reason] == 0 {
				delete(p.holds, reason)
			}
		})
	})
}

// AddDetail shows the state of some part of the app in the ready probe's answer,
// without affecting readiness. Each probe calls state, so it must not block, and
// should return a word or two that hold no secret. A second detail of the same
// name replaces the first.
func (p *Probes) AddDetail(name string, state func() string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.details[name] = state
}

// readDetails calls the app's functions without the lock, since they may use Probes.
func (p *Probes) readDetails() map[string]string {
	p.mu.Lock()
	details := maps.Clone(p.details)
	p.mu.Unlock()
	states := make(map[string]string, len(details))
	for name, state := range details {
		states[name] = state()
	}
	return states
}

// Mount serves the probes on a router of your own, such as an http.ServeMux or
// chi's. fxhttp does this by itself.
func (p *Probes) Mount(mux interface{ Handle(string, http.Handler) }) {
	p.MarkServed()
	mux.Handle(p.opts.LivePath, p)
	mux.Handle(p.opts.ReadyPath, p)
	mux.Handle(p.opts.StartupPath, p)
}

// MarkServed turns off the start's warning that nothing serves the probes. It is for
// a module that answers them from [Probes.Watch], over a protocol of its own.
func (p *Probes) MarkServed() { p.mounted.Store(true) }

// ServeHTTP answers the probe at the request's path, or 404. It takes any method,
// since load balancers probe with GET, HEAD and OPTIONS.
func (p *Probes) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case p.opts.LivePath:
		answer(w, r, true, liveness{Status: "ok", UptimeMs: time.Since(p.born).Milliseconds()})
	case p.opts.ReadyPath:
		body := p.readiness()
		body.Details = p.readDetails()
		answer(w, r, body.ready(), body)
	case p.opts.StartupPath:
		if event.Fired(p.started) {
			answer(w, r, true, startup{Status: "started"})
		} else {
			answer(w, r, false, startup{Status: "starting"})
		}
	default:
		http.NotFound(w, r)
	}
}

func answer[Body liveness | readiness | startup](w http.ResponseWriter, r *http.Request, ok bool, body Body) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	if !ok {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	if r.Method != http.MethodHead {
		_ = json.NewEncoder(w).Encode(body) // only the prober's leaving can fail this
	}
}

func (p *Probes) readiness() readiness {
	p.mu.Lock()
	defer p.mu.Unlock()
	now, _ := p.clock.now()
	r := readiness{Status: "not_ready", Checks: make(map[string]checkStatus, len(p.checks)), Holds: slices.Sorted(maps.Keys(p.holds))}
	for name, c := range p.checks {
		r.Checks[name] = checkStatus{Status: c.result.at(now), Optional: c.optional}
	}
	if event.Fired(p.draining) {
		r.Status = "draining"
	} else if p.canServe(now) {
		r.Status = "ready"
	}
	return r
}

// canServe says whether the app is ready or would be but for draining, and remembers that it was.
// The caller holds p.mu.
func (p *Probes) canServe(now time.Time) bool {
	if !event.Fired(p.started) || len(p.holds) > 0 {
		return false
	}
	for _, c := range p.checks {
		if !c.optional && c.result.at(now) != up {
			return false
		}
	}
	p.everReady = true
	return true
}

// change edits the state. An app that nobody probed may still have been ready before it.
func (p *Probes) change(edit func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refresh()
	edit()
	p.refresh()
}

func (p *Probes) wasReady() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refresh()
	return p.everReady
}

// obstacles names the holds and the checks that keep the app from being ready. Like the
// probe's answer, it has no error's text.
func (p *Probes) obstacles() []string {
	r := p.readiness()
	var found []string
	for _, reason := range r.Holds {
		found = append(found, "held for "+reason)
	}
	for _, name := range slices.Sorted(maps.Keys(r.Checks)) {
		if c := r.Checks[name]; !c.Optional && c.Status != up {
			found = append(found, fmt.Sprintf("check %s is %s", name, c.Status))
		}
	}
	return found
}

// register adds a check, and returns the function that publishes its results.
func (p *Probes) register(c Check, rechecks chan<- chan<- bool) func(result) {
	w := &watched{optional: c.Optional, rechecks: rechecks, result: result{state: pending}}
	p.change(func() { p.checks[c.Name] = w })
	return func(r result) { p.change(func() { w.result = r }) }
}
