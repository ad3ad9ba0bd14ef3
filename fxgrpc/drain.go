package fxgrpc

import (
	"context"
	"fmt"
	"math"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/socket"
	"github.com/fxgrace/fxgrace/internal/stacks"
)

// hurriedHandshake caps the handshake grace in a stop with no delay, which someone is waiting for.
const hurriedHandshake = 500 * time.Millisecond

// drain is called after fxdrain's delay, with a context that ends at the work deadline.
//
//	stop      delay   quiet period      handlers      work deadline
//	 |----------|----------|---------------|- - - - - - - -|
//	 early      drain      listener        done            cancel, unwind,
//	 retires    begins     closes, late                    close the rest
//	                       retires
func (s *Server) drain(ctx context.Context) error {
	// Waiting for new connections may take half of the time. The rest is for their calls.
	budget := timeLeft(ctx) / 2
	accepting, cancel := context.WithTimeout(ctx, budget)
	defer cancel()
	// Here and below, a silent connection may use up only half of the time.
	defer s.early.limitWaits(budget / 2)()
	s.keepAccepting(accepting)

	l := s.currentListener()
	s.emptyBacklog(ctx, l)
	l.close()
	await(ctx, l.served)

	defer s.late.limitWaits(timeLeft(ctx) / 2)()
	s.running.Go(func() { s.late.retire(s.handshakeGrace()) })
	settled := make(chan struct{})
	go func() { // abandon reports it if this is given up on
		defer close(settled)
		s.running.Wait()
		s.calls.running.Wait()
	}()
	if await(ctx, settled) {
		return nil
	}
	return s.abandon(settled)
}

// handshakeGrace is how long a retiring backend waits for handshakes.
func (s *Server) handshakeGrace() time.Duration {
	if s.seq.Delay() == 0 && !s.opts.held() {
		return min(s.opts.HandshakeGrace, hurriedHandshake)
	}
	return s.opts.HandshakeGrace
}

// keepAccepting returns when the listener can close without failing a call, or ctx ends.
func (s *Server) keepAccepting(ctx context.Context) {
	switch {
	case s.opts.held():
		// systemd starts our successor only after we have exited. Until the slow
		// part of the drain is over, a connection that we left waiting would wait long.
		await(ctx, s.early.retired)
	case s.seq.Delay() > 0:
		// Clients that are still routed here come back only once they are told to leave.
		if await(ctx, s.early.retiring) {
			s.late.arrivals.awaitQuiet(ctx, s.early.retiringSince, s.opts.QuietPeriod)
		}
	}
}

// emptyBacklog accepts the connections that closing l would reset. It may take half of the time left.
func (s *Server) emptyBacklog(ctx context.Context, l *listener) {
	ctx, cancel := context.WithTimeout(ctx, timeLeft(ctx)/2)
	defer cancel()
	switch {
	case s.opts.held(), s.seq.Delay() == 0: // the backlog outlives us, or nothing is routed here
	case s.opts.Listener != nil: // another process may share its socket
		socket.AwaitAccepted(ctx, l.Listener)
	default:
		socket.Quiesce(ctx, l.Listener)
	}
}

// abandon ends what is left at the work deadline, and names it.
func (s *Server) abandon(settled <-chan struct{}) error {
	// Reading thousands of stacks takes time, which must not get this hook abandoned.
	unwind, cancel := context.WithTimeout(context.Background(), s.seq.Unwind())
	defer cancel()
	methods := s.calls.abandon()
	blocked := zap.Skip()
	if len(methods) > 0 {
		blocked = stacks.Under(handlerFrame) // before the handlers are told to move on
	}
	s.calls.cancelAll()

	// Clients get their status and leave, and handlers unwind, before pools close.
	await(unwind, settled)
	cut := s.early.abort() + s.late.abort()

	switch {
	case len(methods) > 0:
		s.log.Warn("abandoned the calls that were still running", zap.Strings("methods", methods), blocked)
		return fmt.Errorf("fxgrpc: calls still running were abandoned: %s: %w", strings.Join(methods, ", "), fxdrain.ErrDeadline)
	case cut > 0:
		return fmt.Errorf("fxgrpc: connections whose clients had not left were closed (%d): %w", cut, fxdrain.ErrDeadline)
	default:
		return nil
	}
}

// await says whether the event came before ctx ended.
func await(ctx context.Context, event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	case <-ctx.Done():
		return false
	}
}

func timeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline)
	}
	return math.MaxInt64
}
