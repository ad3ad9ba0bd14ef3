package conns

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/internal/frames"
)

// http2Conn adds the advisory GOAWAY to what net/http writes. net/http itself can send
// only the final one, which refuses the streams that cross it on the wire.
type http2Conn struct {
	net.Conn // conn, with only the methods of a plain connection
	conn     *Conn
	in       frames.Scanner // only Read uses it
	out      *frames.Writer

	running atomic.Int64 // how many of its handlers run
	streams atomic.Int64 // how many of those are streams

	leaving atomic.Bool               // it has been sent away, though the advisory may still wait
	urgent  atomic.Bool               // no gap has come, so any response's end will do
	queue   func()                    // queues the advisory, once
	acked   atomic.Pointer[time.Time] // when the client showed that it has read it
}

func newHTTP2Conn(c *Conn) *http2Conn {
	h := &http2Conn{Conn: c, conn: c, in: frames.FromClient()}
	h.out = frames.NewWriter(c, frames.Hooks{Ended: h.noteResponseEnd})
	h.queue = sync.OnceFunc(func() { h.out.Queue(frames.Advisory) })
	return h
}

func (h *http2Conn) self() *Conn { return h.conn }

// sendAway has the advisory sent at the best moment that comes. Java's client before 17.0.17
// fails all that it has in flight on any GOAWAY (JDK-8335181), so that is between two requests.
// After gap it is the end of any response, and after twice as long it is any moment.
//
// A new connection gets gap to bring a request. HAProxy holds its first requests until it has
// our SETTINGS, and fails them if a GOAWAY comes along.
func (h *http2Conn) sendAway(gap time.Duration) {
	if h.leaving.Swap(true) {
		return
	}
	wait := 2 * gap
	switch phase, since := h.conn.current(); {
	case h.streams.Load() > 0: // no gap will come, and a stream that ends must not come back on this connection
		h.queue()
		wait = 0
	case !h.conn.used.Load():
		wait = gap - time.Since(h.conn.accepted)
	case phase == idle:
		time.AfterFunc(min(frames.Looping-time.Since(since), gap), func() {
			if h.running.Load() == 0 || h.streams.Load() > 0 { // otherwise a response's end is coming
				h.advise()
			}
		})
	}
	time.AfterFunc(gap, func() { h.urgent.Store(true) })
	time.AfterFunc(wait, h.advise)
}

// noteResponseEnd is called when a response's last frame has been written. The advisory follows
// in a write of its own: Node's client, on reading the two together, opens its next stream
// between them and then fails it.
func (h *http2Conn) noteResponseEnd(uint32, bool) {
	if h.leaving.Load() && !h.out.Inserted() && (h.running.Load() == 0 || h.urgent.Load()) {
		time.AfterFunc(time.Millisecond, h.advise)
	}
}

func (h *http2Conn) advise() {
	h.queue()
	h.out.Flush()
}

func (h *http2Conn) Read(p []byte) (int, error) {
	n, err := h.conn.Read(p)
	before := h.in.PingAcks
	// net/http sends no pings of its own, so an answer is to ours.
	if h.in.Scan(p[:n]); h.in.PingAcks > before && h.out.Inserted() {
		h.acked.CompareAndSwap(nil, new(time.Now()))
	}
	return n, err
}

func (h *http2Conn) Write(p []byte) (int, error) {
	// As on HTTP/1, net/http tells nobody of a 431. Its answer is short, and so is the search.
	if len(p) < 512 && bytes.Contains(p, []byte("<h1>HTTP Error 431</h1>")) {
		h.conn.server.warnOfLargeHeaders()
	}
	return h.out.Write(p)
}

// isRetired says whether the client knows that it may open no more streams, and has had
// time to write one that it was already opening.
func (h *http2Conn) isRetired() bool {
	acked := h.acked.Load()
	return acked != nil && time.Since(*acked) >= h.conn.server.config.Timers.Settle
}
