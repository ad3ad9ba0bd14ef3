package conns

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/socket"
)

// maxHangUpPoll bounds the time between two looks at a hijacked connection. They begin
// more often, since many connections are short, and slow down, since the rest are long.
const maxHangUpPoll = time.Second

// hijack is what the server sees of the app's use of a hijacked connection.
type hijack struct {
	closed chan struct{}
	failed serve.Signal // a read or a write has met the connection's end

	writing atomic.Int32 // how many writes are under way
	writes  atomic.Int64 // how many have ended
	// writesAtHangUp is nil until the client has hung up.
	writesAtHangUp atomic.Pointer[int64]
}

func newHijack() *hijack { return &hijack{closed: make(chan struct{}), failed: serve.NewSignal()} }

func (h *hijack) write(to net.Conn, p []byte) (int, error) {
	h.writing.Add(1)
	defer h.writing.Add(-1)
	n, err := to.Write(p)
	if h.noteError(err); err == nil {
		h.writes.Add(1)
	}
	return n, err
}

func (h *hijack) noteError(err error) {
	if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		h.failed.Send()
	}
}

// isAnswering says whether the app has gone on writing after its client hung up.
func (h *hijack) isAnswering() bool {
	before := h.writesAtHangUp.Load()
	return before != nil && (h.writing.Load() > 0 || h.writes.Load() > *before)
}

// Follow watches a hijacked connection whose handler has returned, until the server has
// done with it. It calls ended, once, when the app closes it or its client hangs up.
//
// A client that has closed its side may be gone, or may be waiting for an answer, and TCP
// does not say which. Nor can we tell an app that has dropped the connection from one that
// is about to answer. So the server keeps it, and a drain waits for it, for as long as the
// app keeps writing. After [Timers.HalfClosed] of silence the server forgets it and leaves
// it open, as net/http would: the app can still use it, and Go closes it if the app has not.
func (c *Conn) Follow(ended func()) {
	h := c.hijack.Load()
	if h == nil { // middleware only pretended to hijack
		ended()
		return
	}
	c.awaitHangUp(h)
	h.writesAtHangUp.Store(new(h.writes.Load()))
	ended()
	if c.awaitSilence(h) && c.server.leftOpen.Allow(time.Minute) {
		c.server.config.Log.Warn("a hijacked connection is still open though its client has hung up, and a stop no longer waits for it: " +
			"close it when a read or a write fails")
	}
	c.server.forget(c)
}

// awaitHangUp returns once either end has closed the connection. Linux tells of that even
// if the app never reads. On other systems it shows only when a read or a write fails.
func (c *Conn) awaitHangUp(h *hijack) {
	for wait := c.server.config.Timers.Poll; !socket.HungUp(c.socket); wait = min(2*wait, maxHangUpPoll) {
		select {
		case <-h.closed:
			return
		case <-h.failed:
			return
		case <-time.After(wait):
		}
	}
}

// awaitSilence returns true once the app has stopped writing, or false once it has closed the connection.
func (c *Conn) awaitSilence(h *hijack) bool {
	timers := c.server.config.Timers
	writes, active := h.writes.Load(), time.Now()
	for !event.Fired(h.closed) && !c.socketIsClosed() {
		if now := h.writes.Load(); now != writes || h.writing.Load() > 0 {
			writes, active = now, time.Now()
		} else if time.Since(active) >= timers.HalfClosed {
			return true
		}
		select {
		case <-h.closed:
		case <-time.After(timers.Poll):
		}
	}
	return false
}

// socketIsClosed finds a Close that went around the Conn, through NetConn.
func (c *Conn) socketIsClosed() bool {
	s, ok := c.socket.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := s.SyscallConn()
	return err == nil && raw.Control(func(uintptr) {}) != nil
}
