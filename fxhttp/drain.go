package fxhttp

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/frames"
	"github.com/fxgrace/fxgrace/internal/socket"
	"github.com/fxgrace/fxgrace/internal/stacks"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

const (
	// advisoryGrace is the least time that an HTTP/2 client has to act on the
	// advisory GOAWAY before the final one, even in a stop with no idle grace.
	advisoryGrace = time.Second
	// handOverGrace is the least idle grace on a held socket, where a connection
	// may have been accepted at the last moment with its request still on the way.
	handOverGrace = 500 * time.Millisecond
)

// drain is called after fxdrain's delay, with a context that ends at the work
// deadline. Since the stop began, clients have been advised to leave: by
// "Connection: close" on HTTP/1, and by a GOAWAY that refuses nothing on HTTP/2.
//
//	stop   delay   quiet period   idle grace   handlers   work deadline
//	 |-------|----------|-------------|-----------|- - - - - -|
//	         drain      listener      idle        done        cancel, unwind,
//	         begins     closes        closed                  close the rest
//
// On a socket that systemd holds, retireEarlyConns replaces the delay and the quiet period.
func (s *Server) drain(ctx context.Context) error {
	defer s.cancelWork(fxdrain.ErrDeadline)
	streams := time.AfterFunc(atMostHalf(ctx, s.opts.StreamGrace), func() { s.endStreams(fxdrain.ErrDeadline) })
	defer streams.Stop()

	var grace time.Duration
	l, delay := s.listener.Load(), s.delay()
	switch {
	case s.opts.held():
		s.retireEarlyConns(ctx)
		grace = max(s.opts.IdleGrace, handOverGrace)
	case delay > 0:
		s.awaitQuiet(ctx, time.Now().Add(-delay))
		s.emptyBacklog(ctx, l)
		grace = s.opts.IdleGrace
	}
	l.close()
	select {
	case <-l.served:
	case <-ctx.Done():
	}

	s.awaitFor(ctx, grace, s.settled, closeRetired)
	s.awaitFor(ctx, advisoryGrace-grace, s.settled, closeIdle)
	s.sendFinalGoAway()
	if s.await(ctx, s.settled, closeIdle) {
		return nil
	}
	return s.abandon()
}

// atMostHalf shortens a wait so that it leaves half of ctx's time to what follows.
func atMostHalf(ctx context.Context, wait time.Duration) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(wait, time.Until(deadline)/2)
	}
	return wait
}

// awaitQuiet returns once routing seems to have stopped sending new connections.
func (s *Server) awaitQuiet(ctx context.Context, began time.Time) {
	ctx, cancel := context.WithTimeout(ctx, atMostHalf(ctx, math.MaxInt64))
	defer cancel()
	s.conns.lastArrival.CompareAndSwap(nil, &began)
	for {
		left := s.opts.QuietPeriod - time.Since(*s.conns.lastArrival.Load())
		if left <= 0 && !slices.ContainsFunc(s.conns.list(), s.mayBringTraffic) {
			return
		}
		select {
		case <-time.After(max(left, sweepInterval)):
		case <-ctx.Done():
			return
		}
	}
}

// mayBringTraffic says whether c is so new that its first request may still be on
// its way, as behind a slow TLS handshake.
func (s *Server) mayBringTraffic(c *conn) bool {
	return c.late && !c.requested.Load() && c.phase.load() < connBusy && time.Since(c.accepted) < s.opts.QuietPeriod
}

// emptyBacklog accepts the connections that closing l would reset.
func (s *Server) emptyBacklog(ctx context.Context, l *listener) {
	ctx, cancel := context.WithTimeout(ctx, atMostHalf(ctx, math.MaxInt64))
	defer cancel()
	if l == s.supplied { // another process may share its socket
		socket.AwaitAccepted(ctx, l.Listener)
	} else {
		socket.Quiesce(ctx, l.Listener)
	}
}

