package main

import (
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
)

// leastStay is how long a service should keep a client that it sent away and that came back.
const leastStay = time.Second

// departures records how the service sends clients away during one round.
type departures struct {
	mu          sync.Mutex
	times       map[load.Departure]int
	first, last time.Time
}

func newDepartures() *departures { return &departures{times: map[load.Departure]int{}} }

func (d *departures) add(client load.Departure) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.last = time.Now(); len(d.times) == 0 {
		d.first = d.last
	}
	d.times[client]++
}

// take returns what has been recorded, with the times of the first and the last, and starts afresh.
func (d *departures) take() (s sentAway, first, last time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for client, n := range d.times {
		kind := &s.Connections
		if client.Stream {
			kind = &s.Streams
		}
		*kind = kind.plus(sendings{Clients: 1, Times: n, Most: n})
	}
	clear(d.times)
	return s, d.first, d.last
}

func (s sendings) plus(other sendings) sendings {
	return sendings{Clients: s.Clients + other.Clients, Times: s.Times + other.Times, Most: max(s.Most, other.Most)}
}

// fairSendings is how often a service may send one client away. Once is enough if it waits
// until routing has caught up. But the drill cannot know how long a service means to wait,
// and one whose wait is shorter than the lag can learn that routing has ended only by sending
// the client away again. That is fair as long as the client gets to stay for a while each time.
func fairSendings(lag time.Duration) int {
	return 1 + max(1, int((lag+leastStay-1)/leastStay))
}

func checkSentAway(cfg config, rounds []round) check {
	c := check{Name: "reconnects", title: "Few reconnections"}
	total, fair := sum(rounds).SentAway, fairSendings(cfg.lag)
	var parts []string
	if cfg.stream != "" {
		parts = append(parts, total.Streams.describe("streams"))
	}
	if cfg.protocol != http1 {
		parts = append(parts, total.Connections.describe("HTTP/2 clients"))
	}
	detail := strings.Join(parts, "; ")

	var all []advice
	if total.Streams.Most > fair {
		all = append(all, advice{
			"The service ends streams while the router still brings their clients back, so they reconnect in a loop.",
			fmt.Sprintf("Keep streams open, new ones too, until routing has caught up with %v. Then end them over a few seconds, as fxhttp and fxgrpc do (fxdrain: %s).", cfg.signal, delaySettings(cfg)),
		})
	}
	if bad, _ := where(rounds, func(r round) bool { return !r.rotates && r.SentAway.Connections.Most > fair }); len(bad) > 0 {
		all = append(all, advice{
			"The service sends GOAWAY while the router still brings its clients back. Each one can fail a request in Node's, Java's or Go's client.",
			fmt.Sprintf("Send it only when routing has caught up with %v, and keep a client that comes back for at least %v, as fxhttp and fxgrpc do (fxdrain: %s).", cfg.signal, leastStay, delaySettings(cfg)),
		})
	}
	switch {
	case len(all) > 0:
		return c.with(fail, fmt.Sprintf("%s; a lag of %v excuses %s", detail, cfg.lag, times(fair)), all...)
	case total.Connections.Most > fair:
		detail += fmt.Sprintf(", but the service renews connections before %v too", cfg.signal)
	}
	return c.with(pass, detail)
}

func (s sendings) describe(clients string) string {
	switch s.Most {
	case 0:
		return fmt.Sprintf("no %s were sent away", clients)
	case 1:
		return fmt.Sprintf("%s were sent away once each", clients)
	}
	return fmt.Sprintf("%s were sent away up to %s each, %s in all", clients, times(s.Most), times(s.Times))
}

func times(n int) string {
	if n == 2 {
		return "twice"
	}
	return count(n) + " times"
}
