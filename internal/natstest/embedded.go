package natstest

import (
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/fxgrace/fxgrace/internal/testkit"
)

// embedded is a server that runs inside the test.
type embedded struct {
	tb         testing.TB
	configFile string
	configure  []func(*server.Options)
	server     *server.Server
}

func startEmbedded(tb testing.TB, configFile string, configure []func(*server.Options)) *embedded {
	tb.Helper()
	e := &embedded{tb: tb, configFile: configFile, configure: configure}
	var err error
	if e.server, err = server.NewServer(e.options()); err != nil {
		tb.Fatal(err)
	}
	e.server.Start()
	if !e.server.ReadyForConnections(testkit.Patience) {
		tb.Fatal("the NATS server did not start")
	}
	return e
}

func (e *embedded) options() *server.Options {
	e.tb.Helper()
	options, err := server.ProcessConfigFile(e.configFile)
	if err != nil {
		e.tb.Fatal(err)
	}
	options.NoLog, options.NoSigs = true, true
	options.LameDuckDuration = options.LameDuckGracePeriod + time.Second // a file may not set less than 30s
	for _, apply := range e.configure {
		apply(options)
	}
	return options
}

func (e *embedded) addrs() (clients, routes, monitor string) {
	return e.server.Addr().String(), e.server.ClusterAddr().String(), e.server.MonitorAddr().String()
}

func (e *embedded) reload() {
	e.tb.Helper()
	if err := e.server.ReloadOptions(e.options()); err != nil {
		e.tb.Fatal(err)
	}
}

func (e *embedded) lameDuck() { go e.server.LameDuckShutdown() }
func (e *embedded) wait()     { e.server.WaitForShutdown() }

func (e *embedded) stop() {
	// A stream that is made during the shutdown leaks goroutines. In a cluster
	// a call can wait for ever, so this wait is short.
	for deadline := time.Now().Add(time.Second); e.answering() && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	e.crash()
}

// answering says whether a call of the JetStream API is in progress.
func (e *embedded) answering() bool {
	info, err := e.server.Jsz(nil)
	return err == nil && info.API.Inflight > 0
}

func (e *embedded) crash() {
	e.server.Shutdown()
	e.server.WaitForShutdown()
}
