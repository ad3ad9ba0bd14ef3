package load_test

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/fxgrace/fxgrace/internal/load"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func serve(t *testing.T, h http.HandlerFunc) *httptest.Server {
	srv := httptest.NewUnstartedServer(h)
	srv.Config.Protocols = new(http.Protocols)
	srv.Config.Protocols.SetHTTP1(true)
	srv.Config.Protocols.SetUnencryptedHTTP2(true)
	srv.Start()
	t.Cleanup(srv.Close)
	return srv
}

func start(t *testing.T, srv *httptest.Server, cfg load.Config) *load.Run {
	t.Helper()
	cfg.Addr = srv.Listener.Addr().String()
	run, err := load.Start(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { run.Stop() })
	return run
}

func overBothProtocols(t *testing.T, test func(t *testing.T, http2 bool)) {
	t.Parallel()
	t.Run("HTTP/1.1", func(t *testing.T) { test(t, false) })
	t.Run("HTTP/2", func(t *testing.T) { test(t, true) })
}

func TestEachRequestArrivesOnceAsConfigured(t *testing.T) {
	overBothProtocols(t, func(t *testing.T, http2 bool) {
		srv := serve(t, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			w.WriteHeader(http.StatusEarlyHints)
			w.WriteHeader(http.StatusAccepted)
			fmt.Fprint(w, r.ProtoMajor == 2, " ", r.Method, " ", r.Host, r.URL, " ", r.Header.Get("X-Key"), " ", string(body))
		})
		var seen sync.Map
		res := start(t, srv, load.Config{
			HTTP2: http2, Clients: 4, MaxRequests: 100, Jitter: time.Millisecond,
			Method: "POST", Path: "/orders?a=b", Header: http.Header{"X-Key": {"k"}, "Host": {"shop"}},
			Body: func(n int) []byte { return []byte(strconv.Itoa(n)) },
			OnResponse: func(r load.Response) {
				_, again := seen.LoadOrStore(r.N, true)
				if want := fmt.Sprint(http2, " POST shop/orders?a=b k ", r.N); again || r.Status != http.StatusAccepted || string(r.Body) != want {
					t.Errorf("got %d %q (repeated: %t), want 202 %q", r.Status, r.Body, again, want)
				}
			},
		}).Wait()
		if res.OK != 100 || res.Failed != 0 || res.Connections > 4 || !res.Capped {
			t.Errorf("got %v, capped %t", res, res.Capped)
		}
	})
}

func TestFailuresAreCountedByKindAndNeverRetried(t *testing.T) {
	t.Parallel()
	abort := func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }
	fine := func(http.ResponseWriter, *http.Request) {}
	half := func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		abort(w, r)
	}
	for name, c := range map[string]struct {
		http2 bool
		steps []http.HandlerFunc
		want  load.Kind
	}{
		"new connection":  {false, []http.HandlerFunc{abort, fine}, load.Dropped},
		"used connection": {false, []http.HandlerFunc{fine, abort, fine}, load.KeepAlive},
		"half a body":     {false, []http.HandlerFunc{half, fine}, load.Truncated},
		"status":          {false, []http.HandlerFunc{http.NotFound, fine}, load.Status(404)},
		"reset stream":    {true, []http.HandlerFunc{fine, abort, fine}, load.Dropped},
		"half a stream":   {true, []http.HandlerFunc{half, fine}, load.Truncated},
	} {
		t.Run(name, func(t *testing.T) {
			var calls atomic.Int64
			srv := serve(t, func(w http.ResponseWriter, r *http.Request) { c.steps[calls.Add(1)-1](w, r) })
			res := start(t, srv, load.Config{HTTP2: c.http2, MaxRequests: len(c.steps)}).Wait()
			if !maps.Equal(res.Failures, map[load.Kind]int{c.want: 1}) || res.OK != len(c.steps)-1 || int(calls.Load()) != len(c.steps) {
				t.Errorf("got %v after %d calls, want one %s", res, calls.Load(), c.want)
			}
		})
	}
}

