package fxhttp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/load"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// forever is a wait that would fail a test if it were sat out.
const forever = time.Hour

func delay(d time.Duration) fx.Option {
	return budget(fxdrain.Options{Timeout: 10 * forever, Delay: d})
}

func waits(quiet, idle time.Duration) func(*fxhttp.Options) {
	return func(o *fxhttp.Options) { o.QuietPeriod, o.IdleGrace = quiet, idle }
}

// beginStopUntilHurried begins a stop that stays in its delay until hurry is called.
func (s *service) beginStopUntilHurried() (hurry func()) {
	ctx, cancel := context.WithCancel(context.Background())
	go func() { _ = s.app.Stop(ctx) }() // it is cut short
	<-s.seq.Draining()
	return func() {
		cancel()
		testkit.Until(s.t, "the stop has ended", func() bool { _, ended := s.seq.Report(); return ended })
	}
}

func TestARunningRequestFinishes(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		g := newGate(t)
		s := start(t, m, nil, route(fxhttp.Route{Pattern: "/", Handler: g}))
		running := s.getLater("/")
		ctx := testkit.Receive(t, g.entered)
		stopped := s.beginStop()
		testkit.Receive(t, s.ListenerClosed())
		if ctx.Err() != nil {
			t.Errorf("the stop cancelled the request: %v", ctx.Err())
		}
		g.open()
		if got := testkit.Receive(t, running).want(t, 200, "hello"); !m.http2 && !got.close {
			t.Error("the response did not retire its connection")
		}
		s.wantClean(stopped)
		if report, _ := s.seq.Report(); report.Tallies["requests"] != (fxdrain.Tally{Finished: 1}) {
			t.Errorf("the report counts %+v", report.Tallies["requests"])
		}
	})
}

func TestEveryResponseOfADrainRetiresItsConnection(t *testing.T) {
	each(t, http1Modes, func(t *testing.T, m mode) {
		g := newGate(t)
		s := start(t, m, waits(0, forever), delay(soon), route(fxhttp.Route{Pattern: "/slow", Handler: g}),
			handle("/hello", hello), handle("/crash", explode), handle("/silent", func(http.ResponseWriter, *http.Request) {}))
		statuses := map[string]int{"/hello": 200, "/silent": 200, "/nowhere": 404, "/crash": 500, "/health/live": 200, "/health/ready": 503}
		idle := map[string]*socket{}
		for path := range statuses {
			if idle[path] = s.dial(); idle[path].send("GET /hello").reply().want(t, 200, "hello").close {
				t.Error("a connection was retired before the stop")
			}
		}
		running := s.dial().send("GET /slow")
		testkit.Receive(t, g.entered)

		stopped := s.beginStop()
		testkit.Receive(t, s.ListenerClosed())
		if g.open(); !running.reply().want(t, 200, "hello").close {
			t.Error("a request from before the stop kept its connection")
		}
		for path, c := range idle {
			if !c.send("GET "+path).reply().want(t, statuses[path], "").close {
				t.Errorf("%s kept its connection", path)
			}
		}
		s.wantClean(stopped) // with no connection left, the grace is not sat out
	})
}

func TestIdleAndSilentConnectionsDoNotHoldUpTheStop(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		for name, tc := range map[string]struct{ delay, wait time.Duration }{"no delay": {0, forever}, "grace": {soon, soon}} {
			t.Run(name, func(t *testing.T) {
				s := start(t, m, func(o *fxhttp.Options) { waits(tc.wait, tc.wait)(o); o.ReadHeaderTimeout, o.ReadTimeout = -1, -1 },
					delay(tc.delay), handle("/", hello))
				s.get("/").want(t, 200, "hello")
				s.dial()
				testkit.Until(t, "both are accepted", func() bool { return s.Connections() == 2 })
				s.wantClean(s.beginStop())
			})
		}
	})
}

