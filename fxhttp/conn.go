package fxhttp

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/internal/socket"
)

// connPhase is what a connection is doing. The first three have no request yet,
// so the drain and the connection cap may close them.
type connPhase int32

const (
	connSilent    connPhase = iota // accepted, and perhaps in its TLS handshake
	connIdle                       // between requests
	connReceiving                  // part of an HTTP/1 request's headers has come
	connBusy
	connHijacked
	connClosed
)

// atomicPhase lets a request see, without a lock, that there is nothing to change.
type atomicPhase struct{ phase atomic.Int32 }

func (a *atomicPhase) load() connPhase   { return connPhase(a.phase.Load()) }
func (a *atomicPhase) store(p connPhase) { a.phase.Store(int32(p)) }

// conn is an accepted connection. net/http reads and writes through it, above
// any TLS, so that the server decides when the socket really closes.
type conn struct {
	// These are set by negotiate, before net/http has the connection.
	net.Conn
	tls    *tls.ConnectionState // nil without TLS
	peeked []byte               // what negotiate read, to be read again

	socket   net.Conn // below any TLS
	set      *connSet
	accepted time.Time
	late     bool // accepted during the drain

	http2     atomic.Pointer[http2Conn] // set once net/http serves it as HTTP/2
	requested atomic.Bool               // it has brought a request during the drain
	// ordinary counts the requests that were not to a Route.Stream. On HTTP/1, a
	// stream that begins once the client has all their responses resets it.
	ordinary atomic.Int64

	mu         sync.Mutex
	phase      atomicPhase   // changed under mu
	since      time.Duration // from accepted to when it became silent, idle or receiving
	closedIdle bool          // closeIfIdle closed it, and reprieve may yet undo that
}

// net/http looks for these methods, so a conn has each only if the accepted connection does.
type (
	sendfileConn struct{ *conn }
	secureConn   struct{ *conn }
)

func (c sendfileConn) ReadFrom(src io.Reader) (int64, error) {
	return c.Conn.(io.ReaderFrom).ReadFrom(src)
}

func (c secureConn) ConnectionState() tls.ConnectionState { return *c.tls }

// forHTTP1 returns what to give net/http.
func (c *conn) forHTTP1() net.Conn {
	if c.tls != nil {
		return secureConn{c}
	}
	if _, ok := c.Conn.(io.ReaderFrom); ok {
		return sendfileConn{c}
	}
	return c
}

// connBehind returns the conn in what net/http was given, or nil.
func connBehind(nc net.Conn) *conn {
	switch c := nc.(type) {
	case *conn:
		return c
	case sendfileConn:
		return c.conn
	case secureConn:
		return c.conn
	case *http2Conn:
		return c.conn
	default:
		return nil
	}
}

// unwrapConn returns what a plain net/http server would have given to Hijack.
func unwrapConn(nc net.Conn) net.Conn {
	if c := connBehind(nc); c != nil {
		return c.Conn
	}
	return nc
}

type connKey struct{}

func withConn(ctx context.Context, nc net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, connBehind(nc))
}

// connOf returns a request's connection, or nil if it did not come from the listener.
func connOf(ctx context.Context) *conn {
	c, _ := ctx.Value(connKey{}).(*conn)
	return c
}

// trackState is net/http's ConnState hook.
func trackState(nc net.Conn, state http.ConnState) {
	c := connBehind(nc)
	switch state {
	case http.StateNew:
	case http.StateActive:
		c.enter(connBusy)
		if h, ok := nc.(*http2Conn); ok && c.http2.CompareAndSwap(nil, h) {
			h.start()
		}
	case http.StateIdle:
		c.enter(connIdle)
	case http.StateHijacked:
		c.enter(connHijacked)
	case http.StateClosed:
		c.finish()
	}
}

// enter changes the phase, unless the connection is closed. It returns the phase before.
func (c *conn) enter(phase connPhase) connPhase {
	c.mu.Lock()
	defer c.mu.Unlock()
	was := c.phase.load()
	if was != connClosed {
		c.phase.store(phase)
	}
	if phase == connIdle {
		c.since = time.Since(c.accepted)
	}
	return was
}

func (c *conn) current() (connPhase, time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.phase.load(), c.accepted.Add(c.since)
}

func (c *conn) isClosed() bool { return c.phase.load() == connClosed }

// errConnClosed has the form that net/http takes for a closed socket.
var errConnClosed = &net.OpError{Op: "read", Net: "tcp", Err: net.ErrClosed}

