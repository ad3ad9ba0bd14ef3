package fxhttp

import (
	"net/http"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/fxgrace/fxgrace/fxhttp/internal/exchange"
	"github.com/fxgrace/fxgrace/internal/limiter"
)

// isSubtree says whether a pattern matches all paths below it, as a mounted router's does.
func isSubtree(pattern string) bool {
	return strings.HasSuffix(pattern, "/") || strings.HasSuffix(pattern, "...}")
}

// admitAdaptive asks the adaptive limit about a request that has its slot. It returns nil for a refusal.
func (g *gate) admitAdaptive(r *http.Request) exchange.Admission {
	var ticket limiter.Ticket
	var ok bool
	if g.subtree {
		ticket, ok = g.adaptive.AdmitTo(r.Method, r.URL.Path)
	} else {
		ticket, ok = g.adaptive.Admit()
	}
	if !ok { // the limiter has logged why
		g.slot.endpoint.Free()
		g.slot.endpoint.Shed.Add(1)
		return nil
	}
	s := adaptiveSlots.Get().(*adaptiveSlot)
	s.slot, s.ticket = &g.slot, ticket
	return s
}

// adaptiveSlot is a slot and a ticket of the adaptive limit. It is pooled, since
// every request has one by default.
type adaptiveSlot struct {
	*slot

	ticket   limiter.Ticket
	halfDone atomic.Bool // one of Report and Release has been called
}

var adaptiveSlots = sync.Pool{New: func() any { return new(adaptiveSlot) }}

func (s *adaptiveSlot) Report(o limiter.Outcome) {
	s.ticket.Done(o)
	s.recycle()
}

func (s *adaptiveSlot) Release() {
	s.slot.Release()
	s.recycle()
}

// recycle returns s to the pool at its second call. Report and Release may come in either order.
func (s *adaptiveSlot) recycle() {
	if s.halfDone.Swap(true) {
		*s = adaptiveSlot{}
		adaptiveSlots.Put(s)
	}
}

// yield lets the goroutine that reads an HTTP/2 connection run before its handlers. Otherwise
// a backlog would stay in the socket, where the limiter, which watches the run queue, sees none.
func (a *admission) yield(r *http.Request) {
	if a.limiter != nil && r.ProtoMajor >= 2 {
		runtime.Gosched()
	}
}
