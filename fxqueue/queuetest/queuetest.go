// Package queuetest gives a test an embedded NATS server with JetStream.
//
//	broker := queuetest.Start(t)
//	app := fxtest.New(t, service, draintest.Option, broker.Option())
//
// To see what the app does in an outage, call [Server.Stop] and later [Server.Restart].
package queuetest

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxqueue/internal/testbroker"
	"github.com/fxgrace/fxgrace/internal/natsdisk"
)

// Server is a NATS server on a free loopback port, with its data in a temporary folder.
//
// It holds the port itself and relays each connection, so that no other test can take
// the port during a stop. The test's cleanup waits for the goroutines that do so.
type Server struct {
	tb       testing.TB
	dir      string
	listener net.Listener
	running  atomic.Pointer[server.Server] // nil while stopped
	relays   sync.WaitGroup
}

// Start starts a server, and stops it when the test ends.
func Start(tb testing.TB) *Server {
	tb.Helper()
	s := &Server{tb: tb, dir: tb.TempDir()}
	var err error
	if s.listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
		tb.Fatalf("queuetest: %v", err)
	}
	ctx, hangUp := context.WithCancel(context.Background())
	s.relays.Go(func() { s.accept(ctx) })
	tb.Cleanup(func() {
		_ = s.listener.Close()
		s.shutDown()
		hangUp() // on a client that has stopped reading
		s.relays.Wait()
	})
	s.Restart()
	return s
}

// Stop shuts the server down, if it is running. Its clients lose their connections, and new ones are closed at once.
// If it has consumers, Stop first waits up to half a second for their state to be on disk.
func (s *Server) Stop() {
	if s.running.Load() != nil {
		natsdisk.AwaitGapInWrites(s.dir)
	}
	s.shutDown()
}

func (s *Server) shutDown() {
	if running := s.running.Swap(nil); running != nil {
		awaitIdle(running)
		running.Shutdown()
		running.WaitForShutdown()
	}
}

// Restart stops the server if it is running, and starts it at the same address, with
// all that its file streams and their consumers had stored. It does not wait for
// clients to reconnect. Call it from the test's goroutine, since it fails the test if it cannot.
func (s *Server) Restart() {
	s.tb.Helper()
	s.Stop()
	next, err := server.NewServer(&server.Options{DontListen: true, JetStream: true, StoreDir: s.dir, NoLog: true, NoSigs: true})
	if err != nil {
		s.tb.Fatalf("queuetest: %v", err)
	}
	next.Start()
	ready := next.ReadyForConnections(time.Minute)
	if s.running.Store(next); !ready {
		s.tb.Fatal("queuetest: the NATS server did not start")
	}
}

func (s *Server) accept(ctx context.Context) {
	for {
		client, err := s.listener.Accept()
		if err != nil {
			return
		}
		context.AfterFunc(ctx, func() { _ = client.Close() })
		s.relays.Go(func() { s.relay(client) })
	}
}

// relay joins a client to the running server, until either hangs up.
func (s *Server) relay(client net.Conn) {
	running := s.running.Load()
	if running == nil {
		_ = client.Close()
		return
	}
	inner, err := running.InProcessConn()
	if err != nil {
		_ = client.Close()
		return
	}
	s.relays.Go(func() { forward(inner, client) })
	forward(client, inner)
}

func forward(to, from net.Conn) {
	_, _ = io.Copy(to, from) // however it ends, the other side must hear of it
	_ = to.Close()
}

// awaitIdle lets the server finish calls whose callers have gone. A stream that is
// made during its shutdown leaks goroutines, and writes to a folder that is being removed.
func awaitIdle(s *server.Server) {
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if info, err := s.Jsz(nil); err != nil || info.API.Inflight == 0 {
			return
		}
	}
}

// URL is where the server listens.
func (s *Server) URL() string { return "nats://" + s.listener.Addr().String() }

// Option points an app's fxqueue.Module at the server, whatever broker and
// credentials the environment names. The app's own fx.Decorate of
// fxqueue.Options still applies, afterwards. Several apps may share a server.
func (s *Server) Option() fx.Option { return fx.Supply(testbroker.URL(s.URL())) }
