package conns

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/internal/socket"
)

// Conn is an accepted connection. net/http reads and writes through it, above any TLS,
// so it sees when a request begins, and its Close need not close the socket. A handler
// that hijacks the connection gets it too.
//
// The methods that a request's code calls, Abort and those that begin with Note, do nothing
// on a nil Conn, which is that of a request made by a test.
type Conn struct {
	// These are set during negotiation, before net/http has the connection.
	net.Conn
	tls    *tls.ConnectionState // nil without TLS
	peeked []byte               // what was read to learn the protocol, to be read again

	socket   net.Conn // below any TLS
	server   *Server
	accepted time.Time
	late     bool // it was accepted after the stop began

	http2     atomic.Pointer[http2Conn] // set once net/http serves it as HTTP/2
	hijack    atomic.Pointer[hijack]    // set once a handler has taken it
	used      atomic.Bool               // it has brought a request, if only a probe
	requested atomic.Bool               // it has brought a request other than a probe during the stop
	forgotten atomic.Bool               // it has left the server's set
	// protected counts the responses that a stop must deliver or else fail: all but
	// streams. It falls only when a stream begins, so it may count delivered ones too.
	protected atomic.Int64
	// protectedUntil is how much the client must have acknowledged to have the responses
	// from before its last stream, or zero. It is what socket.Acked counts.
	protectedUntil atomic.Int64

	// After an HTTP/1 handler has returned, net/http flushes its response with no deadline.
	flushing atomic.Bool
	stall    socket.StallWatch
	uploads  uploads

	mu         sync.Mutex
	phase      atomicPhase   // changed under mu
	since      time.Duration // from accepted to when it became silent, idle or receiving
	closedIdle bool          // closeIfIdle closed it, and a reprieve may yet undo that
}

// net/http looks for these methods, so a Conn has each only if the accepted connection does.
type (
	sendfileConn struct{ *Conn }
	secureConn   struct{ *Conn }
)

func (c sendfileConn) ReadFrom(src io.Reader) (int64, error) {
	if c.hijack.Load() != nil { // Write has to see what the app sends
		return io.Copy(c.Conn, src)
	}
	return c.Conn.Conn.(io.ReaderFrom).ReadFrom(src)
}

func (c secureConn) ConnectionState() tls.ConnectionState { return *c.tls }

// forHTTP1 returns what to give net/http.
func (c *Conn) forHTTP1() net.Conn {
	if c.tls != nil {
		return secureConn{c}
	}
	if _, ok := c.Conn.(io.ReaderFrom); ok {
		return sendfileConn{c}
	}
	return c
}

// connBehind returns the Conn in what net/http was given, which is one of our wrappers.
func connBehind(nc net.Conn) *Conn { return nc.(interface{ self() *Conn }).self() }

func (c *Conn) self() *Conn { return c }

type connKey struct{}

func withConn(ctx context.Context, nc net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, connBehind(nc))
}

// From returns the connection of the request that has ctx, or nil if it did not come through a [Server].
func From(ctx context.Context) *Conn {
	c, _ := ctx.Value(connKey{}).(*Conn)
	return c
}

// errClosed has the form that net/http takes for a closed socket, and so does not log.
var errClosed = &net.OpError{Op: "read", Net: "tcp", Err: net.ErrClosed}

// Read reads from the client, and fails once the connection counts as closed.
func (c *Conn) Read(p []byte) (n int, err error) {
	if c.phase.load() == closed {
		return 0, errClosed
	}
	if len(c.peeked) > 0 {
		n = copy(p, c.peeked)
		c.peeked = c.peeked[n:]
	} else if len(p) == 1 { // net/http has the whole request, and is only watching for a hang-up
		n, err = c.Conn.Read(p)
	} else {
		c.uploads.reads.Add(1)
		n, err = c.Conn.Read(p)
		c.uploads.reads.Add(1)
	}
	switch p := c.phase.load(); p {
	case busy:
	case hijacked:
		c.hijack.Load().noteError(err)
	default:
		if p == receiving && errors.Is(err, os.ErrDeadlineExceeded) {
			c.server.config.Limits.Warn("closed a connection whose request's headers came too slowly", "HTTP_READ_HEADER_TIMEOUT", "")
		}
		if !c.noteRead(n) {
			return 0, errClosed
		}
	}
	return n, err
}