func TestProbesDoNotKeepTheListenerOpen(t *testing.T) {
	t.Parallel()
	s := start(t, http1, waits(enough, 0), delay(soon))
	run := startLoad(t, load.Config{Addr: s.Addr().String(), Path: "/health/live", Think: soon})
	stopped := s.beginStop()
	testkit.Receive(t, s.ListenerClosed())
	run.Stop()
	s.wantClean(stopped)
}

func TestAConnectionThatHasYetToAskKeepsTheListenerOpenForAWhile(t *testing.T) {
	each(t, []mode{http1}, inVirtualTime(func(t *testing.T, m mode) {
		const quiet = 4 * enough
		s := start(t, m, waits(quiet, 0), delay(soon))
		stopped := s.beginStop()
		time.Sleep(10 * soon) // or the quiet period would end at the same time anyway
		dialled := time.Now()
		s.dial()
		if testkit.Receive(t, s.ListenerClosed()); time.Since(dialled) < quiet {
			t.Error("the listener closed while a first request could be on its way")
		}
		s.wantClean(stopped)
	}))
}

// laggingListener accepts only once the stop has begun, and then slowly.
type laggingListener struct {
	*net.TCPListener
	stopping chan struct{}
}

func (l laggingListener) Accept() (net.Conn, error) {
	<-l.stopping
	time.Sleep(soon)
	return l.TCPListener.Accept()
}

func TestTheBacklogIsServedBeforeTheListenerCloses(t *testing.T) {
	needKernelQueues(t)
	t.Parallel()
	l := laggingListener{listen(t).(*net.TCPListener), make(chan struct{})}
	s := start(t, http1, func(o *fxhttp.Options) { waits(0, forever)(o); o.Listener = l }, delay(soon), handle("/", hello))
	waiting := []*socket{s.dial().send("GET /"), s.dial().send("GET /"), s.dial().send("GET /")}
	stopped := s.beginStop()
	close(l.stopping)
	for _, c := range waiting {
		c.reply().want(t, 200, "hello")
	}
	s.wantClean(stopped)
}

func TestEndlessRoutingDoesNotFailTheStop(t *testing.T) {
	each(t, []mode{http1}, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, waits(forever, forever), budget(fxdrain.Options{Timeout: 5 * time.Second, Delay: soon}), handle("/", hello))
		s.dial().send("GET /").reply().want(t, 200, "hello")
		s.wantClean(s.beginStop())
	}))
}

func TestTheWorkDeadline(t *testing.T) {
	eachAlone(t, modes, inVirtualTime(func(t *testing.T, m mode) {
		deaf, entered, causes := newGate(t), make(chan bool, 3), make(chan error, 3)
		heed := func(r *http.Request) {
			entered <- true
			<-r.Context().Done()
			causes <- context.Cause(r.Context())
		}
		s := start(t, m, nil, budget(fxdrain.Options{Timeout: 10*time.Second + 10*soon, Reserve: 10 * time.Second}),
			route(fxhttp.Route{Pattern: "/deaf", Handler: deaf}),
			handle("/silent", func(_ http.ResponseWriter, r *http.Request) { heed(r) }),
			handle("/halfway", func(w http.ResponseWriter, r *http.Request) { hello(w, r); heed(r) }),
			route(fxhttp.Route{Pattern: "/error", Handler: fxhttp.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) error {
				heed(r)
				return r.Context().Err()
			})}))
		hung, silent, halfway, failed := s.getLater("/deaf"), s.getLater("/silent"), s.getLater("/halfway"), s.getLater("/error")
		testkit.Receive(t, deaf.entered)
		for range 3 {
			testkit.Receive(t, entered)
		}

		err := testkit.Receive(t, s.beginStop())
		wantText(t, err, "/deaf (1), /error (1), /halfway (1), /silent (1)")
		const abandoned = "abandoned the requests that were still running"
		testkit.Until(t, "the stacks are logged", func() bool { return s.logs.FilterMessage(abandoned).Len() == 1 })
		logged := s.logs.FilterMessage(abandoned).All()[0].ContextMap()
		wantText(t, logged["routes"], "/deaf (1)")
		wantText(t, logged["stacks"], "(*gate).ServeHTTP", "helpers_test.go:")
		for range 3 {
			if cause := testkit.Receive(t, causes); !errors.Is(cause, fxdrain.ErrDeadline) {
				t.Errorf("a handler's context ended with %v", cause)
			}
		}
		testkit.Receive(t, silent).want(t, 503, "shutting_down")
		testkit.Receive(t, failed).want(t, 503, "shutting_down")
		testkit.Receive(t, halfway).wantCut(t)
		if got := testkit.Receive(t, hung); got.err == nil {
			t.Errorf("the hung request got %+v", got)
		}
		if report, _ := s.seq.Report(); report.Tallies["requests"] != (fxdrain.Tally{Abandoned: 4}) {
			t.Errorf("the report counts %+v", report.Tallies["requests"])
		}
	}))
}

