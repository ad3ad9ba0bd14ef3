package serve

import (
	"context"
	"sync/atomic"
	"time"
)

// Clients is what a drain knows of the clients that stay connected until they are sent
// away: those of HTTP/2, of gRPC and of streams.
type Clients interface {
	// SendAway tells those that are connected to leave. They may go after it has returned.
	SendAway()
	// Staying says whether a client that is no probe has yet to be told, and so could not have come back.
	Staying() bool
	// Expected says whether a new connection's first request may be on its way.
	Expected() bool
}

// Routing finds out when routing has stopped sending clients to a server that is draining.
// No platform says so, and the server goes by the silence. The zero value is ready.
type Routing struct{ last atomic.Pointer[time.Time] }

// Note records that routing has brought a client. What counts is for the server to say:
// a probe must not, since it comes wherever routing points.
func (r *Routing) Note() { r.last.Store(new(time.Now())) }

// Outlast sends the clients away, and returns when none has come for the quiet period,
// counted at the earliest from since, or when ctx ends. The listener can then close.
//
// A client that stays connected shows nothing of routing: only one that was sent away and
// came back does. Each sending is a risk for some clients, so those that come back stay
// for as long as routing has been late already, and at least for [Timers.Stay].
func (r *Routing) Outlast(ctx context.Context, since time.Time, quiet time.Duration, timers Timers, clients Clients) {
	began := time.Now()
	for next := began; ; {
		if clients.Staying() {
			r.Note()
		}
		if !time.Now().Before(next) {
			clients.SendAway()
			next = time.Now().Add(max(timers.Stay, time.Since(began)))
		}
		if last := r.last.Load(); last != nil && last.After(since) {
			since = *last
		}
		wait := timers.Poll
		if left := quiet - time.Since(since); left > 0 {
			wait = min(wait, left)
		} else if !clients.Expected() {
			return
		}
		if !Await(ctx, time.After(wait)) {
			return
		}
	}
}
