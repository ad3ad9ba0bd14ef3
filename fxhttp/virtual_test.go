package fxhttp_test

import (
	"context"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

// inVirtualTime runs a test whose outcome depends on what happens within a timeout.
// Its servers listen in memory, and its clock moves only while every goroutine
// waits, so a starved machine cannot make anything late.
func inVirtualTime(test func(*testing.T, mode)) func(*testing.T, mode) {
	return func(t *testing.T, m mode) {
		certificate() // it needs a real socket
		m.virtual = true
		synctest.Test(t, func(t *testing.T) { test(t, m) })
	}
}

// memoryListener is a listener with no socket.
type memoryListener struct {
	conns    chan net.Conn
	closed   chan struct{}
	unrouted atomic.Bool // new clients go elsewhere
}

func newMemoryListener() *memoryListener {
	return &memoryListener{conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (l *memoryListener) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *memoryListener) Close() error { close(l.closed); return nil }

// Addr has the host that the certificate is for. Nothing dials it.
func (*memoryListener) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)} }

// dial relays between two pipes, so that a write need not wait for its read, as on a socket.
func (l *memoryListener) dial(context.Context, string, string) (net.Conn, error) {
	if l.unrouted.Load() {
		return nil, net.ErrClosed
	}
	client, near := net.Pipe()
	far, server := net.Pipe()
	select {
	case l.conns <- server:
	case <-l.closed:
		return nil, net.ErrClosed
	}
	relay := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	go relay(near, far)
	go relay(far, near)
	return client, nil
}
