// Package natstest runs NATS servers, clusters and faulty links on loopback for
// this repository's tests.
//
// Servers run inside the test, at the version in go.mod. To test another
// version, set NATSTEST_SERVER to the path of its nats-server program.
package natstest

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/internal/natsdisk"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// Server is a JetStream server that keeps its address and data across restarts.
// Clients reach it through a Proxy, which holds the port while it is down.
type Server struct {
	// Server is nil when NATSTEST_SERVER runs it as a process.
	*server.Server

	tb        testing.TB
	name      string
	dir       string
	config    string
	configure []func(*server.Options)
	clients   *Proxy
	routes    *Proxy  // nil outside a cluster
	peers     Cluster // itself included
	running   instance
}

// instance is one run of a server, from its start to its stop.
type instance interface {
	addrs() (clients, routes, monitor string)
	reload()
	lameDuck() // only begins it
	wait()
	crash()
	stop()
}

// Start starts a server, and stops it when the test ends. A server that is
// configured in Go always runs inside the test, so prefer [StartConfig].
func Start(tb testing.TB, configure ...func(*server.Options)) *Server {
	tb.Helper()
	s := newServer(tb, "single", "")
	s.configure = configure
	s.Restart()
	return s
}

// StartConfig starts a server with config added to its configuration file.
// The addresses and JetStream's store are set already.
func StartConfig(tb testing.TB, config string) *Server {
	tb.Helper()
	s := newServer(tb, "single", config)
	s.Restart()
	return s
}

func newServer(tb testing.TB, name, config string) *Server {
	s := &Server{tb: tb, dir: tb.TempDir(), config: config, clients: NewProxy(tb, "")}
	s.name = name + "-" + filepath.Base(s.dir) // servers that are linked need different names
	tb.Cleanup(func() { s.end(instance.stop) })
	return s
}

// Name is the server's name, as JetStream reports it for a leader.
func (s *Server) Name() string { return s.name }

// Addr is the host and port for clients.
func (s *Server) Addr() string { return s.clients.Addr() }

// URL is Addr as a URL.
func (s *Server) URL() string { return s.clients.URL() }

// Running says whether the server has been started, and not stopped since.
func (s *Server) Running() bool { return s.running != nil }

// Restart starts the server, after stopping it if it is running.
func (s *Server) Restart() {
	s.tb.Helper()
	s.Stop()
	if program := os.Getenv("NATSTEST_SERVER"); program != "" && len(s.configure) == 0 {
		s.running = startProcess(s.tb, program, s.writeConfig(), s.routes != nil)
	} else {
		e := startEmbedded(s.tb, s.writeConfig(), s.configure)
		s.running, s.Server = e, e.server
	}
	clients, routes, _ := s.running.addrs()
	s.clients.Point(clients)
	if s.routes != nil {
		s.routes.Point(routes)
	}
}

// Reload replaces the added configuration, and returns once the server has applied it.
func (s *Server) Reload(config string) {
	s.tb.Helper()
	s.config = config
	s.writeConfig()
	s.running.reload()
}

// Stop shuts the server down in good order, with its consumers' state on disk.
func (s *Server) Stop() {
	if s.running != nil && s.routes == nil { // a cluster has the state in its Raft log too
		natsdisk.AwaitGapInWrites(s.dir)
	}
	s.end(instance.stop)
}

// Crash cuts the server's links before it stops, so that it says no goodbye.
func (s *Server) Crash() {
	s.end(func(running instance) {
		s.clients.Cut()
		if s.routes != nil {
			s.routes.Cut()
		}
		running.crash()
	})
}

// LameDuck returns once the server has sent its clients away and stopped.
func (s *Server) LameDuck() {
	s.BeginLameDuck()
	s.end(instance.wait)
}

// BeginLameDuck has the server refuse new clients and tell the others to go. It does not wait.
func (s *Server) BeginLameDuck() {
	s.closeProxies()
	s.running.lameDuck()
}

// closeProxies keeps them from dialling ports that the server is about to give up.
func (s *Server) closeProxies() {
	s.clients.Point("")
	if s.routes != nil {
		s.routes.Point("")
	}
}

func (s *Server) end(how func(instance)) {
	s.closeProxies()
	if s.running != nil {
		how(s.running)
		s.running = nil
	}
}

func (s *Server) writeConfig() (path string) {
	s.tb.Helper()
	text := fmt.Sprintf(`server_name: %q
listen: "127.0.0.1:-1"
client_advertise: %q
store_dir: %q
lame_duck_grace_period: "3s"
jetstream: enabled
`, s.name, s.Addr(), s.dir)
	if s.routes != nil {
		text += s.clusterConfig()
	}
	path = filepath.Join(s.dir, "nats.conf")
	if err := os.WriteFile(path, []byte(text+s.config+"\n"), 0o600); err != nil {
		s.tb.Fatal(err)
	}
	return path
}

// Connect opens a connection of the test's own, which reconnects until the test ends.
func Connect(tb testing.TB, url string, options ...nats.Option) jetstream.JetStream {
	tb.Helper()
	options = append(options, nats.MaxReconnects(-1), nats.ReconnectWait(50*time.Millisecond), nats.Timeout(testkit.Patience))
	conn, err := nats.Connect(url, options...)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(conn.Close)
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(testkit.Patience))
	if err != nil {
		tb.Fatal(err)
	}
	return js
}
