package serve

import (
	"fmt"
	"slices"
	"sync/atomic"
)

// Slots is a concurrency limit that never queues. The zero value only counts.
type Slots struct {
	Limit    int   // not positive is none
	reserved int64 // of Limit, for critical requests
	used     atomic.Int64
}

// ReserveForCritical keeps a tenth of the slots from ordinary requests, though
// never their only one. Critical requests are not confined to it: ordinary ones
// get no freed slot until the total is below the other nine tenths.
// Call it before any slot is taken.
func (s *Slots) ReserveForCritical() {
	if s.Limit > 1 {
		s.reserved = int64(max(1, s.Limit/10))
	}
}

// Used returns how many slots are taken.
func (s *Slots) Used() int64 { return s.used.Load() }

func (s *Slots) take(critical bool) bool {
	limit := int64(s.Limit)
	if !critical {
		limit -= s.reserved
	}
	for {
		used := s.used.Load()
		if limit > 0 && used >= limit {
			return false
		}
		if s.used.CompareAndSwap(used, used+1) {
			return true
		}
	}
}

// Endpoint is an HTTP route or a gRPC method, as its limits, its metrics and the stop
// see it. Each of its requests holds two slots, from Take until Free: one of the
// endpoint's own, and one that it shares with the server's other endpoints.
type Endpoint struct {
	Name     string
	Critical bool // it may take the shared slots that are reserved
	Own      Slots
	Shared   *Slots

	// The server adds to these, and [Instruments.Observe] reports them.
	Shed, TimedOut, Panicked atomic.Int64
}

// Take takes a request's slots, and says whether both were free.
func (e *Endpoint) Take() bool {
	if !e.Own.take(e.Critical) {
		return false
	}
	if !e.Shared.take(e.Critical) {
		e.Own.used.Add(-1)
		return false
	}
	return true
}

// Free gives back what Take took.
func (e *Endpoint) Free() {
	e.Own.used.Add(-1)
	e.Shared.used.Add(-1)
}

// Move trades a request's shared slot for one of to, and says whether that had one free.
// The request must then end with FreeMoved, and not with Free.
func (e *Endpoint) Move(to *Slots) bool {
	if !to.take(e.Critical) {
		return false
	}
	e.Shared.used.Add(-1)
	return true
}

// FreeMoved gives back what a request holds after a Move to these slots.
func (e *Endpoint) FreeMoved(to *Slots) {
	e.Own.used.Add(-1)
	to.used.Add(-1)
}

// Running is a count of the requests that are running, by the name of their endpoint.
type Running map[string]int

// CountRunning returns the endpoints that have requests now.
func CountRunning(endpoints []*Endpoint) Running {
	running := Running{}
	for _, e := range endpoints {
		if n := e.Own.Used(); n > 0 {
			running[e.Name] = int(n)
		}
	}
	return running
}

// Total returns the sum over all endpoints.
func (r Running) Total() (total int) {
	for _, n := range r {
		total += n
	}
	return total
}

// Names returns a sorted list for a log or an error, with entries such as "GET /orders (2)".
func (r Running) Names() (names []string) {
	for name, n := range r {
		names = append(names, fmt.Sprintf("%s (%d)", name, n))
	}
	slices.Sort(names)
	return names
}
