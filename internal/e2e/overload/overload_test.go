//go:build unix

package overload

import (
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

var (
	shed     = load.Status(http.StatusServiceUnavailable)
	timedOut = load.Status(http.StatusGatewayTimeout)
)

type service struct {
	*testkit.Process
	t    *testing.T
	addr string
}

func start(t *testing.T, bin string, env ...string) service {
	p := testkit.Start(t, bin, append(env, "HTTP_ADDR=127.0.0.1:0", "HTTP_UNENCRYPTED_HTTP2=true",
		"DRAIN_DELAY=300ms", "HTTP_QUIET_PERIOD=0s")...)
	return service{p, t, strings.TrimPrefix(p.Await("address: "), "address: ")}
}

func (s service) load(cfg load.Config) *load.Run {
	s.t.Helper()
	cfg.Addr = s.addr
	run, err := load.Start(s.t.Context(), cfg)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { run.Stop() })
	return run
}

func (s service) servesAll(cfg load.Config) {
	s.t.Helper()
	if result := s.load(cfg).Wait(); result.OK != cfg.MaxRequests {
		s.t.Errorf("%s: %v", cfg.Path, result)
	}
}

func TestOverload(t *testing.T) {
	bin := testkit.Build(t, "./testdata/service")

	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run("SIGTERM under overload exits 0 on "+name, func(t *testing.T) {
			s := start(t, bin)
			s.load(load.Config{Path: "/pooled", MaxRequests: 20, HTTP2: http2}).Wait() // shows its usual latency
			// The backend needs a second for one request from each client, and has a quarter of that.
			run := s.load(load.Config{Path: "/pooled", Clients: 100, Think: 50 * time.Millisecond, Jitter: 50 * time.Millisecond, HTTP2: http2})
			testkit.Until(t, "requests are shed", func() bool { return run.Result().Failures[shed] > 0 })
			served := run.Result().OK
			testkit.Until(t, "others are served meanwhile", func() bool { return run.Result().OK > served+50 })
			s.servesAll(load.Config{Path: "/plain", MaxRequests: 20, HTTP2: http2})
			s.servesAll(load.Config{Path: "/health/live", MaxRequests: 20, HTTP2: http2})

			run.Unroute() // clients keep the connections that they have
			s.Signal(syscall.SIGTERM)
			if code := s.Wait(); code != 0 {
				t.Errorf("exit code %d", code)
			}
			if result := run.Wait(); result.Failed > result.Failures[shed]+result.Failures[timedOut] {
				t.Errorf("a request got no answer: %v", result)
			}
		})
	}

	t.Run("a shortage of CPU is shed on HTTP2", func(t *testing.T) { testCPUShortage(t, bin) })

	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run("nothing is shed on "+name, func(t *testing.T) { testHealthy(t, bin, http2) })
	}
}

// testCPUShortage takes the requests served as its clock, so that the load and the
// bound on a wait mean the same whatever share of a core the service gets.
func testCPUShortage(t *testing.T, bin string) {
	const longestWait = 250 // requests served meanwhile, which is a second on a whole core
	const fewestWaiting, mostWaiting = 4, 1000

	s := start(t, bin, "GOMAXPROCS=1")
	// As a proxy does, the client puts all that it can on one connection.
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	defer transport.CloseIdleConnections()
	client := &http.Client{Transport: transport, Timeout: testkit.Patience}

	var clock, waiting atomic.Int64
	var served, refused atomic.Int64 // since a request last waited too long
	var wg sync.WaitGroup
	defer wg.Wait()
	send := func() {
		waiting.Add(1)
		wg.Go(func() {
			defer waiting.Add(-1)
			began := clock.Load()
			resp, err := client.Get("http://" + s.addr + "/compute")
			if err != nil {
				t.Error(err)
				return
			}
			defer resp.Body.Close()
			switch resp.StatusCode {
			case http.StatusOK:
				clock.Add(1)
				served.Add(1)
			case http.StatusServiceUnavailable:
				refused.Add(1)
			default:
				t.Error(resp.Status)
			}
			if clock.Load()-began > longestWait {
				served.Store(0)
				refused.Store(0)
			}
		})
	}
	var due int64
	testkit.Until(t, "hundreds are served and hundreds refused, with none left waiting", func() bool {
		for ; due < 2*clock.Load(); due++ { // twice the capacity
			if waiting.Load() < mostWaiting {
				send()
			}
		}
		for range fewestWaiting - waiting.Load() { // or the clock would stop
			send()
		}
		return t.Failed() || served.Load() > 600 && refused.Load() > 600
	})
	s.Await("requests are queueing for the CPU")
}

func testHealthy(t *testing.T, bin string, http2 bool) {
	steady := load.Config{Path: "/plain", Clients: 8, Think: 5 * time.Millisecond, Jitter: 10 * time.Millisecond, MaxRequests: 1000, HTTP2: http2}
	t.Run("a quiet service", func(t *testing.T) {
		start(t, bin).servesAll(load.Config{Path: "/plain", Think: 30 * time.Millisecond, MaxRequests: 40, HTTP2: http2})
	})
	t.Run("steady traffic", func(t *testing.T) { start(t, bin).servesAll(steady) })
	t.Run("a burst", func(t *testing.T) {
		start(t, bin, "GOMAXPROCS=1").servesAll(load.Config{Path: "/plain", Clients: 300, MaxRequests: 300, HTTP2: http2})
	})
	t.Run("a CPU quota below the host's cores", func(t *testing.T) {
		s := start(t, bin, "GOMAXPROCS=1")
		run := s.load(steady)
		// A quota freezes the process for the rest of each period of 100 ms.
		testkit.Until(t, "the requests have ended", func() bool {
			s.Signal(syscall.SIGSTOP)
			time.Sleep(50 * time.Millisecond)
			s.Signal(syscall.SIGCONT)
			time.Sleep(45 * time.Millisecond)
			return run.Result().OK+run.Result().Failed == steady.MaxRequests
		})
		if result := run.Wait(); result.Failed > 0 {
			t.Error(result)
		}
	})
}
