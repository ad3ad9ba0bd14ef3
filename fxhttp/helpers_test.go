package fxhttp_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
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
	"github.com/fxgrace/fxgrace/fxhttp/internal/conns"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "24") // most tests wait for a timeout, not for a core
	goleak.VerifyTestMain(m)
}

// certificate is httptest's, which is valid for 127.0.0.1.
var certificate = sync.OnceValues(func() (tls.Certificate, *x509.CertPool) {
	s := httptest.NewTLSServer(nil)
	defer s.Close()
	roots := x509.NewCertPool()
	roots.AddCert(s.Certificate())
	return s.TLS.Certificates[0], roots
})

// mode is a way to reach the server. HTTP/2 gives a handler its own goroutine.
// Thin middleware passes the writer on as it is.
type mode struct {
	name                            string
	http2, secure, middleware, thin bool
	virtual                         bool // see inVirtualTime
}

var (
	http1        = mode{name: "http1"}
	http1Wrapped = mode{name: "http1+middleware", middleware: true}
	http1Modes   = []mode{http1, http1Wrapped, {name: "http1+thin", thin: true}, {name: "http1+tls", secure: true}}
	modes        = append([]mode{
		{name: "h2", http2: true, secure: true},
		{name: "h2c", http2: true},
		{name: "h2c+middleware", http2: true, middleware: true},
	}, http1Modes...)
)

func each(t *testing.T, modes []mode, test func(*testing.T, mode)) {
	t.Parallel()
	eachAlone(t, modes, test)
}

// eachAlone is for a test that keeps the cores busy, and would starve those that time something.
// It is also for one that reaches the work deadline: the stop then pauses the process to read
// every goroutine's stack, and has only two seconds in all.
func eachAlone(t *testing.T, modes []mode, test func(*testing.T, mode)) {
	for _, m := range modes {
		t.Run(m.name, func(t *testing.T) {
			t.Parallel()
			test(t, m)
		})
	}
}

func (m mode) url(addr net.Addr) string {
	if m.secure {
		return "https://" + addr.String()
	}
	return "http://" + addr.String()
}

