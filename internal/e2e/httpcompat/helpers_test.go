package httpcompat

import (
	"context"
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "16") // most tests wait for a timeout, not for a core
	goleak.VerifyTestMain(m)
}

const (
	soon    = 30 * time.Millisecond
	forever = time.Hour // a wait that would fail a test if it were sat out
)

// mode is a way to reach the server.
type mode struct {
	name                      string
	http2, secure, middleware bool
}

var (
	http1      = mode{name: "http1"}
	h2         = mode{name: "h2", http2: true, secure: true}
	http1Modes = []mode{http1, {name: "http1+middleware", middleware: true}, {name: "http1+tls", secure: true}}
	modes      = append([]mode{h2, {name: "h2c", http2: true}, {name: "h2c+middleware", http2: true, middleware: true}}, http1Modes...)
)

func each(t *testing.T, modes []mode, test func(*testing.T, mode)) {
	t.Parallel()
	for _, m := range modes {
		t.Run(m.name, func(t *testing.T) { test(t, m) })
	}
}

func (m mode) protocols() *http.Protocols {
	p := new(http.Protocols)
	p.SetHTTP1(!m.http2)
	p.SetHTTP2(m.http2 && m.secure)
	p.SetUnencryptedHTTP2(m.http2 && !m.secure)
	return p
}

// tlsConfigs hold httptest's certificate, which is valid for 127.0.0.1.
var tlsConfigs = sync.OnceValues(func() (server, client *tls.Config) {
	s := httptest.NewTLSServer(nil)
	defer s.Close()
	return &tls.Config{Certificates: s.TLS.Certificates}, &tls.Config{RootCAs: s.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs}
})

// service is a running app, seen only through what fxhttp exports.
type service struct {
	t      *testing.T
	base   string
	seq    *fxdrain.Sequence
	logs   *observer.ObservedLogs
	client *http.Client
	stop   func() error
}

// start runs a server with probes, whose stop must be clean. configure may be nil.
func start(t *testing.T, m mode, configure func(*fxhttp.Options), options ...fx.Option) *service {
	t.Helper()
	core, logs := observer.New(zap.InfoLevel)
	serverTLS, clientTLS := tlsConfigs()
	if m.middleware {
		options = append(options, provide(-1, wrapWriter))
	}
	s := &service{t: t, logs: logs, base: "http://"}
	var server *fxhttp.Server
	app := fx.New(fx.NopLogger, fx.Supply(zap.New(core)), fxdrain.Module, draintest.Option, fxhealth.Module, fxhttp.Module,
		fx.Options(options...), fx.Populate(&server, &s.seq),
		fx.Decorate(func(o fxhttp.Options) fxhttp.Options {
			if o.UnencryptedHTTP2 = m.http2 && !m.secure; m.secure {
				o.TLSConfig, s.base = serverTLS, "https://"
			}
			if configure != nil {
				configure(&o)
			}
			return o
		}))
	if err := app.Start(context.Background()); err != nil {
		t.Fatal(err)
	}
	s.base += server.Addr().String()
	s.stop = sync.OnceValue(func() error { return app.Stop(context.Background()) })
	s.client = &http.Client{Timeout: testkit.Patience, Transport: &http.Transport{TLSClientConfig: clientTLS.Clone(), Protocols: m.protocols()}}
	t.Cleanup(func() {
		s.client.CloseIdleConnections()
		s.wantClean(s.beginStop()) // so no slot or connection is left
	})
	return s
}

// beginStop returns once readiness has flipped.
func (s *service) beginStop() <-chan error {
	stopped := make(chan error, 1)
	go func() { stopped <- s.stop() }()
	<-s.seq.Draining()
	return stopped
}

func (s *service) wantClean(stopped <-chan error) {
	s.t.Helper()
	if err := testkit.Receive(s.t, stopped); err != nil {
		s.t.Errorf("the stop failed: %v", err)
	}
}

func (s *service) url(path string) string { return s.base + path }

func (s *service) get(path string) reply { return read(s.client.Get(s.url(path))) }

func (s *service) post(path string, body io.Reader) reply {
	return read(s.client.Post(s.url(path), "text/plain", body))
}

// reply is what a client saw.
type reply struct {
	status          int
	header, trailer http.Header
	body            string
	close           bool
	err             error
}

func read(resp *http.Response, err error) reply {
	if err != nil {
		return reply{err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return reply{resp.StatusCode, resp.Header, resp.Trailer, string(body), resp.Close, err}
}

func (r reply) want(t *testing.T, status int, text string) reply {
	t.Helper()
	if r.err != nil || r.status != status || !strings.Contains(r.body, text) {
		t.Errorf("got %d %.200q (error: %v), want %d with %q", r.status, r.body, r.err, status, text)
	}
	return r
}

// use provides middleware, the first outermost.
func use(middleware ...func(http.Handler) http.Handler) fx.Option {
	var options []fx.Option
	for i, wrap := range middleware {
		options = append(options, provide(i, wrap))
	}
	return fx.Options(options...)
}

func provide(order int, wrap func(http.Handler) http.Handler) fx.Option {
	return fx.Provide(fxhttp.AsMiddleware(func() fxhttp.Middleware {
		return fxhttp.Middleware{Name: fmt.Sprint("number ", order), Order: order, Wrap: wrap}
	}))
}

func route(r fxhttp.Route) fx.Option {
	return fx.Provide(fxhttp.AsRoute(func() fxhttp.Route { return r }))
}

func handle(pattern string, h http.HandlerFunc) fx.Option {
	return route(fxhttp.Route{Pattern: pattern, Handler: h})
}

func hello(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") }

func explode(http.ResponseWriter, *http.Request) { panic("boom") }

// hang is a handler that ignores its context until the test ends.
func hang(t *testing.T) http.HandlerFunc {
	return func(http.ResponseWriter, *http.Request) { <-t.Context().Done() }
}
