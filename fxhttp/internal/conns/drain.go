package conns

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/fxgrace/fxgrace/internal/serve"
)

// Work is the handlers that a drain waits for. It cannot learn of them from the
// connections, since a handler may outlive its response and its connection.
type Work interface {
	// Idle says whether no handler is running. Call [Server.Wake] when it may have turned true.
	Idle() bool
}

// Wake has a drain look again at its [Work].
func (s *Server) Wake() { s.open.Changed().Send() }

// Drain closes the listener and then each connection, at moments when no request can be
// lost. It returns true once no connection and no work is left. If ctx ends first it
// returns false and leaves the rest open, for [Server.Abort].
//
// delay is how long ago the stop began. Since then clients have been advised to leave:
// on HTTP/2 by a GOAWAY that refuses nothing, and on HTTP/1 by the "Connection: close"
// that the Handler must put on its responses. A zero delay says that nothing is routed
// here, and skips the quiet period and the idle grace.
//
//	stop   delay   quiet period   idle grace   handlers   ctx ends
//	 |-------|----------|-------------|-----------|- - - - - -|
//	         Drain      listener      idle ones   done
//	         begins     closes        are closed
//
// On a socket that systemd holds, retireEarlyConns takes the place of the quiet period.
func (s *Server) Drain(ctx context.Context, delay time.Duration, work Work) bool {
	var grace time.Duration
	switch {
	case s.config.Listener.Held():
		s.retireEarlyConns(ctx)
		grace = max(s.config.IdleGrace, s.config.Timers.HandOver)
	case delay > 0:
		s.awaitQuiet(ctx, time.Now().Add(-delay))
		grace = s.config.IdleGrace
	}
	s.config.Listener.Shutdown(ctx, delay > 0)

	settled := s.settled(work)
	s.sweepFor(ctx, grace, settled, (*Conn).closeIfRetired)
	s.sweepFor(ctx, s.config.Timers.Advisory-grace, settled, (*Conn).closeIfUnused)
	s.sendFinalGoAway()
	return s.sweep(ctx, settled, (*Conn).closeIfUnused)
}

// Abort ends a drain that ran out of time. Handlers that have been cancelled get until ctx
// ends to answer. Then it closes every connection, and returns how many of those were
// still receiving a request or sending a response.
func (s *Server) Abort(ctx context.Context, work Work) (cut int) {
	s.sweep(ctx, s.settled(work), (*Conn).closeIfUnused)
	for _, c := range s.open.List() {
		if c.owesResponse() {
			cut++
		}
		if c.Abort(false); c.phase.load() == hijacked { // net/http will not finish it for us
			_ = c.Close()
		}
	}
	return cut
}

// settled returns the test for the end of a drain.
func (s *Server) settled(work Work) func() bool {
	return func() bool { return s.open.Len() == 0 && work.Idle() }
}

// awaitQuiet returns once routing seems to have stopped sending new connections.
func (s *Server) awaitQuiet(ctx context.Context, began time.Time) {
	ctx, cancel := serve.WithHalf(ctx)
	defer cancel()
	for s.arrivals.AwaitQuiet(ctx, began, s.config.QuietPeriod) && slices.ContainsFunc(s.open.List(), s.mayBringTraffic) {
		if !serve.Await(ctx, time.After(s.config.Timers.Poll)) {
			return
		}
	}
}

// mayBringTraffic says whether c is so new that its first request may still be on
// its way, as behind a slow TLS handshake.
func (s *Server) mayBringTraffic(c *Conn) bool {
	return c.late && !c.requested.Load() && c.phase.load() < busy && time.Since(c.accepted) < s.config.QuietPeriod
}

// retireEarlyConns waits for the connections from before the stop, while the
// listener stays open. systemd starts the next process only after this one has
// exited, so the slow part of the drain must come before new clients have to wait.
func (s *Server) retireEarlyConns(ctx context.Context) {
	gone := func() bool { return s.early.Load() == 0 }
	s.sweepFor(ctx, s.config.IdleGrace, gone, (*Conn).closeIfRetired)
	s.sweepFor(ctx, math.MaxInt64, gone, func(c *Conn) {
		switch {
		case c.late:
			c.closeIfRetired()
		case c.http2.Load() != nil: // a final GOAWAY for this one would go to the late ones too
			c.closeIfIdle(IdleLimits{Idle: s.config.Timers.Settle})
		default:
			c.closeIfUnused()
		}
	})
}

// closeIfRetired closes an HTTP/2 connection on which no more requests can come. Some
// clients, Go's among them, would keep it open. It has to be idle for a moment, since
// net/http may be about to flush its last response.
func (c *Conn) closeIfRetired() {
	if h := c.http2.Load(); h != nil && h.isRetired() {
		c.closeIfIdle(IdleLimits{Idle: c.server.config.Timers.Settle})
	}
}

// closeIfUnused is closeIfRetired, and also closes an HTTP/1 connection that has no request.
func (c *Conn) closeIfUnused() {
	if c.http2.Load() != nil {
		c.closeIfRetired()
		return
	}
	c.closeIfIdle(IdleLimits{Receiving: c.server.config.Timers.Headers})
}

// sendFinalGoAway has net/http refuse new HTTP/2 streams, and close each connection after its last.
func (s *Server) sendFinalGoAway() {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	_ = s.http2.Shutdown(ended) // with an ended context it does not wait
}

// sweepFor is sweep for at most wait, and half of ctx's time.
func (s *Server) sweepFor(ctx context.Context, wait time.Duration, done func() bool, visit func(*Conn)) {
	ctx, cancel := context.WithTimeout(ctx, min(wait, serve.Half(ctx)))
	defer cancel()
	s.sweep(ctx, done, visit)
}

// sweep calls visit on each connection, at once and then at intervals. It returns
// true as soon as done does, or false when ctx ends.
func (s *Server) sweep(ctx context.Context, done func() bool, visit func(*Conn)) bool {
	ticker := time.NewTicker(s.config.Timers.Poll)
	defer ticker.Stop()
	visitAll := func() {
		for _, c := range s.open.List() {
			visit(c)
		}
	}
	for visitAll(); !done(); {
		select {
		case <-s.open.Changed():
		case <-ticker.C:
			visitAll()
		case <-ctx.Done():
			return false
		}
	}
	return true
}