// retireEarlyConns waits for the connections from before the stop, while the
// listener stays open. systemd starts the next process only after this one has
// exited, so the slow part of the drain must come before new clients have to wait.
func (s *Server) retireEarlyConns(ctx context.Context) {
	gone := func() bool {
		_, early := s.conns.count()
		return early == 0
	}
	s.awaitFor(ctx, s.opts.IdleGrace, gone, closeRetired)
	s.awaitFor(ctx, math.MaxInt64, gone, func(c *conn) {
		switch {
		case c.late:
			closeRetired(c)
		case c.http2.Load() != nil:
			c.closeIfIdle(idleLimits{connIdle: frames.Settle})
		default:
			closeIdle(c)
		}
	})
}

// closeRetired closes an HTTP/2 connection on which no more requests can come.
// Some clients, Go's among them, would keep it open.
func closeRetired(c *conn) {
	if h := c.http2.Load(); h != nil && h.retired() {
		c.closeIfIdle(idleLimits{connIdle: frames.Settle})
	}
}

// closeIdle also closes an HTTP/1 connection that has no request. One that has
// begun to send its headers gets a second to finish.
func closeIdle(c *conn) {
	if c.http2.Load() != nil {
		closeRetired(c)
		return
	}
	c.closeIfIdle(idleLimits{connReceiving: time.Second})
}

// sendFinalGoAway has net/http refuse new HTTP/2 streams, and close each connection after its last.
func (s *Server) sendFinalGoAway() {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	_ = s.http2.Shutdown(ended) // with an ended context it does not wait
}

// settled says whether no connection and no handler is left.
func (s *Server) settled() bool {
	open, _ := s.conns.count()
	return open == 0 && s.dispatcher.idle()
}

// awaitFor is await for at most wait, and half of ctx's time.
func (s *Server) awaitFor(ctx context.Context, wait time.Duration, done func() bool, sweep func(*conn)) {
	ctx, cancel := context.WithTimeout(ctx, atMostHalf(ctx, wait))
	defer cancel()
	s.await(ctx, done, sweep)
}

// await returns true once done does, or false when ctx ends. It calls sweep on
// each connection at once, and then at intervals.
func (s *Server) await(ctx context.Context, done func() bool, sweep func(*conn)) bool {
	ticker := time.NewTicker(sweepInterval)
	defer ticker.Stop()
	sweepAll := func() {
		for _, c := range s.conns.list() {
			sweep(c)
		}
	}
	for sweepAll(); !done(); {
		select {
		case <-s.conns.changed:
		case <-ticker.C:
			sweepAll()
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// abandon ends what is left at the work deadline, and names it. fxdrain allows it twice the unwind time.
func (s *Server) abandon() error {
	unwind := s.unwind()
	routes := s.dispatcher.abandon()
	if len(routes) > 0 && s.logsStacks {
		awaitLog := s.logStacks(routes, unwind)
		defer awaitLog()
	}
	s.cancelWork(fxdrain.ErrDeadline)
	unwinding, cancel := context.WithTimeout(context.Background(), unwind)
	defer cancel()
	s.await(unwinding, s.settled, closeIdle)

	cut := 0
	for _, c := range s.conns.list() {
		if c.owesResponse() {
			cut++
		}
		c.abort(false)
		if c.phase.load() == connHijacked {
			c.hijackEnded()
		}
	}

	switch {
	case len(routes) > 0:
		return fmt.Errorf("fxhttp: requests still running were abandoned: %s: %w", strings.Join(routes, ", "), fxdrain.ErrDeadline)
	case cut > 0:
		return fmt.Errorf("fxhttp: connections still sending or receiving were closed (%d): %w", cut, fxdrain.ErrDeadline)
	default:
		return nil
	}
}

// logStacks shows where handlers are blocked, so it must run before they are
// cancelled. With thousands of them, or a blocked logger, that can take longer
// than the stop can wait, so neither it nor the function that it returns waits for long.
func (s *Server) logStacks(routes []string, unwind time.Duration) (await func()) {
	logging, done := context.WithTimeout(context.Background(), unwind*3/2)
	go usercode.Call(func() error {
		s.log.Warn("abandoned the requests that were still running", zap.Strings("routes", routes), stacks.Under(handlerFrame))
		return nil
	}, func(error) { done() })
	select {
	case <-logging.Done():
	case <-time.After(unwind / 4):
	}
	return func() { <-logging.Done() }
}
