package conns

import (
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/internal/socket"
)

// phase is what a connection is doing. The first three have no request yet, so the
// drain and the cap may close them.
//
//	silent ──▶ receiving ──▶ busy ──▶ hijacked        any of them ──▶ closed
//	               ▲           │
//	               └── idle ◀──┘
type phase int32

const (
	silent    phase = iota // accepted, and perhaps in its TLS handshake
	idle                   // between requests
	receiving              // part of an HTTP/1 request's headers has come
	busy
	hijacked
	closed
)

// atomicPhase lets a request see, without a lock, that there is nothing to change.
type atomicPhase struct{ value atomic.Int32 }

func (a *atomicPhase) load() phase   { return phase(a.value.Load()) }
func (a *atomicPhase) store(p phase) { a.value.Store(int32(p)) }

// IdleLimits is how long a connection must have been without a request to be closed.
type IdleLimits struct {
	Silent    time.Duration // if it has never sent a byte of one
	Idle      time.Duration // since its last response
	Receiving time.Duration // since the first byte of headers that are still not whole
}

// passed says whether a connection that entered phase p at since may be closed.
func (l IdleLimits) passed(p phase, since time.Time) bool {
	return p < busy && time.Since(since) >= [...]time.Duration{silent: l.Silent, idle: l.Idle, receiving: l.Receiving}[p]
}

// trackState is net/http's ConnState hook.
func trackState(nc net.Conn, state http.ConnState) {
	c := connBehind(nc)
	switch state {
	case http.StateNew:
	case http.StateActive:
		c.enter(busy)
		if h, ok := nc.(*http2Conn); ok {
			c.http2.Store(h)
		}
	case http.StateIdle:
		c.enter(idle)
		c.uploads.clear()
	case http.StateHijacked:
		c.hijack.Store(newHijack())
		c.enter(hijacked)
		c.uploads.clear()
	case http.StateClosed:
		c.finish()
	}
}

// enter changes the phase, unless the connection is closed. It returns the phase before.
func (c *Conn) enter(p phase) phase {
	c.mu.Lock()
	defer c.mu.Unlock()
	was := c.phase.load()
	if was != closed {
		c.phase.store(p)
	}
	if p == idle {
		c.since = time.Since(c.accepted)
	}
	return was
}

// current returns the phase, and when the connection entered it if it has no request.
func (c *Conn) current() (phase, time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.phase.load(), c.accepted.Add(c.since)
}

// noteRead records a read of n bytes by a connection that has no request. It returns
// false if the connection is closed, and net/http must not have them.
func (c *Conn) noteRead(n int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n > 0 {
		c.reprieveLocked()
	}
	if n > 0 && c.phase.load() < receiving {
		c.since = time.Since(c.accepted)
		if c.http2.Load() == nil { // on HTTP/2 the bytes may be only a ping
			c.phase.store(receiving)
		}
	}
	return c.phase.load() != closed
}

// beginHTTP1Request marks the connection busy. net/http reports no change of state
// for a pipelined request that it had already read.
func (c *Conn) beginHTTP1Request() {
	c.beginRequest()
	c.flushing.Store(false)
	if c.phase.load() == busy {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reprieveLocked(); c.phase.load() != closed {
		c.phase.store(busy)
	}
}

// closeIfIdle closes the connection if it has been without a request for long
// enough, and says whether it did. It only wakes net/http's read, which then fails.
func (c *Conn) closeIfIdle(limits IdleLimits) bool {
	if !limits.passed(c.current()) || socket.QueuesOf(c.socket).Unread > 0 {
		return false
	}
	// HTTP/2 reports a connection idle before it has flushed the last response.
	if h := c.http2.Load(); h != nil && h.out.Busy() {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !limits.passed(c.phase.load(), c.accepted.Add(c.since)) {
		return false
	}
	c.phase.store(closed)
	c.closedIdle = true
	c.wakeReader()
	return true
}

// reprieveLocked takes closeIfIdle back when a request turns up after all. That request
// had already left the kernel's queue, while its goroutine was waiting for a CPU.
func (c *Conn) reprieveLocked() {
	if c.closedIdle {
		c.phase.store(idle)
		c.closedIdle = false
		_ = c.socket.SetReadDeadline(time.Time{})
		c.server.open.Reprieved()
	}
}

// IdleSince tells the cap how long the connection has been without a request.
func (c *Conn) IdleSince() (since time.Time, evictable bool) {
	p, since := c.current()
	return since, c.server.config.Timers.Evict.passed(p, since)
}

// Evict closes an idle connection for the cap, unless its client has yet to receive a response.
func (c *Conn) Evict() bool {
	return socket.QueuesOf(c.socket).Unacked == 0 && c.closeIfIdle(c.server.config.Timers.Evict)
}
