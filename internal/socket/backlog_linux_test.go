package socket

import (
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func listen(t *testing.T) net.Listener {
	l, err := Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func dial(t *testing.T, l net.Listener) net.Conn {
	client, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// dropCapabilities leaves the test's goroutine with the rights of an unprivileged pod,
// even under root. Capabilities belong to a thread, and this one ends with the test.
func dropCapabilities(t *testing.T) {
	runtime.LockOSThread()
	if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0]); err != nil {
		t.Fatal(err)
	}
}

func TestAQuiescedListenerServesThoseWhoHaveConnectedAndRefusesTheRest(t *testing.T) {
	dropCapabilities(t)
	l := listen(t)
	inBacklog := dial(t, l)
	// With this the kernel stays in mid-handshake until the client sends something.
	control(l, func(fd int) {
		if err := unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, 60); err != nil {
			t.Error(err)
		}
	})
	inHandshake := dial(t, l)
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			_, _ = io.CopyN(c, c, 1)
			_ = c.Close()
		}
	}()

	if err := Quiesce(t.Context(), l); err != nil {
		t.Fatal(err)
	}
	if _, err := net.Dial("tcp", l.Addr().String()); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a late client was not refused, so the close could reset it: %v", err)
	}
	for _, client := range []net.Conn{inBacklog, inHandshake} {
		_, _ = client.Write([]byte("x")) // the read shows a failure
		if echo, err := io.ReadAll(client); string(echo) != "x" {
			t.Errorf("an earlier client got %q (error: %v)", echo, err)
		}
	}
}

// The default address, ":8080", is one socket for both families.
func TestAQuiescedDualStackListenerRefusesBothFamilies(t *testing.T) {
	dropCapabilities(t)
	l, err := Listen("[::]:0")
	if err != nil {
		t.Skip("this machine has no IPv6: ", err)
	}
	defer l.Close()
	_, port, _ := net.SplitHostPort(l.Addr().String())
	var reachable []string
	for _, host := range []string{"127.0.0.1", "::1"} {
		if c, err := net.Dial("tcp", net.JoinHostPort(host, port)); err == nil { // a container may lack ::1
			defer c.Close()
			reachable = append(reachable, c.RemoteAddr().String())
		}
	}
	if err := refuseNew(l); err != nil || len(reachable) == 0 {
		t.Fatalf("%v reached it, and then: %v", reachable, err)
	}
	t.Log("trying", reachable)
	for _, addr := range reachable {
		if _, err := net.Dial("tcp", addr); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("a late client of %s was not refused: %v", addr, err)
		}
		c, err := l.Accept()
		if err != nil {
			t.Fatalf("an earlier client was lost: %v", err)
		}
		_ = c.Close()
	}
}

func TestQuiesceWaitsForAClientThatIsNotYetAccepted(t *testing.T) {
	l := listen(t)
	dial(t, l)
	ctx, cancel := context.WithTimeout(t.Context(), 3*handshakeTime)
	defer cancel()
	if err := Quiesce(ctx, l); err != nil || ctx.Err() == nil {
		t.Errorf("it returned early, with a client in the backlog: %v", err)
	}
}
