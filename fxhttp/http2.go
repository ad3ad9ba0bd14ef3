package fxhttp

import (
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/internal/frames"
)

const (
	// lateUse is how long an HTTP/2 connection made during the drain is used before
	// it is advised to leave, so that its client does not reconnect for every request.
	lateUse = 500 * time.Millisecond
	// firstUse is how long a new connection has to bring a request before it is
	// advised. HAProxy holds its first requests until it has our SETTINGS, and fails
	// them if a GOAWAY comes along.
	firstUse = 750 * time.Millisecond
)

// advisory asks a client to open no more streams, and refuses none (RFC 9113, section 6.8).
// The answer to its ping shows that the client has read it.
var advisory = slices.Concat(frames.GoAway(frames.MaxStreamID, frames.NoError), frames.Ping("draining"))

// http2Conn adds the advisory GOAWAY to what net/http writes. net/http itself can
// send only the final one, which refuses the streams that cross it on the wire.
type http2Conn struct {
	net.Conn // conn, with only the methods of a plain connection
	conn     *conn

	lateUse        time.Duration
	listenerClosed <-chan struct{}
	used           chan struct{} // closed by markUsed, at the first request
	markUsed       func()
	stopped        chan struct{}
	adviser        sync.WaitGroup

	incoming frames.Scanner // only Read uses it
	advised  atomic.Bool
	acked    atomic.Pointer[time.Time] // when the client showed that it has read the advisory

	mu       sync.Mutex // held during each write
	outgoing frames.Scanner
	due      bool // the advisory goes out at the next gap between frames
}

func newHTTP2Conn(c *conn, quietPeriod time.Duration, listenerClosed <-chan struct{}) *http2Conn {
	h := &http2Conn{Conn: c, conn: c, lateUse: lateUse, listenerClosed: listenerClosed, used: make(chan struct{}), stopped: make(chan struct{})}
	h.markUsed = sync.OnceFunc(func() { close(h.used) })
	if quietPeriod > 0 {
		// The quiet period must not end while a client that is still routed here is connected.
		h.lateUse = min(lateUse, quietPeriod/2)
	}
	h.incoming = frames.FromClient()
	return h
}

// start begins the wait for the drain, and stop ends it once the socket is closed.
func (h *http2Conn) start() {
	started := time.Now()
	h.adviser.Go(func() {
		if h.awaitTimeToLeave(started) {
			h.mu.Lock()
			defer h.mu.Unlock()
			h.due = true
			h.adviseIfDue()
		}
	})
}

// awaitTimeToLeave returns false if the connection is closed first.
func (h *http2Conn) awaitTimeToLeave(started time.Time) bool {
	await := func(event <-chan struct{}, timeout <-chan time.Time) bool {
		select {
		case <-event:
		case <-timeout:
		case <-h.stopped:
			return false
		}
		return true
	}
	if !await(h.conn.set.draining, nil) || !await(h.used, time.After(firstUse-time.Since(started))) {
		return false
	}
	if h.conn.late && !await(h.listenerClosed, time.After(h.lateUse)) {
		return false
	}
	if h.conn.late && h.conn.requested.Load() {
		// If its client is still routed here, it has a whole quiet period to come back.
		h.conn.set.noteArrival()
	}
	return true
}

func (h *http2Conn) stop() {
	close(h.stopped)
	h.adviser.Wait()
}

func (h *http2Conn) Read(p []byte) (int, error) {
	n, err := h.conn.Read(p)
	before := h.incoming.PingAcks
	// net/http sends no pings of its own, so an answer is to ours.
	if h.incoming.Scan(p[:n]); h.incoming.PingAcks > before && h.advised.Load() {
		h.acked.CompareAndSwap(nil, new(time.Now()))
	}
	return n, err
}

func (h *http2Conn) Write(p []byte) (int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	n, err := h.conn.Write(p)
	if h.outgoing.Scan(p[:n]); err == nil {
		h.adviseIfDue()
	}
	return n, err
}

// adviseIfDue needs mu.
func (h *http2Conn) adviseIfDue() {
	// It may not follow another GOAWAY, since the last stream ID must never rise.
	if !h.due || !h.outgoing.AtGap() || h.outgoing.SawGoAway {
		return
	}
	h.advised.Store(true)
	h.outgoing.Scan(advisory)
	if _, err := h.conn.Write(advisory); err != nil {
		_ = h.conn.Close() // nothing can follow half a frame
	}
}

// writing says whether a write is waiting for the client.
func (h *http2Conn) writing() bool {
	if !h.mu.TryLock() {
		return true
	}
	h.mu.Unlock()
	return false
}

// retired says whether the client knows that it may open no more streams. The wait
// also covers a response that net/http is about to flush.
func (h *http2Conn) retired() bool {
	acked := h.acked.Load()
	return acked != nil && time.Since(*acked) >= frames.Settle
}