func (m mode) client(t *testing.T) *http.Client {
	_, roots := certificate()
	tr := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, Protocols: new(http.Protocols),
		MaxIdleConnsPerHost: 100, ExpectContinueTimeout: testkit.Patience}
	tr.Protocols.SetHTTP1(!m.http2)
	tr.Protocols.SetHTTP2(m.http2 && m.secure)
	tr.Protocols.SetUnencryptedHTTP2(m.http2 && !m.secure)
	t.Cleanup(tr.CloseIdleConnections)
	return &http.Client{Transport: tr, Timeout: testkit.Patience,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

// service is a running app.
type service struct {
	*fxhttp.Server
	t       *testing.T
	mode    mode
	app     *fx.App
	seq     *fxdrain.Sequence
	logs    *observer.ObservedLogs
	client  *http.Client
	memory  *memoryListener // nil in real time
	stopErr func() error
}

func route(r fxhttp.Route) fx.Option {
	return fx.Provide(fxhttp.AsRoute(func() fxhttp.Route { return r }))
}

func handle(pattern string, h http.HandlerFunc) fx.Option {
	return route(fxhttp.Route{Pattern: pattern, Handler: h})
}

func hello(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") }

func budget(o fxdrain.Options) fx.Option { return fx.Replace(o) }

func newApp(options ...fx.Option) (*fx.App, *observer.ObservedLogs) {
	core, logs := observer.New(zap.InfoLevel)
	return fx.New(fx.NopLogger, fx.Supply(zap.New(core)), fxdrain.Module, draintest.Option, fx.Options(options...)), logs
}

// start runs a server with probes. configure may be nil.
func start(t *testing.T, m mode, configure func(*fxhttp.Options), options ...fx.Option) *service {
	t.Helper()
	s := &service{t: t, mode: m}
	if m.middleware {
		options = append(options, provide(fxhttp.Middleware{Name: "wrapping", Order: -1000, Wrap: wrapWriter}))
	}
	if m.thin {
		options = append(options, provide(fxhttp.Middleware{Name: "thin", Order: -1000, Wrap: func(next http.Handler) http.Handler { return next }}))
	}
	s.app, s.logs = newApp(fxhealth.Module, fxhttp.Module, fx.Options(options...), fx.Populate(&s.Server, &s.seq),
		fx.Decorate(func(o fxhttp.Options) fxhttp.Options {
			o.UnencryptedHTTP2 = m.http2 && !m.secure
			if cert, _ := certificate(); m.secure {
				o.TLSConfig = &tls.Config{Certificates: []tls.Certificate{cert}}
			}
			if m.virtual {
				s.memory = newMemoryListener()
				o.Listener = s.memory
			}
			if configure != nil {
				configure(&o)
			}
			return o
		}))
	if err := s.app.Start(context.Background()); err != nil {
		t.Fatal(err)
	}
	s.stopErr = sync.OnceValue(func() error { return s.app.Stop(context.Background()) })
	t.Cleanup(func() {
		_ = s.stopErr() // a test that cares has looked
		s.awaitRest()
		testkit.Until(t, "every connection is closed", func() bool { return s.Connections() == 0 })
	})
	if s.client = m.client(t); m.virtual {
		s.client.Transport.(*http.Transport).DialContext = s.memory.dial
	}
	return s
}

// otherClient is like s.client, with connections of its own.
func (s *service) otherClient() *http.Client {
	return &http.Client{Transport: s.client.Transport.(*http.Transport).Clone()}
}

func (s *service) awaitRest() {
	s.t.Helper()
	testkit.Until(s.t, "every slot is free", func() bool { return s.Held() == 0 })
}

// beginStop returns once readiness has flipped.
func (s *service) beginStop() <-chan error {
	stopped := make(chan error, 1)
	go func() { stopped <- s.stopErr() }()
	<-s.seq.Draining()
	return stopped
}

func (s *service) wantClean(stopped <-chan error) {
	s.t.Helper()
	if err := testkit.Receive(s.t, stopped); err != nil {
		s.t.Errorf("the stop failed: %v", err)
	}
}

// awaitLog returns the fields of the only record with this message.
func (s *service) awaitLog(message string) map[string]any {
	s.t.Helper()
	testkit.Until(s.t, "the log says "+message, func() bool { return s.logs.FilterMessage(message).Len() > 0 })
	s.awaitRest()
	records := s.logs.FilterMessage(message).All()
	if len(records) != 1 {
		s.t.Errorf("%q was logged %d times", message, len(records))
	}
	return records[0].ContextMap()
}

func (s *service) wantNoErrorLogged() {
	s.t.Helper()
	s.awaitRest()
	if records := s.logs.FilterLevelExact(zap.ErrorLevel).All(); len(records) > 0 {
		s.t.Errorf("logged %v", records)
	}
}

// reply is what a client saw. err is from sending the request or reading the body.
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

func (r reply) wantCut(t *testing.T) {
	t.Helper()
	if r.status != http.StatusOK || r.err == nil || strings.Contains(r.err.Error(), "Client.Timeout") {
		t.Errorf("got %d %.200q (error: %v), want a 200 that breaks off", r.status, r.body, r.err)
	}
}

func (s *service) url(path string) string { return s.mode.url(s.Addr()) + path }

func (s *service) get(path string) reply { return read(s.client.Get(s.url(path))) }

func (s *service) post(path string, body io.Reader) reply {
	return read(s.client.Post(s.url(path), "text/plain", body))
}

func (s *service) getLater(path string) <-chan reply {
	got := make(chan reply, 1)
	go func() { got <- s.get(path) }()
	return got
}

// socket is an HTTP/1.1 client that does only what it is told.
type socket struct {
	net.Conn
	t *testing.T
	r *bufio.Reader
}

// connect returns a connection with no TLS yet.
func (s *service) connect() net.Conn {
	s.t.Helper()
	dial := new(net.Dialer).DialContext
	if s.mode.virtual {
		dial = s.memory.dial
	}
	c, err := dial(context.Background(), "tcp", s.Addr().String())
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { _ = c.Close() })
	_ = c.SetDeadline(time.Now().Add(testkit.Patience))
	return c
}

func (s *service) dial() *socket {
	s.t.Helper()
	c := s.connect()
	if _, roots := certificate(); s.mode.secure {
		c = tls.Client(c, &tls.Config{RootCAs: roots, ServerName: "127.0.0.1"})
	}
	return &socket{c, s.t, bufio.NewReader(c)}
}

// send writes a request line such as "GET /", and the headers.
func (c *socket) send(line string, headers ...string) *socket {
	c.t.Helper()
	return c.write(fmt.Sprintf("%s HTTP/1.1\r\n%s\r\n\r\n", line, strings.Join(append(headers, "Host: test"), "\r\n")))
}

func (c *socket) write(text string) *socket {
	c.t.Helper()
	if _, err := io.WriteString(c.Conn, text); err != nil {
		c.t.Fatal(err)
	}
	return c
}

func (c *socket) reply() reply { return read(http.ReadResponse(c.r, nil)) }

func (c *socket) wantClosed() {
	c.t.Helper()
	if rest, err := io.ReadAll(c.r); len(rest) > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
		c.t.Errorf("read %q (error: %v), want a closed connection", rest, err)
	}
}

// gate is a handler that ignores its context, and answers once it is opened.
type gate struct {
	entered chan context.Context
	opened  chan struct{}
	open    func()
}

func newGate(t *testing.T) *gate {
	g := &gate{entered: make(chan context.Context, 100), opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	context.AfterFunc(t.Context(), g.open)
	return g
}

func (g *gate) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	g.entered <- r.Context()
	<-g.opened
	hello(w, r)
}

// unsized hides a body's length, so that it is sent in chunks.
func unsized(text string) io.Reader { return struct{ io.Reader }{strings.NewReader(text)} }

func wantText(t *testing.T, got any, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(fmt.Sprint(got), text) {
			t.Errorf("got %v, want it to hold %q", got, text)
		}
	}
}

// timers changes waits that no option sets.
func timers(change func(*conns.Timers)) fx.Option {
	t := conns.DefaultTimers()
	change(&t)
	return fx.Supply(t)
}

// awaitLimit waits for the record that names a setting, and wants no second one.
func (s *service) awaitLimit(setting string) {
	s.t.Helper()
	records := func() int { return s.logs.FilterField(zap.String("setting", setting)).Len() }
	if testkit.Until(s.t, "the log names "+setting, func() bool { return records() > 0 }); records() != 1 {
		s.t.Errorf("%d records name %s", records(), setting)
	}
}