// Write writes to the client.
func (c *Conn) Write(p []byte) (int, error) {
	if h := c.hijack.Load(); h != nil {
		return h.write(c.Conn, p)
	}
	if bytes.HasPrefix(p, []byte(headersTooLarge)) {
		c.server.warnOfLargeHeaders()
	}
	if c.flushing.Load() {
		return c.stall.Write(c.Conn, p)
	}
	return c.Conn.Write(p)
}

// headersTooLarge begins net/http's own 431, of which it tells nobody.
const headersTooLarge = "HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Type: text/plain; charset=utf-8\r\nConnection: close"

// dropStalled ends a connection whose client has stopped reading.
func (c *Conn) dropStalled() {
	c.server.config.Limits.Warn("cut a response that its client had stopped reading", "HTTP_WRITE_STALL_TIMEOUT", "")
	c.Abort(true)
}

// Close only ends net/http's reads. net/http then lets go of the connection, and
// finish closes the socket. A hijacked connection is closed at once.
func (c *Conn) Close() error {
	if c.enter(closed) != hijacked {
		c.wakeReader()
		return nil
	}
	defer c.server.forget(c)
	defer close(c.hijack.Load().closed)
	return c.Conn.Close()
}

func (c *Conn) wakeReader() { _ = c.socket.SetReadDeadline(time.Unix(1, 0)) }

// CloseWrite is for net/http, before it closes on a client that is still sending, and for hijackers.
func (c *Conn) CloseWrite() error { return closeWrite(c.Conn) }

func closeWrite(c net.Conn) error {
	if half, ok := c.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// NetConn returns what a plain net/http server would have given to a hijacker.
func (c *Conn) NetConn() net.Conn { return c.Conn }

// finish closes the socket once net/http has no more use for it. During a stop it
// lingers first, unless this is an idle HTTP/1 connection whose client has everything.
func (c *Conn) finish() {
	defer c.server.forget(c)
	c.mu.Lock()
	wasIdle := c.closedIdle
	c.phase.store(closed)
	c.closedIdle = false
	c.mu.Unlock()

	if c.server.isDraining() && (c.http2.Load() != nil || !wasIdle || socket.QueuesOf(c.socket).Unacked > 0) {
		c.linger()
	}
	_ = c.Conn.Close()
}

// linger tells the client that no more is coming, and waits until it has its
// response. If it is too slow, the drain aborts the connection at the work deadline.
func (c *Conn) linger() {
	_ = c.socket.SetWriteDeadline(time.Now().Add(c.server.config.Timers.Goodbye))
	_ = closeWrite(c.Conn)
	if c.tls != nil {
		_ = closeWrite(c.socket)
	}
	socket.Linger(c.socket, c.mayCut)
}

// mayCut says whether all that the client may have yet to receive is a stream's.
func (c *Conn) mayCut() bool {
	return c.protected.Load() <= 0 && socket.Acked(c.socket) >= c.protectedUntil.Load()
}

// owesResponse says whether to close the connection now would cut a request or its response.
func (c *Conn) owesResponse() bool {
	switch c.phase.load() {
	case busy:
		return true
	case hijacked:
		return c.hijack.Load().isAnswering()
	default:
		return !c.mayCut() && socket.QueuesOf(c.socket).Unsent > 0
	}
}

// Abort closes the socket at once. It skips TLS's goodbye, which can wait on the
// client for seconds. With reset, the client sees an error and not an end.
func (c *Conn) Abort(reset bool) {
	if c == nil {
		return
	}
	if tcp, ok := c.socket.(*net.TCPConn); ok && reset {
		_ = tcp.SetLinger(0)
	}
	_ = c.socket.Close()
}