func TestRefusedAndTimedOut(t *testing.T) {
	overBothProtocols(t, func(t *testing.T, http2 bool) {
		srv := serve(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
		if res := start(t, srv, load.Config{HTTP2: http2, MaxRequests: 1, Timeout: 50 * time.Millisecond}).Wait(); res.Failures[load.TimedOut] != 1 {
			t.Errorf("got %v, want a timeout", res)
		}
		srv.Close()
		if res := start(t, srv, load.Config{HTTP2: http2, MaxRequests: 3}).Wait(); res.Failures[load.Refused] != 3 {
			t.Errorf("got %v, want three refusals", res)
		}
	})
}

func TestAnIdleSocketIsNotWatched(t *testing.T) {
	t.Parallel()
	srv := serve(t, func(http.ResponseWriter, *http.Request) {})
	res := start(t, srv, load.Config{MaxRequests: 2, Think: 20 * time.Millisecond, OnResponse: func(load.Response) { srv.CloseClientConnections() }}).Wait()
	if res.OK != 1 || res.Failures[load.KeepAlive] != 1 {
		t.Errorf("got %v, want the second request to fail", res)
	}
}

func TestAfterUnrouteConnectionsLastUntilTheServerEndsThem(t *testing.T) {
	overBothProtocols(t, func(t *testing.T, http2 bool) {
		var closing atomic.Bool
		srv := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			if closing.Load() {
				w.Header().Set("Connection", "close")
			}
		})
		run := start(t, srv, load.Config{HTTP2: http2, Clients: 4, RoundTrip: time.Millisecond, Trickle: time.Millisecond})
		testkit.Until(t, "new connections trickle in", func() bool { return run.Result().Connections > 10 })
		run.Unroute()
		before := run.Result()
		testkit.Until(t, "old connections carry more", func() bool { return run.Result().OK > before.OK+20 })
		closing.Store(true)
		// On HTTP/2 that header is a final GOAWAY, which refuses the streams that cross it.
		if res := run.Wait(); res.Failed != res.Failures[load.RefusedStream] || res.Capped || res.Connections != before.Connections {
			t.Errorf("got %v, capped %t, after %v", res, res.Capped, before)
		}
	})
}

func TestPausesAndMaxDurationLimitTheRate(t *testing.T) {
	t.Parallel()
	srv := serve(t, func(http.ResponseWriter, *http.Request) {})
	for _, cfg := range []load.Config{{Think: 50 * time.Millisecond}, {RoundTrip: 100 * time.Millisecond}} {
		cfg.MaxDuration = 200 * time.Millisecond
		if res := start(t, srv, cfg).Wait(); res.OK > 5 || !res.Capped {
			t.Errorf("%+v: got %v, capped %t", cfg, res, res.Capped)
		}
	}
}

func TestRampHoldsBackLaterClients(t *testing.T) {
	t.Parallel()
	run := start(t, serve(t, func(http.ResponseWriter, *http.Request) {}), load.Config{Clients: 2, Ramp: time.Hour})
	testkit.Until(t, "the first client is busy", func() bool { return run.Result().OK > 100 })
	if res := run.Stop(); res.Connections != 1 {
		t.Errorf("got %v, want one connection", res)
	}
}

func TestCancellingAbandonsRequestsUncounted(t *testing.T) {
	overBothProtocols(t, func(t *testing.T, http2 bool) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		srv := serve(t, func(_ http.ResponseWriter, r *http.Request) {
			cancel()
			<-r.Context().Done()
		})
		run, err := load.Start(ctx, load.Config{Addr: srv.Listener.Addr().String(), HTTP2: http2})
		if err != nil {
			t.Fatal(err)
		}
		if res := run.Wait(); res.OK+res.Failed != 0 {
			t.Errorf("got %v", res)
		}
	})
}

func TestOnlyLoopbackIsAccepted(t *testing.T) {
	t.Parallel()
	// With a context that has ended, not even a broken guard could dial.
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	addr := serve(t, http.NotFound).Listener.Addr().String()
	_, port, _ := net.SplitHostPort(addr)
	for _, c := range []struct {
		cfg  load.Config
		want string
	}{
		{load.Config{Addr: "0.0.0.0:" + port}, "loopback"},
		{load.Config{Addr: "localhost:" + port}, "loopback"},
		{load.Config{Addr: ":" + port}, "loopback"},
		{load.Config{Addr: addr, Path: "@" + addr}, "start with /"},
		{load.Config{Addr: addr, StreamPath: "@" + addr}, "start with /"},
		{load.Config{Addr: addr, Clients: -1}, "negative"},
	} {
		if _, err := load.Start(ctx, c.cfg); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v, want %q", c.cfg, err, c.want)
		}
	}
}
