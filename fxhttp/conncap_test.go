package fxhttp_test

import (
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func maxConnections(n int) func(*fxhttp.Options) {
	return func(o *fxhttp.Options) { o.MaxConnections, o.ReadHeaderTimeout, o.ReadTimeout = n, -1, -1 }
}

func TestTheOldestIdleConnectionMakesRoom(t *testing.T) {
	each(t, http1Modes, inVirtualTime(func(t *testing.T, m mode) {
		g := newGate(t)
		s := start(t, m, maxConnections(3), route(fxhttp.Route{Pattern: "/slow", Handler: g}), handle("/", hello))
		busy := s.dial().send("GET /slow")
		testkit.Receive(t, g.entered)
		newer, older := s.dial(), s.dial()
		for _, c := range []*socket{older, newer} {
			c.send("GET /").reply().want(t, 200, "hello")
			time.Sleep(enough) // it is now idle for long enough
		}

		s.dial().send("GET /").reply().want(t, 200, "hello")
		older.wantClosed()
		newer.send("GET /").reply().want(t, 200, "hello")
		g.open()
		busy.reply().want(t, 200, "hello")
		wantText(t, s.logs.FilterMessageSnippet("at the connection limit").All(), "HTTP_MAX_CONNECTIONS")
	}))
}

func TestSilentAndIdleConnectionsOfAnyProtocolMakeRoom(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		s := start(t, m, maxConnections(1), handle("/", hello))
		dialTCP(t, s.Addr())
		for range 2 {
			read(m.client(t).Get(s.url("/"))).want(t, 200, "hello")
		}
	})
}

func TestAConnectionWithARequestNeverMakesRoom(t *testing.T) {
	needKernelQueues(t)
	t.Parallel()
	g := newGate(t)
	s := start(t, http1, maxConnections(5), route(fxhttp.Route{Pattern: "/slow", Handler: g}), handle("/large", sendLarge), handle("/", hello))
	running := s.dial().send("GET /slow")
	pipelined := s.dial().write("GET / HTTP/1.1\r\nHost: test\r\n\r\nGET /slow HTTP/1.1\r\nHost: test\r\n\r\n")
	halfSent := s.dial().write("GET / HTTP/1.1\r\n")
	unread := s.dial().send("GET /large")
	if _, err := unread.r.Peek(1); err != nil { // if it began at the limit, it would be asked to leave
		t.Fatal(err)
	}
	testkit.Receive(t, g.entered)
	testkit.Receive(t, g.entered)

	// The youngest connection, which is silent, is the only one that may go.
	silent := s.dial()
	s.dial().send("GET /").reply().want(t, 200, "hello")
	silent.wantClosed()

	g.open()
	running.reply().want(t, 200, "hello")
	pipelined.reply().want(t, 200, "hello")
	pipelined.reply().want(t, 200, "hello")
	halfSent.write("Host: test\r\n\r\n").reply().want(t, 200, "hello")
	unread.send("GET /").reply().want(t, 200, large)
	unread.reply().want(t, 200, "hello")
}

func TestBusyClientsAreAskedToMakeRoom(t *testing.T) {
	each(t, []mode{http1}, inVirtualTime(func(t *testing.T, m mode) {
		g := newGate(t)
		s := start(t, m, maxConnections(1), route(fxhttp.Route{Pattern: "/slow", Handler: g}), handle("/", hello))
		busy := s.dial().write("GET /slow HTTP/1.1\r\nHost: test\r\n\r\nGET / HTTP/1.1\r\nHost: test\r\n\r\n")
		testkit.Receive(t, g.entered)
		waiting := s.dial().send("GET /")
		testkit.Until(t, "the second client waits", s.Crowded)
		g.open()
		if busy.reply().want(t, 200, "hello"); !busy.reply().want(t, 200, "hello").close {
			t.Error("the busy client was not asked to leave")
		}
		waiting.reply().want(t, 200, "hello")
	}))
}

func TestAConnectionThatWaitsForRoomIsServedByTheStop(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	s := start(t, http1, func(o *fxhttp.Options) { maxConnections(1)(o); waits(0, forever)(o) }, delay(soon),
		route(fxhttp.Route{Pattern: "/slow", Handler: g}), handle("/", hello))
	s.dial().send("GET /slow")
	testkit.Receive(t, g.entered)
	waiting := s.dial().send("GET /")
	testkit.Until(t, "the second client waits", s.Crowded)
	stopped := s.beginStop()
	waiting.reply().want(t, 200, "hello")
	g.open()
	s.wantClean(stopped)
}

// stalledReader holds back the first bytes that it reads, as a starved scheduler can.
type stalledReader struct {
	net.Conn
	read, woken chan struct{}
	stall, wake sync.Once
}

func (c *stalledReader) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.stall.Do(func() {
		close(c.read)
		<-c.woken
	})
	return n, err
}

func (c *stalledReader) SetReadDeadline(t time.Time) error {
	if !t.IsZero() && time.Until(t) < 0 {
		defer c.wake.Do(func() { close(c.woken) })
	}
	return c.Conn.SetReadDeadline(t)
}

type stallingListener struct {
	net.Listener
	first *stalledReader
}

func (l stallingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil || l.first.Conn != nil {
		return c, err
	}
	l.first.Conn = c
	return l.first, nil
}

func TestARequestThatWasReadAsItsConnectionWasEvictedIsServed(t *testing.T) {
	t.Parallel()
	first := &stalledReader{read: make(chan struct{}), woken: make(chan struct{})}
	s := start(t, http1, func(o *fxhttp.Options) { maxConnections(1)(o); o.Listener = stallingListener{listen(t), first} }, handle("/", hello))
	stalled := s.dial().send("GET /")
	testkit.Receive(t, first.read)
	waiting := s.dial().send("GET /")
	stalled.reply().want(t, 200, "hello")
	waiting.reply().want(t, 200, "hello")
}

// starvedListener has no descriptor for a second connection until the first is closed.
type starvedListener struct {
	net.Listener
	open atomic.Bool
}

type starvedConn struct {
	net.Conn
	l *starvedListener
}

func (l *starvedListener) Accept() (net.Conn, error) {
	if l.open.Load() {
		return nil, &net.OpError{Op: "accept", Err: os.NewSyscallError("accept4", syscall.EMFILE)}
	}
	c, err := l.Listener.Accept()
	l.open.Store(true)
	return starvedConn{c, l}, err
}

func (c starvedConn) Close() error {
	c.l.open.Store(false)
	return c.Conn.Close()
}

func TestIdleConnectionsMakeRoomWhenDescriptorsRunOutBelowTheLimit(t *testing.T) {
	t.Parallel()
	s := start(t, http1, func(o *fxhttp.Options) { o.Listener = &starvedListener{Listener: listen(t)} }, handle("/", hello))
	for range 2 {
		s.dial().send("GET /").reply().want(t, http.StatusOK, "hello")
	}
	wantText(t, s.logs.FilterMessageSnippet("cannot accept").All(), "too many open files")
}
