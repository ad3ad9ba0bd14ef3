package fxgrpc

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// hurried caps the grace of handshakes in a stop with no delay, which someone is waiting
// for, and that of the last streams on a held socket, where new clients are waiting.
const hurried = 500 * time.Millisecond

// drain is the stop hook. fxdrain calls it after the delay, with a context that ends at the work deadline.
//
//	stop   delay   quiet period   handlers   work deadline
//	 |-------|----------|-----------|- - - - - -|
//	         GOAWAY,    listener    done        cancel, unwind,
//	         streams    closes                  close the rest
func (s *Server) drain(ctx context.Context) error {
	d := &drain{Server: s, ctx: ctx, handshakeGrace: s.opts.HandshakeGrace, streamGrace: s.opts.StreamGrace}
	// Waiting for new connections may take half of the time. The rest is for their calls.
	accepting, cancel := serve.WithHalf(ctx)
	defer cancel()
	switch delay := s.seq.Delay(); {
	case s.listener.Held():
		// systemd starts our successor only after we have exited. Until the slow
		// part of the drain is over, a connection that we left waiting would wait long.
		d.SendAway()
		serve.Await(accepting, s.first.retired)
		d.streamGrace = min(d.streamGrace, hurried)
	case delay > 0:
		s.routing.Outlast(accepting, time.Now().Add(-delay), s.opts.QuietPeriod, s.timers, d)
	default:
		d.handshakeGrace = min(d.handshakeGrace, hurried)
	}
	s.listener.Shutdown(ctx, s.seq.Delay() > 0)
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	d.SendAway()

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

// drain is one run of the stop hook. It is the [serve.Clients] of the server.
type drain struct {
	*Server
	ctx                         context.Context
	handshakeGrace, streamGrace time.Duration
}

// SendAway begins to retire the current backend.
func (d *drain) SendAway() {
	d.mu.Lock()
	defer d.mu.Unlock()
	b, handshakeGrace, streamGrace := d.current, d.handshakeGrace, d.streamGrace
	if d.current = nil; b != nil {
		conns := slices.DeleteFunc(d.conns.List(), func(c *conn) bool { return c.backend != b })
		d.running.Go(func() { b.retire(d.ctx, conns, handshakeGrace, streamGrace) })
	}
}

func (d *drain) Staying() bool {
	return slices.ContainsFunc(d.conns.List(), func(c *conn) bool {
		b := c.backend
		return event.Fired(c.used) && !event.Fired(b.told) && (b.called.Load() || b.streams.Staying())
	})
}

func (d *drain) Expected() bool {
	return slices.ContainsFunc(d.conns.List(), func(c *conn) bool {
		return c.backend != d.first && !event.Fired(c.used) && time.Since(c.accepted) < d.opts.QuietPeriod
	})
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
	cut := 0
	for _, c := range s.conns.List() {
		if c.mayOweResponse() {
			cut++
		}
		c.abort()
	}

	switch {
	case len(methods) > 0:
		return fmt.Errorf("fxgrpc: calls still running were abandoned: %s: %w", strings.Join(methods, ", "), fxdrain.ErrDeadline)
	case cut > 0:
		return fmt.Errorf("fxgrpc: connections whose clients had not left were closed (%d): %w", cut, fxdrain.ErrDeadline)
	default:
		return nil
	}
}
