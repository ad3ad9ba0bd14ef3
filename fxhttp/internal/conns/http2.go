package conns

import (
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/internal/frames"
)

// advisory asks a client to open no more streams, and refuses none (RFC 9113, section 6.8).
// The answer to its ping shows that the client has read it.
var advisory = slices.Concat(frames.GoAway(frames.MaxStreamID, frames.NoError), frames.Ping("draining"))

// http2Conn adds the advisory GOAWAY to what net/http writes. net/http itself can send
// only the final one, which refuses the streams that cross it on the wire.
type http2Conn struct {
	net.Conn // conn, with only the methods of a plain connection
	conn     *Conn
	in       frames.Scanner // only Read uses it
	out      *frames.Writer

	used     chan struct{} // closed by markUsed, at the first request
	markUsed func()
	acked    atomic.Pointer[time.Time] // when the client showed that it has read the advisory

	stopped chan struct{}
	adviser sync.WaitGroup
}

func newHTTP2Conn(c *Conn) *http2Conn {
	h := &http2Conn{Conn: c, conn: c, in: frames.FromClient(), out: frames.NewWriter(c), used: make(chan struct{}), stopped: make(chan struct{})}
	h.markUsed = sync.OnceFunc(func() { close(h.used) })
	return h
}

func (h *http2Conn) self() *Conn { return h.conn }

// start starts the goroutine that sends the advisory when its time comes.
func (h *http2Conn) start() {
	started := time.Now()
	h.adviser.Go(func() {
		if h.awaitTimeToLeave(started) {
			h.out.Insert(advisory)
		}
	})
}

// stop ends that goroutine. The socket must be closed first, since it may be writing.
func (h *http2Conn) stop() {
	close(h.stopped)
	h.adviser.Wait()
}

// awaitTimeToLeave waits for the stop, and then gives a new connection time to be of use.
// It returns false if the connection is closed first.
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
	s := h.conn.server
	if !await(s.config.Draining, nil) || !await(h.used, time.After(s.config.Timers.FirstUse-time.Since(started))) {
		return false
	}
	if !h.conn.late {
		return true
	}
	lateUse := s.config.Timers.LateUse
	if s.config.QuietPeriod > 0 {
		// The quiet period must not end while a client that is still routed here is connected.
		lateUse = min(lateUse, s.config.QuietPeriod/2)
	}
	if !await(s.config.Listener.Done(), time.After(lateUse)) {
		return false
	}
	if h.conn.requested.Load() {
		s.arrivals.Note() // if its client is still routed here, it has a whole quiet period to come back
	}
	return true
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

func (h *http2Conn) Write(p []byte) (int, error) { return h.out.Write(p) }

// isRetired says whether the client knows that it may open no more streams, and has had
// time to write one that it was already opening.
func (h *http2Conn) isRetired() bool {
	acked := h.acked.Load()
	return acked != nil && time.Since(*acked) >= h.conn.server.config.Timers.Settle
}
