package fxgrpc

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/socket"
)

// conn is a connection as grpc-go sees it. It tells when its handshake is over and whether
// it has a call, and during a stop it stays open until its client has all that was sent.
type conn struct {
	net.Conn
	backend  *backend
	accepted time.Time
	stall    socket.StallWatch

	handshook    chan struct{} // closed when the handshake has ended, well or not
	handshookAt  time.Time     // set before handshook is closed
	endHandshake func()
	used, told   chan struct{} // closed by settlingConn: at the first call, and when the GOAWAY is on its way
	closed       chan struct{} // closed by abort
	released     atomic.Bool   // grpc-go has closed it
	reading      sync.Mutex    // held during grpc-go's Read, and then by linger
	abort        func()        // closes the socket at once

	settling atomic.Pointer[settlingConn] // set once the credentials' handshake is over
}

func newConn(accepted net.Conn, b *backend, stallTimeout time.Duration, forget func(*conn)) *conn {
	c := &conn{
		Conn: accepted, backend: b, accepted: time.Now(),
		handshook: make(chan struct{}), used: make(chan struct{}), told: make(chan struct{}), closed: make(chan struct{}),
	}
	c.endHandshake = sync.OnceFunc(func() {
		c.handshookAt = time.Now()
		close(c.handshook)
	})
	c.abort = sync.OnceFunc(func() {
		_ = accepted.Close()
		c.endHandshake()
		close(c.closed)
		forget(c)
	})
	c.stall.Conn, c.stall.Limit, c.stall.Stalled = accepted, stallTimeout, func() {
		b.limits.Warn("closed a connection whose client had stopped reading", "GRPC_WRITE_STALL_TIMEOUT", "")
		c.abort()
	}
	return c
}

func (c *conn) Write(p []byte) (int, error) { return c.stall.Write(c.Conn, p) }

// A connection may be evicted at the cap after so long with no call, or with no handshake.
const evictIdle, evictSilent = time.Second, 2 * time.Second

// IdleSince is for the cap on connections.
func (c *conn) IdleSince() (since time.Time, evictable bool) {
	s := c.settling.Load()
	if s == nil {
		return c.accepted, time.Since(c.accepted) >= evictSilent
	}
	since, idle := s.idleSince()
	return since, idle && time.Since(since) >= evictIdle
}

// Evict is for the cap on connections.
func (c *conn) Evict() bool {
	if _, evictable := c.IdleSince(); !evictable || socket.QueuesOf(c.Conn) != (socket.Queues{}) {
		return false
	}
	if s := c.settling.Load(); s != nil && !s.refuseCalls() {
		return false
	}
	c.abort()
	return true
}

// SetDeadline is how grpc-go marks the end of the handshake: it lifts the deadline that it set for it.
// That is undocumented, so TestAConnectionInUseIsNotTakenForASilentOne holds grpc-go to it.
func (c *conn) SetDeadline(t time.Time) error {
	if c.released.Load() {
		return net.ErrClosed
	}
	if t.IsZero() {
		c.endHandshake()
	}
	return c.Conn.SetDeadline(t)
}

// awaitHandshake returns once the handshake has ended. It aborts the connection when
// that has taken grace, or when ctx ends.
func (c *conn) awaitHandshake(ctx context.Context, grace time.Duration) {
	ctx, cancel := context.WithDeadline(ctx, c.accepted.Add(grace))
	defer cancel()
	if !serve.Await(ctx, c.handshook) && !event.Fired(c.handshook) {
		c.abort()
	}
}

// firstUse is how long after its handshake a connection has to bring a call before it is told to leave.
// A proxy that opened it for a call can fail that call if a GOAWAY comes first.
const firstUse = 500 * time.Millisecond

// awaitFirstUse returns once the connection has brought a call, or had its time to.
// Call it after awaitHandshake.
func (c *conn) awaitFirstUse(ctx context.Context) {
	select {
	case <-c.used:
	case <-c.closed:
	case <-time.After(firstUse - time.Since(c.handshookAt)):
	case <-ctx.Done():
	}
}

func (c *conn) awaitGoAway(ctx context.Context) {
	select {
	case <-c.told:
	case <-c.closed:
	case <-ctx.Done():
	}
}

func (c *conn) Read(b []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	if c.released.Load() {
		return 0, net.ErrClosed
	}
	return c.Conn.Read(b)
}

// Close lingers during a stop. grpc-go closes a connection a second after it has
// written the last response, which a slow client may not have received by then.
func (c *conn) Close() error {
	switch {
	case c.released.Swap(true):
	case event.Fired(c.backend.draining) && event.Fired(c.handshook):
		_ = c.Conn.SetDeadline(time.Unix(1, 0)) // wakes grpc-go's reader and writer
		go c.linger()                           // the drain waits for it
	default:
		c.abort()
	}
	return nil
}

func (c *conn) linger() {
	defer c.abort()
	c.reading.Lock()
	defer c.reading.Unlock()
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite() // Linger finds out if the connection is broken
	}
	socket.Linger(c.Conn, func() bool { return false })
}

// closeIfStreamsStalled is for when every stream has ended. A client that has stopped receiving
// one holds back its status by flow control, and grpc-go would wait for it without end.
func (c *conn) closeIfStreamsStalled(patience time.Duration) {
	if s := c.settling.Load(); s != nil && !c.released.Load() && s.hasOnlyStalledStreams(patience) {
		c.backend.limits.Warn("the stop closed a connection whose client had yet to receive the rest of a stream", "", "")
		_ = c.Close()
	}
}

// mayOweResponse says whether closing the connection now could cut a response.
// While a call is open, its response may be waiting for the client's flow control.
func (c *conn) mayOweResponse() bool {
	if !event.Fired(c.used) {
		return false
	}
	_, idle := c.settling.Load().idleSince()
	return !idle && !c.released.Load() || socket.QueuesOf(c.Conn).Unsent > 0
}

// NetConn returns the connection that the listener accepted.
func (c *conn) NetConn() net.Conn { return c.Conn }

// SyscallConn lets credentials and channelz reach the socket.
func (c *conn) SyscallConn() (syscall.RawConn, error) {
	if raw, ok := c.Conn.(syscall.Conn); ok {
		return raw.SyscallConn()
	}
	return nil, errors.ErrUnsupported
}
