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
// delay is how long ago the stop began. Since then the Handler must have put "Connection: close"
// on its HTTP/1 responses, which costs a client nothing. HTTP/2 connections and streams are
// sent away only now, when routing should no longer bring them back. A zero delay says that
// nothing is routed here, and skips the quiet period and the idle grace.
//
//	stop   delay   quiet period   idle grace   handlers   ctx ends
//	 |-------|----------|-------------|-----------|- - - - - -|
//	         GOAWAY,    listener      idle ones   done
//	         streams    closes        are closed
//
// On a socket that systemd holds, retireEarlyConns takes the place of the quiet period.
func (s *Server) Drain(ctx context.Context, delay time.Duration, work Work) bool {
	timers := s.config.Timers
	d := &drain{Server: s, ctx: ctx, gap: min(timers.Gap, serve.Half(ctx)/2), uploadPatience: min(timers.Upload, serve.Half(ctx))}
	grace, streamGrace := time.Duration(0), s.config.StreamGrace
	switch {
	case s.config.Listener.Held():
		d.retireEarlyConns()
		// New clients now wait for our exit, so the streams that came back get no long grace.
		grace, streamGrace = max(s.config.IdleGrace, timers.HandOver), min(streamGrace, timers.HandOver)
	case delay > 0:
		routed, cancel := serve.WithHalf(ctx)
		defer cancel()
		s.routing.Outlast(routed, time.Now().Add(-delay), s.config.QuietPeriod, timers.Timers, d)
		grace = s.config.IdleGrace
	}
	s.config.Listener.Shutdown(ctx, delay > 0)
	d.sendConnsAway()
	s.config.Streams.Close(min(streamGrace, serve.Half(ctx)))

	settled := s.settled(work)
	s.sweepFor(ctx, grace, settled, d.closing((*Conn).closeIfRetired))
	s.sweepFor(ctx, 2*d.gap+timers.Advisory-grace, settled, d.closing((*Conn).closeIfUnused))
	s.sendFinalGoAway()
	return s.sweep(ctx, settled, d.closing((*Conn).closeIfUnused))
}

// drain is one call of Drain. It is the [serve.Clients] of the server.
type drain struct {
	*Server
	ctx                 context.Context
	gap, uploadPatience time.Duration // the Timers, shortened to fit ctx
}

// SendAway does the connections first, so that a stream's client has the GOAWAY before the stream's end.
func (d *drain) SendAway() {
	d.sendConnsAway()
	d.config.Streams.SendAway(min(d.config.StreamGrace, serve.Half(d.ctx)))
}

func (d *drain) sendConnsAway() {
	for _, c := range d.open.List() {
		d.sendAway(c)
	}
}

func (d *drain) sendAway(c *Conn) {
	if h := c.http2.Load(); h != nil {
		h.sendAway(d.gap)
	}
}

func (d *drain) Staying() bool {
	return d.config.Streams.Staying() || slices.ContainsFunc(d.open.List(), func(c *Conn) bool {
		h := c.http2.Load()
		return h != nil && c.requested.Load() && !h.out.Inserted() && c.phase.load() != closed
	})
}

// Expected looks for a connection that may be in a slow TLS handshake.
func (d *drain) Expected() bool {
	return slices.ContainsFunc(d.open.List(), func(c *Conn) bool {
		return c.late && !c.used.Load() && c.phase.load() < busy && time.Since(c.accepted) < d.config.QuietPeriod
	})
}

// closing returns a visit for a sweep. It also sends away a connection that has only now
// turned out to be HTTP/2, and gives up on silent uploads.
func (d *drain) closing(closeIfDone func(*Conn)) func(*Conn) {
	return func(c *Conn) {
		d.sendAway(c)
		c.giveUpOnSilentUploads(d.uploadPatience)
		closeIfDone(c)
	}
}

// Abort ends a drain that ran out of time. Handlers that have been cancelled get until ctx
// ends to answer. Then it closes every connection, and returns how many of those were
// still receiving a request or sending a response.
func (s *Server) Abort(ctx context.Context, work Work) (cut int) {
	// Hijacked connections are counted first, since the end of their streams may close them during the wait.
	for _, c := range s.open.List() {
		if c.phase.load() == hijacked && c.owesResponse() {
			cut++
		}
	}
	s.sweep(ctx, s.settled(work), (*Conn).closeIfUnused)
	for _, c := range s.open.List() {
		if c.phase.load() != hijacked && c.owesResponse() {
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

// retireEarlyConns waits for the connections from before the stop, while the
// listener stays open. systemd starts the next process only after this one has
// exited, so the slow part of the drain must come before new clients have to wait.
func (d *drain) retireEarlyConns() {
	d.SendAway()
	gone := func() bool { return d.early.Load() == 0 }
	early := func(closeIfDone func(*Conn)) func(*Conn) {
		return func(c *Conn) {
			if c.late {
				c.closeIfRetired()
			} else {
				d.closing(closeIfDone)(c)
			}
		}
	}
	d.sweepFor(d.ctx, d.config.IdleGrace, gone, early((*Conn).closeIfRetired))
	d.sweepFor(d.ctx, math.MaxInt64, gone, early(func(c *Conn) {
		if c.http2.Load() != nil { // a final GOAWAY for this one would go to the late ones too
			c.closeIfIdle(IdleLimits{Idle: d.config.Timers.Settle})
		} else {
			c.closeIfUnused()
		}
	}))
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
