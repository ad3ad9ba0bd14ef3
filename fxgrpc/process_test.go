//go:build unix

package fxgrpc_test

import (
	"bufio"
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/fxgrace/fxgrace/fxgrpc/example/shoppb"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestTheExampleAsAProcess(t *testing.T) {
	t.Parallel()
	example := testkit.Build(t, "./example")
	t.Run("passes the drill with routing past the delay", func(t *testing.T) {
		t.Parallel()
		passesTheDrill(t, example)
	})
	t.Run("restarts on a held socket with no failed call", func(t *testing.T) {
		t.Parallel()
		restartsOnAHeldSocket(t, example)
	})
	t.Run("serves a held socket while old calls finish", func(t *testing.T) {
		t.Parallel()
		servesWhileOldCallsFinish(t, example)
	})
	t.Run("serves a client of a held socket that is slow to send", func(t *testing.T) {
		t.Parallel()
		servesASlowClient(t, example)
	})
}

// The drill's clients are not grpc-go's, and never send a refused stream again.
func passesTheDrill(t *testing.T, example string) {
	drill := testkit.Build(t, "github.com/fxgrace/fxgrace/fxdrain/cmd/drill")
	tea := filepath.Join(t.TempDir(), "tea.bin")
	if err := os.WriteFile(tea, []byte("\x0a\x03tea"), 0o600); err != nil {
		t.Fatal(err)
	}
	var drills []*testkit.Process
	for _, request := range [][]string{nil, {"-request", "/shop.Orders/Place", "-body-file", tea}} {
		cmd := exec.Command(drill, append(request, "-protocol", "grpc", "-rounds", "1", "-clients", "8", "-lag", "3s", "--", example)...)
		cmd.Env = testkit.Env("DRAIN_DELAY=100ms", "GRPC_QUIET_PERIOD=2s", "GRPC_ADDR=")
		drills = append(drills, testkit.StartCmd(t, cmd))
	}
	for _, d := range drills {
		if code := d.Wait(); code != 0 {
			t.Errorf("the drill exited %d", code)
		}
	}
}

// holdSocket holds a socket as systemd does, and returns a function that starts the example on it.
func holdSocket(t *testing.T, example string, env ...string) (addr string, startService func() *testkit.Process) {
	l := listen(t)
	socket, err := l.(*net.TCPListener).File()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = socket.Close() })
	return l.Addr().String(), func() *testkit.Process {
		cmd := exec.Command("sh", "-c", `LISTEN_PID=$$ exec "$0"`, example)
		// The test would run out of patience if the stop waited for this delay.
		cmd.Env = testkit.Env("LISTEN_FDS=1", "LISTEN_FDNAMES=grpc", "GRPC_ADDR=systemd:grpc", "DRAIN_DELAY=5m", "DRAIN_TIMEOUT=10m")
		cmd.Env = append(cmd.Env, env...)
		cmd.ExtraFiles = []*os.File{socket}
		p := testkit.StartCmd(t, cmd)
		p.Await("RUNNING")
		return p
	}
}

func servesWhileOldCallsFinish(t *testing.T, example string) {
	addr, startService := holdSocket(t, example)
	service := startService()
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
	defer cancel()
	wantServed := func(c client) {
		t.Helper()
		if got := c.check(ctx, "liveness"); got != "SERVING" {
			t.Fatalf("got %s", got)
		}
	}
	old := dial(t, addr)
	unsent, err := old.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, shoppb.Orders_Place_FullMethodName)
	if err != nil {
		t.Fatal(err)
	}
	wantServed(old) // so the server has the call before it

	service.Signal(syscall.SIGTERM)
	service.Await("draining")
	for range 20 {
		c := dial(t, addr)
		wantServed(c)
		_ = c.Close()
	}
	_, _ = unsent.SendMsg(&shoppb.PlaceRequest{Item: "tea"}), unsent.CloseSend() // RecvMsg shows a failure
	if err := unsent.RecvMsg(new(shoppb.Order)); err != nil {
		t.Errorf("the old call failed: %v", err)
	}
	if code := service.Wait(); code != 0 {
		t.Errorf("the exit code is %d", code)
	}
}

// servesASlowClient has a client connect at the last moment, and lose its CPU or a packet.
func servesASlowClient(t *testing.T, example string) {
	addr, startService := holdSocket(t, example, "GRPC_HANDSHAKE_GRACE=1h")
	service := startService()
	old := connectSilently(t, addr) // holds the stop until the slow one has come
	service.Signal(syscall.SIGTERM)
	service.Await("draining")
	slow := connectSilently(t, addr)
	_ = old.Close() // the server now lets go of the socket

	_ = slow.SetReadDeadline(time.Now().Add(2 * time.Second))
	if _, err := slow.in.Peek(slow.in.Size()); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the connection ended before its handshake: %v", err)
	}
	_ = slow.SetReadDeadline(time.Time{})
	var redial atomic.Bool
	c := dial(t, addr, grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		if redial.Swap(true) { // it was told to leave before its call, so the successor gets that
			return new(net.Dialer).DialContext(ctx, "tcp", addr)
		}
		return slow, nil
	}))
	placed := make(chan error, 1)
	go func() {
		_, err := shoppb.NewOrdersClient(c).Place(t.Context(), &shoppb.PlaceRequest{Item: "tea"})
		placed <- err
	}()
	if code := service.Wait(); code != 0 {
		t.Errorf("the exit code is %d", code)
	}
	startService()
	if err := <-placed; err != nil {
		t.Errorf("the call failed: %v", err)
	}
}

// peekableConn lets a test look at what the server sent, and still hand the connection to a client.
type peekableConn struct {
	net.Conn
	in *bufio.Reader
}

func (c peekableConn) Read(b []byte) (int, error) { return c.in.Read(b) }

// connectSilently returns a connection that the server has accepted, and heard nothing on.
func connectSilently(t *testing.T, addr string) peekableConn {
	t.Helper()
	conn, err := net.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetReadDeadline(time.Now().Add(testkit.Patience))
	c := peekableConn{conn, bufio.NewReader(conn)}
	if _, err := c.in.Peek(1); err != nil { // the server's SETTINGS
		t.Fatal(err)
	}
	return c
}

func restartsOnAHeldSocket(t *testing.T, example string) {
	addr, startService := holdSocket(t, example)
	service := startService()
	var callers sync.WaitGroup
	var placed atomic.Int64
	var done atomic.Bool
	defer callers.Wait()
	defer done.Store(true)
	for range 4 {
		orders := shoppb.NewOrdersClient(dial(t, addr))
		callers.Go(func() {
			for ; !done.Load(); time.Sleep(2 * time.Millisecond) {
				if _, err := orders.Place(t.Context(), &shoppb.PlaceRequest{Item: "tea"}); err != nil {
					t.Errorf("a call failed: %v", err)
					return
				}
				placed.Add(1)
			}
		})
	}
	restarts := 5
	if testkit.Soak() {
		restarts = 50
	}
	for range restarts {
		before := placed.Load()
		testkit.Until(t, "the service takes calls", func() bool { return placed.Load() > before+20 })
		service.Signal(syscall.SIGTERM)
		if code := service.Wait(); code != 0 {
			t.Fatalf("the exit code is %d", code)
		}
		service = startService()
	}
	t.Logf("%d calls over %d restarts", placed.Load(), restarts)
}