func (c *conn) Read(p []byte) (n int, err error) {
	if c.isClosed() {
		return 0, errConnClosed
	}
	if len(c.peeked) > 0 {
		n = copy(p, c.peeked)
		c.peeked = c.peeked[n:]
	} else {
		n, err = c.Conn.Read(p)
	}
	if c.phase.load() == connBusy {
		return n, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if n > 0 {
		c.reprieve()
	}
	if c.phase.load() == connClosed {
		return 0, errConnClosed
	}
	if n > 0 && c.phase.load() < connReceiving {
		c.since = time.Since(c.accepted)
		if c.http2.Load() == nil { // on HTTP/2 the bytes may be only a ping
			c.phase.store(connReceiving)
		}
	}
	return n, err
}

// reprieve takes closeIfIdle back, for a request that had left the kernel's
// queue while its goroutine waited for a CPU. It needs mu.
func (c *conn) reprieve() {
	if c.closedIdle {
		c.phase.store(connIdle)
		c.closedIdle = false
		_ = c.socket.SetReadDeadline(time.Time{})
		c.set.freed.send() // the accept loop must look for another
	}
}

// beginHTTP1Request is needed because net/http reports no change of state for a
// pipelined request that it had already read.
func (c *conn) beginHTTP1Request() {
	if c.ordinary.Add(1); c.phase.load() == connBusy {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reprieve(); c.phase.load() != connClosed {
		c.phase.store(connBusy)
	}
}

// Close only ends net/http's reads. net/http then lets go of the connection, and
// finish closes the socket. A hijacked connection is closed at once.
func (c *conn) Close() error {
	if c.enter(connClosed) == connHijacked {
		defer c.set.remove(c)
		return c.Conn.Close()
	}
	c.wakeReader()
	return nil
}

func (c *conn) wakeReader() { _ = c.socket.SetReadDeadline(longAgo) }

// CloseWrite is for net/http, before it closes on a client that is still sending, and for hijackers.
func (c *conn) CloseWrite() error { return closeWrite(c.Conn) }

func closeWrite(c net.Conn) error {
	if half, ok := c.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// idleLimits is how long a connection must have been in each phase to be closed.
type idleLimits [connBusy]time.Duration

func (l idleLimits) passed(phase connPhase, since time.Time) bool {
	return phase < connBusy && time.Since(since) >= l[phase]
}

// closeIfIdle closes the connection if it has been without a request for long
// enough, and says whether it did.
func (c *conn) closeIfIdle(limits idleLimits) bool {
	if !limits.passed(c.current()) || socket.QueuesOf(c.socket).Unread > 0 {
		return false
	}
	// HTTP/2 reports a connection idle before it has flushed the last response.
	if h := c.http2.Load(); h != nil && h.writing() {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !limits.passed(c.phase.load(), c.accepted.Add(c.since)) {
		return false
	}
	c.phase.store(connClosed)
	c.closedIdle = true
	c.wakeReader()
	return true
}

// finish closes the socket once net/http has no more use for it.
func (c *conn) finish() {
	defer c.set.remove(c)
	c.mu.Lock()
	wasIdle := c.closedIdle
	c.phase.store(connClosed)
	c.closedIdle = false
	c.mu.Unlock()

	h := c.http2.Load()
	if c.set.isDraining() && (h != nil || !wasIdle || socket.QueuesOf(c.socket).Unacked > 0) {
		c.linger()
	}
	_ = c.Conn.Close()
	if h != nil {
		h.stop()
	}
}

// The dispatcher calls the methods below, also on a nil conn.

// noteRequest records that a request other than a probe came during the drain.
func (c *conn) noteRequest() {
	if c != nil && c.late && !c.requested.Swap(true) {
		c.set.noteArrival()
	}
}

// noteStream records that the request is a stream, which a stop may cut.
func (c *conn) noteStream() {
	if c == nil || c.ordinary.Add(-1) <= 0 {
		return
	}
	// HTTP/1 has written the earlier responses by now, but a client that pipelines
	// may not have them yet. On HTTP/2 their handlers may still be running.
	if c.http2.Load() == nil && socket.QueuesOf(c.socket).Unacked == 0 {
		c.ordinary.Store(0)
	}
}

// hijackEnded records that the connection was hijacked and is now closed.
func (c *conn) hijackEnded() {
	if c != nil {
		c.set.remove(c)
	}
}

// abort closes the socket at once. It skips TLS's goodbye, which can wait on the
// client for seconds. With reset, the client sees an error and not an end.
func (c *conn) abort(reset bool) {
	if c == nil {
		return
	}
	if tcp, ok := c.socket.(*net.TCPConn); ok && reset {
		_ = tcp.SetLinger(0)
	}
	_ = c.socket.Close()
}