func TestTheWorkDeadlineNamesStuckMiddleware(t *testing.T) {
	eachAlone(t, []mode{http1}, inVirtualTime(func(t *testing.T, m mode) {
		short := budget(fxdrain.Options{Timeout: 10*time.Second + soon, Reserve: 10 * time.Second})
		g := newGate(t)
		s := start(t, m, nil, use(func(http.Handler) http.Handler { return g }), short)
		s.getLater("/")
		testkit.Receive(t, g.entered)
		wantText(t, testkit.Receive(t, s.beginStop()), "(middleware) (1)")
	}))
}

func startLoad(t *testing.T, cfg load.Config) *load.Run {
	t.Helper()
	run, err := load.Start(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	testkit.Until(t, "the load runs", func() bool { return run.Result().OK >= max(cfg.Clients, 1) })
	return run
}

func TestNoRequestFailsAcrossAStop(t *testing.T) {
	t.Parallel()
	rounds := 1
	if testkit.Soak() {
		rounds = 5
	}
	_, roots := certificate()
	for name, tc := range map[string]struct {
		load       load.Config
		mode       mode
		delay, lag time.Duration
	}{
		"busy clients":       {load.Config{Clients: 10, Think: 10 * time.Millisecond}, http1, 2 * time.Second, 500 * time.Millisecond},
		"with middleware":    {load.Config{Clients: 10, Think: 10 * time.Millisecond}, http1Wrapped, 2 * time.Second, 500 * time.Millisecond},
		"over TLS":           {load.Config{Clients: 10, Think: 10 * time.Millisecond, TLS: &tls.Config{RootCAs: roots}}, mode{secure: true}, 2 * time.Second, 500 * time.Millisecond},
		"pauses of up to 3s": {load.Config{Clients: 50, Jitter: 3 * time.Second}, http1, time.Second, 0},
		"routing that lags":  {load.Config{Clients: 10, Think: 20 * time.Millisecond}, http1, time.Second, 1500 * time.Millisecond},
		"HTTP/2":             {load.Config{Clients: 12, Think: 10 * time.Millisecond, HTTP2: true}, mode{http2: true}, 2 * time.Second, 500 * time.Millisecond},
		"HTTP/2 over TLS":    {load.Config{Clients: 12, Think: 10 * time.Millisecond, HTTP2: true, TLS: &tls.Config{RootCAs: roots}}, overTLS, 2 * time.Second, 500 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for round := range rounds {
				s := start(t, tc.mode, nil, delay(tc.delay), handle("POST /", measure))
				cfg := tc.load
				cfg.Addr, cfg.Method, cfg.Seed, cfg.RoundTrip = s.Addr().String(), http.MethodPost, uint64(round), 2*time.Millisecond
				cfg.Body = func(int) []byte { return []byte("{}") }
				run := startLoad(t, cfg)
				stopped := s.beginStop()
				before := run.Result().OK
				time.Sleep(tc.lag)
				run.Unroute()
				result := run.Wait()
				if s.wantClean(stopped); result.Failed > 0 || result.OK == before {
					t.Errorf("%d requests succeeded before the stop, and in all: %v", before, result)
				}
			}
		})
	}
}
