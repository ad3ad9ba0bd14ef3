package serve

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"

	"github.com/fxgrace/fxgrace/internal/socket"
)

func serving(t *testing.T, supplied net.Listener) *Listener {
	l := NewListener(ListenConfig{Addr: TestAddr, Supplied: supplied, Log: zap.NewNop(), Fail: func(err error) { t.Error(err) }, Timers: DefaultTimers()})
	if err := l.Open(); err != nil {
		t.Fatal(err)
	}
	l.Serve(func(c net.Conn) { _ = c.Close() }, nil)
	return l
}

func TestOnlyTheServersOwnSocketRefusesNewClientsBeforeItCloses(t *testing.T) {
	shared, err := socket.Listen(TestAddr)
	if err != nil {
		t.Fatal(err)
	}
	for supplied, want := range map[net.Listener]error{nil: syscall.ECONNREFUSED, shared: nil} {
		l := serving(t, supplied)
		// A second descriptor keeps the socket as it was when the server closed it.
		kept, err := l.sockets[0].(*net.TCPListener).File()
		if err != nil {
			t.Fatal(err)
		}
		defer kept.Close()
		l.Shutdown(t.Context(), true)
		c, err := net.Dial("tcp", l.Addr().String())
		if err == nil {
			_ = c.Close()
		}
		if !errors.Is(err, want) {
			t.Errorf("with the supplied listener %v a client got %v, want %v", supplied, err, want)
		}
	}
}

// notASocket gives Quiesce a descriptor that takes no socket option, as an old kernel's would not take ours.
type notASocket struct {
	net.Listener
	syscall.RawConn
	fd int
}

func (l notASocket) SyscallConn() (syscall.RawConn, error) { return l, nil }
func (l notASocket) Control(f func(uintptr)) error         { f(uintptr(l.fd)); return nil }

func TestAKernelThatCannotRefuseNewClientsIsLogged(t *testing.T) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	core, logs := observer.New(zap.WarnLevel)
	l := NewListener(ListenConfig{Addr: TestAddr, Log: zap.New(core), Timers: DefaultTimers()})
	if err := l.Open(); err != nil {
		t.Fatal(err)
	}
	l.sockets[0] = notASocket{Listener: l.sockets[0], fd: fd}
	l.Serve(func(net.Conn) {}, nil)
	if l.Shutdown(t.Context(), true); logs.FilterMessageSnippet("may be reset").Len() != 1 {
		t.Errorf("logged %v", logs.All())
	}
}
