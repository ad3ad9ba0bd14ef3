package fxgrpc

import (
	"context"
	"fmt"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// hurriedHandshake caps the handshake grace in a stop with no delay, which someone is waiting for.
const hurriedHandshake = 500 * time.Millisecond

// drain is the stop hook. fxdrain calls it after the delay, with a context that ends at the work deadline.
//
//	stop      delay   quiet period      handlers      work deadline
//	 |----------|----------|---------------|- - - - - - - -|
//	 early      drain      listener        done            cancel, unwind,
//	 retires    begins     closes, late                    close the rest
//	                       retires
func (s *Server) drain(ctx context.Context) error {
	// Waiting for new connections may take half of the time. The rest is for their calls.
	accepting, cancel := serve.WithHalf(ctx)
	defer cancel()
	// Here and below, a silent connection may use up only half of the time.
	defer s.early.limitWaits(serve.Half(accepting))()
	s.keepAccepting(accepting)
	s.listener.Shutdown(ctx, s.seq.Delay() > 0)

	defer s.late.limitWaits(serve.Half(ctx))()
	s.running.Go(func() { s.late.retire(s.handshakeGrace()) })
	settled := make(chan struct{})
	go func() { // abandon reports it if this is given up on
		defer close(settled)
		s.running.Wait()
		s.calls.running.Wait()
	}()
	if serve.Await(ctx, settled) {
		return nil
	}
	return s.abandon(settled)
}

// handshakeGrace is how long a retiring backend waits for handshakes.
func (s *Server) handshakeGrace() time.Duration {
	if s.seq.Delay() == 0 && !s.listener.Held() {
		return min(s.opts.HandshakeGrace, hurriedHandshake)
	}
	return s.opts.HandshakeGrace
}

// keepAccepting returns when the listener can close without failing a call, or ctx ends.
func (s *Server) keepAccepting(ctx context.Context) {
	switch {
	case s.listener.Held():
		// systemd starts our successor only after we have exited. Until the slow
		// part of the drain is over, a connection that we left waiting would wait long.
		serve.Await(ctx, s.early.retired)
	case s.seq.Delay() > 0:
		// Clients that are still routed here come back only once they are told to leave.
		if serve.Await(ctx, s.early.retiring) {
			s.late.arrivals.AwaitQuiet(ctx, s.early.retiringSince, s.opts.QuietPeriod)
		}
	}
}

// abandon ends what is left at the work deadline, and returns an error that names it.
func (s *Server) abandon(settled <-chan struct{}) error {
	methods := s.calls.abandon()
	if len(methods) > 0 {
		defer serve.LogStacks(s.log, "abandoned the calls that were still running", zap.Strings("methods", methods), handlerFrame, s.seq.Unwind())()
	}
	s.calls.cancelAll()

	// Clients get their status and leave, and handlers unwind, before pools close.
	unwinding, cancel := context.WithTimeout(context.Background(), s.seq.Unwind())
	defer cancel()
	serve.Await(unwinding, settled)
	cut := s.early.abort() + s.late.abort()

	switch {
	case len(methods) > 0:
		return fmt.Errorf("fxgrpc: calls still running were abandoned: %s: %w", strings.Join(methods, ", "), fxdrain.ErrDeadline)
	case cut > 0:
		return fmt.Errorf("fxgrpc: connections whose clients had not left were closed (%d): %w", cut, fxdrain.ErrDeadline)
	default:
		return nil
	}
}
