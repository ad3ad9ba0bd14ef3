package serve

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/socket"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// TestAddr is a free port that only this machine can reach.
const TestAddr = "127.0.0.1:0"

// HostPort reads a number alone as a port, and leaves any other address as it is.
func HostPort(addr string) string {
	if strings.Trim(addr, "0123456789") == "" {
		return ":" + addr
	}
	return addr
}

// ListenConfig says where a [Listener] listens, and whom it tells of trouble.
type ListenConfig struct {
	Module   string       // begins each error, as in "fxhttp"
	Addr     string       // a TCP address, or "systemd:NAME"
	Variable string       // what an operator sets to change Addr
	Supplied net.Listener // the app's own, used in place of Addr; may be nil
	Fail     func(error)  // called if the listener fails while it serves
	Log      *zap.Logger
	Timers   Timers
}

// Listener is a server's port, from before it opens until its accept loops have ended.
// It has one socket, or as many as systemd passed under its name, and a loop for each.
// The drain, a loop and a failed start may each close it, and the sockets are
// closed once. It knows nothing of a connection after handing it over.
type Listener struct {
	config  ListenConfig
	sockets []net.Listener // set before open is
	open    atomic.Bool
	handing sync.Mutex // held while a connection is handed over

	closeOnce sync.Once
	closing   chan struct{} // we are closing the socket, so an error from Accept is no failure
	done      chan struct{}
}

// NewListener returns a Listener that has yet to open.
func NewListener(config ListenConfig) *Listener {
	return &Listener{config: config, closing: make(chan struct{}), done: make(chan struct{})}
}

// Held says whether the socket is one that systemd holds. Such a socket outlives the
// process, and the connections that we do not accept wait in it for our successor.
func (l *Listener) Held() bool { return l.config.Supplied == nil && socket.Held(l.config.Addr) }

// Open opens the port. Clients wait in its backlog until [Listener.Serve] is called.
func (l *Listener) Open() (err error) {
	c := l.config
	if c.Supplied != nil {
		l.sockets = []net.Listener{c.Supplied}
	} else {
		l.sockets, err = socket.Open(c.Addr)
	}
	switch {
	case err != nil && l.Held():
		return fmt.Errorf("%s: cannot listen on %q, which %s names: %w", c.Module, c.Addr, c.Variable, err)
	case err != nil:
		return fmt.Errorf("%s: cannot listen on %q (set %s to a free port or host:port): %w", c.Module, c.Addr, c.Variable, err)
	}
	l.open.Store(true)
	return nil
}

// Addr returns the first socket's address, or nil before it has opened.
func (l *Listener) Addr() net.Addr {
	if !l.open.Load() {
		return nil
	}
	return l.sockets[0].Addr()
}

// Serve starts the accept loops, which give each connection to serve, one at a time. When
// the process has no descriptor left they call reclaim, which may be nil, and try again at
// once if that says that it freed one.
func (l *Listener) Serve(serve func(net.Conn), reclaim func() bool) {
	var running atomic.Int32
	running.Store(int32(len(l.sockets)))
	for _, s := range l.sockets {
		go usercode.Call(func() error { return l.accept(s, serve, reclaim) }, func(err error) {
			if !event.Fired(l.closing) {
				l.config.Fail(fmt.Errorf("%s: the listener on %s failed: %w", l.config.Module, s.Addr(), err))
				l.Close() // or clients would wait in its backlog through the stop's delay
			}
			if running.Add(-1) == 0 {
				close(l.done)
			}
		})
	}
}

// handOver takes turns, so that two loops do not both take the last room under a cap.
func (l *Listener) handOver(conn net.Conn, serve func(net.Conn)) {
	l.handing.Lock()
	defer l.handing.Unlock()
	serve(conn)
}

func (l *Listener) accept(s net.Listener, serve func(net.Conn), reclaim func() bool) error {
	var warnings Throttle
	for {
		conn, err := s.Accept()
		if err == nil {
			l.handOver(conn, serve)
			continue
		}
		if temporary, ok := err.(interface{ Temporary() bool }); !ok || !temporary.Temporary() || event.Fired(l.closing) {
			return err
		}
		if warnings.Allow(WarnInterval) {
			l.config.Log.Warn("cannot accept a connection, and will keep trying", zap.Error(err))
		}
		if reclaim != nil && errors.Is(err, syscall.EMFILE) && reclaim() {
			continue
		}
		select {
		case <-time.After(l.config.Timers.Poll):
		case <-l.closing:
		}
	}
}

// Shutdown closes the port, and waits until the accept loops have ended or ctx has.
//
// Closing a socket resets the connections in its backlog. If routed says that clients
// may still be connecting, those are accepted first, in at most half of ctx's time.
func (l *Listener) Shutdown(ctx context.Context, routed bool) {
	emptying, cancel := WithHalf(ctx)
	defer cancel()
	switch {
	case !routed, l.Held():
	case l.config.Supplied != nil: // another process may share the socket, so it must go on taking clients
		socket.AwaitAccepted(emptying, l.sockets[0])
	default:
		if err := socket.Quiesce(emptying, l.sockets[0]); err != nil {
			l.config.Log.Warn("a client that connects just as the listener closes may be reset", zap.Error(err))
		}
	}
	l.Close()
	Await(ctx, l.done)
}

// Close closes the port at once. It closes a supplied listener even if Open was never called.
func (l *Listener) Close() {
	l.closeOnce.Do(func() {
		close(l.closing)
		// The accept loops end whatever these return.
		if l.open.Load() {
			for _, s := range l.sockets {
				_ = s.Close()
			}
		} else if l.config.Supplied != nil {
			_ = l.config.Supplied.Close()
		}
	})
}

// Closing is closed when the port begins to close.
func (l *Listener) Closing() <-chan struct{} { return l.closing }

// Done is closed when the accept loops have ended, and so no more connections can come.
func (l *Listener) Done() <-chan struct{} { return l.done }
