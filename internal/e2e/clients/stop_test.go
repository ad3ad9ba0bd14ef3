//go:build unix

package clients

import (
	"context"
	"os"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/fxgrace/fxgrace/internal/load/foreign"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// Each client keeps one connection through two deploys. No step waits for a time, so a slow machine changes nothing.
func TestAClientIsSentAwayOnlyAfterTheDelay(t *testing.T) {
	program := testkit.Build(t, "./testdata/service")
	for _, client := range []foreign.Client{foreign.Node, foreign.GRPCJS, foreign.Java} {
		t.Run(client.Name, func(t *testing.T) {
			t.Parallel()
			skipIfMissing(t, client)
			dir := t.TempDir()
			cert, err := foreign.NewCertificate(dir)
			must(t, err)
			path, announcement := "/orders", "http at "
			if client.GRPC {
				path, announcement = "/shop.Orders/Place", "grpc at "
			}
			start := func(delay string) (service *testkit.Process, addr string) {
				// The idle grace would fail the test if it were sat out.
				service = testkit.Start(t, program, append(cert.Env(), "HTTP_ADDR=127.0.0.1:0", "GRPC_ADDR=127.0.0.1:0",
					"DRAIN_DELAY="+delay, "DRAIN_TIMEOUT=10h", "HTTP_IDLE_GRACE=1h")...)
				return service, strings.TrimPrefix(service.Await(announcement), announcement)
			}
			first, firstAddr := start("100ms")
			second, secondAddr := start("1h")

			relay, err := foreign.NewRelay(firstAddr)
			must(t, err)
			defer relay.Close()
			caller, err := client.Start(dir, relay, path, cert, foreign.Shape{Connections: 1, Callers: 1, Timeout: testkit.Patience})
			must(t, err)
			defer caller.Close()
			call := func(when string, requests int) {
				t.Helper()
				ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
				defer cancel()
				must(t, caller.Call(ctx, requests))
				must(t, caller.Pause(ctx))
				if res := caller.Result(); res.Failed > 0 || relay.Opened() != 1 {
					t.Fatalf("%s: got %+v and %d connections to the instance, want no failure and one connection", when, res, relay.Opened())
				}
			}
			call("before any stop", 1)

			// The client takes its GOAWAY between requests, and goes to the next instance.
			relay.Route(secondAddr)
			first.Signal(syscall.SIGTERM)
			if code := first.Wait(); code != 0 {
				t.Errorf("exit code %d", code)
			}
			call("after the first stop", 1)

			// Routing still points here, so a GOAWAY would show as a second connection.
			second.Signal(syscall.SIGTERM)
			second.Await("the stop has begun")
			call("during the delay", 30)
		})
	}
}

func skipIfMissing(t *testing.T, client foreign.Client) {
	t.Helper()
	t.Log("NODE_PATH is", os.Getenv("NODE_PATH")) // reading it here also tells go test's cache that it matters
	version, err := client.Version(t.Context())
	switch {
	case err == nil:
		t.Log("version", version)
	case os.Getenv("CI") != "":
		t.Fatal(err)
	default:
		t.Skip(err)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
