package socket

import (
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// rawConn returns the socket below c and its wrappers, or nil if there is none.
func rawConn(c net.Conn) syscall.RawConn {
	switch c := c.(type) {
	case interface{ NetConn() net.Conn }:
		return rawConn(c.NetConn())
	case syscall.Conn:
		if raw, err := c.SyscallConn(); err == nil {
			return raw
		}
	}
	return nil
}

// QueuesOf asks the kernel about a TCP connection. It returns zeros for a
// closed one, and for any other kind.
func QueuesOf(c net.Conn) (q Queues) {
	raw := rawConn(c)
	if _, tcp := c.LocalAddr().(*net.TCPAddr); !tcp || raw == nil { // other sockets give the requests other meanings
		return q
	}
	_ = raw.Control(func(fd uintptr) {
		q = askQueues(func(request uint) (uint32, error) { return unix.IoctlGetUint32(int(fd), request) })
	})
	return q
}

// askQueues uses the answers that it gets, since a sandbox such as gVisor knows only some requests.
func askQueues(ioctl func(request uint) (uint32, error)) Queues {
	ask := func(request uint, otherwise int32) int32 {
		if n, err := ioctl(request); err == nil {
			return int32(n)
		}
		return otherwise
	}
	q := Queues{Unread: ask(unix.SIOCINQ, 0), Unacked: ask(unix.SIOCOUTQ, 0)}
	// Bytes that left and stay unacknowledged mean that the client is gone, so do not claim any.
	q.Unsent = min(ask(unix.SIOCOUTQNSD, q.Unacked), q.Unacked)
	return q
}

// Acked returns how many bytes the client of a TCP connection has acknowledged in all,
// or zero if the kernel does not say.
func Acked(c net.Conn) (acked int64) {
	if raw := rawConn(c); raw != nil {
		_ = raw.Control(func(fd uintptr) {
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
				acked = int64(info.Bytes_acked)
			}
		})
	}
	return acked
}

// HungUp says whether either end has closed c, even if input is still unread.
func HungUp(c net.Conn) (hungUp bool) {
	raw := rawConn(c)
	if raw == nil {
		return false
	}
	err := raw.Control(func(fd uintptr) {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0) // a caller asks again
		hungUp = ready > 0
	})
	return hungUp || err != nil
}
