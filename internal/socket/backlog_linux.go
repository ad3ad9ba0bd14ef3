package socket

import (
	"errors"
	"math"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// control runs f on l's descriptor, if it has one and is open.
func control(l net.Listener, f func(fd int)) {
	if socket, ok := l.(syscall.Conn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { f(int(fd)) })
		}
	}
}

// refuseNew makes the kernel refuse l's new clients, by binding l to a network interface
// that does not exist. The connections in l's backlog, and those in mid-handshake, keep
// the binding that they began with. Since Linux 5.7 this needs no privilege, whereas a
// packet filter on a TCP socket needs CAP_NET_ADMIN.
func refuseNew(l net.Listener) (err error) {
	control(l, func(fd int) {
		err = os.NewSyscallError("setsockopt SO_BINDTOIFINDEX", unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, math.MaxInt32))
	})
	return err
}

func hasBacklog(l net.Listener) (waiting bool) {
	control(l, func(fd int) {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		waiting = ready > 0 || errors.Is(err, unix.EINTR)
	})
	return waiting
}
