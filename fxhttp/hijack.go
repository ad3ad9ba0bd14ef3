package fxhttp

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"weak"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/socket"
)

// A connection that outlives its handler is checked at first often, and then once in maxHijackPoll.
const minHijackPoll, maxHijackPoll = 10 * time.Millisecond, time.Second

// hijackedConn is a hijacked connection as the app has it. The server keeps only
// its hijack, and so can tell when the app has dropped it.
type hijackedConn struct {
	net.Conn
	hijack *hijack
}

// hijack follows a hijacked connection, which may live long after its handler has returned.
type hijack struct {
	conn     net.Conn
	tracked  *conn
	wrapper  weak.Pointer[hijackedConn]
	exposed  atomic.Bool // the app has called NetConn, and may use the connection without its wrapper
	handedOn atomic.Bool // it is the front's, and the route inside looks after the connection

	closeOnce sync.Once
	closed    chan struct{}
	failed    signal // a read or a write has met the connection's end
}

func newHijackedConn(raw net.Conn, tracked *conn) *hijackedConn {
	c := &hijackedConn{Conn: raw}
	c.hijack = &hijack{conn: raw, tracked: tracked, wrapper: weak.Make(c), closed: make(chan struct{}), failed: make(signal, 1)}
	return c
}

// adopt returns the buffers, pointed at c. It moves them out of the originals,
// through which net/http would keep c alive.
func (c *hijackedConn) adopt(original *bufio.ReadWriter) *bufio.ReadWriter {
	if original == nil { // as from a test's recorder
		return nil
	}
	r, w := *original.Reader, *original.Writer
	// WebSocket libraries take what is already buffered, and then read the connection itself.
	early, _ := r.Peek(r.Buffered())
	r.Reset(io.MultiReader(bytes.NewReader(bytes.Clone(early)), c))
	_, _ = r.Peek(len(early))
	if w.Buffered() == 0 {
		w.Reset(c)
	}
	return bufio.NewReadWriter(&r, &w)
}

func (c *hijackedConn) Read(p []byte) (int, error)  { return c.note(c.Conn.Read(p)) }
func (c *hijackedConn) Write(p []byte) (int, error) { return c.note(c.Conn.Write(p)) }

func (c *hijackedConn) note(n int, err error) (int, error) {
	if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		c.hijack.failed.send()
	}
	runtime.KeepAlive(c) // for the whole of the app's last call
	return n, err
}

func (c *hijackedConn) Close() error { return c.hijack.close() }

// CloseWrite lets a proxy pass on a half-close.
func (c *hijackedConn) CloseWrite() error { return closeWrite(c.Conn) }

// NetConn returns the connection that net/http gave up.
func (c *hijackedConn) NetConn() net.Conn {
	c.hijack.exposed.Store(true)
	if front, ok := c.Conn.(*hijackedConn); ok {
		return front.NetConn()
	}
	return unwrapConn(c.Conn)
}

func (h *hijack) close() error {
	defer h.closeOnce.Do(func() {
		h.tracked.hijackEnded()
		close(h.closed)
	})
	return h.conn.Close()
}

func (h *hijack) isClosed() bool { return event.Fired(h.closed) }

// dropped says whether a garbage collection has shown that the app can no longer use the connection.
func (h *hijack) dropped() bool { return h.wrapper.Value() == nil && !h.exposed.Load() }

// socket is the connection below any TLS.
func (h *hijack) socket() net.Conn {
	if h.tracked != nil {
		return h.tracked.socket
	}
	return h.conn
}

// socketClosed finds a Close that went around the wrapper, through NetConn.
func (h *hijack) socketClosed() bool {
	c, ok := h.socket().(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := c.SyscallConn()
	return err == nil && raw.Control(func(uintptr) {}) != nil
}

// awaitHangUp returns true once the client has closed its side, or false once the connection is closed.
func (h *hijack) awaitHangUp() bool {
	for wait := minHijackPoll; !socket.HungUp(h.socket()); wait = min(2*wait, maxHijackPoll) {
		select {
		case <-h.closed:
			return false
		case <-h.failed:
			return !h.isClosed()
		case <-time.After(wait):
		}
	}
	return !h.isClosed()
}

// outlive keeps the request going for as long as its hijacked connection.
//
// A client that has closed its side may be gone, or waiting for an answer, and TCP
// does not say which. So its slots are freed at once, but the connection is closed
// only when the app has dropped it, which is when net/http's would be finalized.
func (x *exchange) outlive(h *hijack) {
	defer x.stopWatch()
	rt, d := x.in.route, x.in.route.dispatcher
	if !h.awaitHangUp() {
		rt.release()
		return
	}
	rt.beginHalfClose()
	defer rt.endHalfClose()
	defer h.close()
	for !h.dropped() {
		if h.socketClosed() {
			return
		}
		select {
		case <-h.closed:
			return
		case <-time.After(maxHijackPoll):
		}
		if d.abandoned.Load() {
			return
		}
		if d.isDraining() { // a stop cannot wait for the next collection
			d.collector.collect()
		}
	}
	if !rt.leftOpen.Swap(true) {
		logRequest(x.ctx.parent, &x.in, zap.WarnLevel, "closed a hijacked connection that its handler left open: close it when the client has gone")
	}
}

// collector lets any number of connections share one garbage collection in each maxHijackPoll.
type collector struct {
	mu   sync.Mutex // callers wait out a collection, since to look at a weak pointer during one keeps its target
	last time.Time
}

func (c *collector) collect() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.last) >= maxHijackPoll {
		runtime.GC()
		c.last = time.Now()
	}
}
