package fxhttp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/pprof"
	"os"
	"strings"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func listen(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func configured(configure func(*fxhttp.Options)) fx.Option {
	return fx.Decorate(func(o fxhttp.Options) fxhttp.Options { configure(&o); return o })
}

func TestMistakesFailTheStart(t *testing.T) {
	t.Parallel()
	taken := listen(t).Addr().String()
	const key = "-----BEGIN PRIVATE KEY-----hunter2"
	for name, tc := range map[string]struct {
		option fx.Option
		want   []string
	}{
		"port in use":        {configured(func(o *fxhttp.Options) { o.Addr = taken }), []string{taken, "HTTP_ADDR", "in use"}},
		"admin port in use":  {fx.Options(fxhttp.Admin, fx.Replace(fxhttp.AdminOptions{Addr: taken})), []string{taken, "ADMIN_ADDR"}},
		"a URL as Addr":      {configured(func(o *fxhttp.Options) { o.Addr = "tcp://127.0.0.1:80" }), []string{"tcp://127.0.0.1:80", "host:port"}},
		"conflict":           {fx.Options(handle("GET /a/{x}", hello), handle("/{y}/b", hello)), []string{`"GET /a/{x}"`, `"/{y}/b"`}},
		"duplicate":          {fx.Options(handle("/", hello), handle("/", hello)), []string{`"/" conflicts with pattern "/"`}},
		"a probe's path":     {handle("GET /health/ready", hello), []string{`"GET /health/ready"`, "probe"}},
		"bad pattern":        {handle("orders", hello), []string{`"orders"`, "missing /"}},
		"no handler":         {route(fxhttp.Route{Pattern: "/a"}), []string{`"/a"`, "Handler"}},
		"not a Route":        {fx.Provide(fxhttp.AsRoute(http.NewServeMux)), []string{"fxhttp.AsRoute", "fxhttp.Route"}},
		"no unit":            {configured(func(o *fxhttp.Options) { o.RequestTimeout = 30 }), []string{"RequestTimeout (HTTP_REQUEST_TIMEOUT) is 30ns"}},
		"no unit on a route": {route(timed(30, hello)), []string{`the Timeout of the route "/" is 30ns`}},
		"nil middleware":     {use(nil), []string{"middleware", "has no Wrap"}},
		"negative waits": {configured(func(o *fxhttp.Options) { o.QuietPeriod, o.IdleGrace, o.StreamGrace, o.MaxHeaderBytes = -1, -1, -1, -1 }),
			[]string{"HTTP_QUIET_PERIOD", "HTTP_IDLE_GRACE", "HTTP_STREAM_GRACE", "HTTP_MAX_HEADER_BYTES"}},
		"key alone":     {configured(func(o *fxhttp.Options) { o.TLSKeyFile = "key.pem" }), []string{"HTTP_TLS_CERT_FILE", "both"}},
		"missing files": {configured(func(o *fxhttp.Options) { o.TLSCertFile, o.TLSKeyFile = "no.pem", "no.key" }), []string{"HTTP_TLS_CERT_FILE", "no.pem"}},
		"key as a path": {configured(func(o *fxhttp.Options) { o.TLSCertFile, o.TLSKeyFile = "doc.go", key }), []string{"paths"}},
		"no suite for HTTP/2": {configured(func(o *fxhttp.Options) {
			o.TLSConfig = &tls.Config{Certificates: make([]tls.Certificate, 1), CipherSuites: []uint16{tls.TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA}}
		}), []string{"TLSConfig", "CipherSuites"}},
		"empty files":            {configured(func(o *fxhttp.Options) { o.TLSCertFile, o.TLSKeyFile = os.DevNull, os.DevNull }), []string{"HTTP_TLS_CERT_FILE", "PEM"}},
		"no socket from systemd": {configured(func(o *fxhttp.Options) { o.Addr = "systemd:http" }), []string{"HTTP_ADDR", "FileDescriptorName=http"}},
		"no certificate":         {configured(func(o *fxhttp.Options) { o.TLSConfig = new(tls.Config) }), []string{"TLSConfig has no certificate"}},
	} {
		t.Run(name, func(t *testing.T) {
			app, _ := newApp(fxhealth.Module, fxhttp.Module, tc.option)
			err := app.Start(context.Background())
			if err == nil {
				t.Fatal("the app started", app.Stop(context.Background()))
			}
			if wantText(t, err, tc.want...); strings.Contains(err.Error(), "hunter2") || strings.Contains(err.Error(), "registered at") {
				t.Errorf("the error says too much: %v", err)
			}
		})
	}
}

func TestEnvironment(t *testing.T) {
	for _, tc := range []struct{ env, want string }{
		{"", ":8080 :8081 25s 10000 1s"},
		{"HTTP_PORT=tcp://10.0.0.1:80,NATS_PORT=tcp://10.0.0.1:4222,ADMIN_PORT=tcp://10.0.0.1:81", ":8080 :8081 25s 10000 1s"},
		{"PORT= 9000 ", ":9000 "},
		{"PORT=9000,HTTP_ADDR=127.0.0.1:9001,ADMIN_ADDR=:9002", "127.0.0.1:9001 :9002 "},
		{"PORT=9000,HTTP_ADDR=", ":9000 "},
		{"HTTP_REQUEST_TIMEOUT=3s,HTTP_MAX_IN_FLIGHT=-1,HTTP_QUIET_PERIOD=0", " 3s -1 0s"},
		{"HTTP_REQUEST_TIMEOUT=30", "such as HTTP_REQUEST_TIMEOUT=25s"},
		{"HTTP_MAX_BODY_BYTES=1MB", "such as HTTP_MAX_BODY_BYTES=1048576"},
		{"HTTP_MAX_IN_FLIGHT=0", "HTTP_MAX_IN_FLIGHT=0 is ambiguous"},
	} {
		t.Run(tc.env, func(t *testing.T) {
			t.Setenv("PORT", "")
			for setting := range strings.SplitSeq(tc.env, ",") {
				if name, value, ok := strings.Cut(setting, "="); ok {
					t.Setenv(name, value)
				}
			}
			var o fxhttp.Options
			var admin fxhttp.AdminOptions
			err := fx.New(fx.NopLogger, fxdrain.Module, fxhttp.Module, fxhttp.Admin, fx.Populate(&o, &admin)).Err()
			wantText(t, fmt.Sprintln(o.Addr, admin.Addr, o.RequestTimeout, o.MaxInFlight, o.QuietPeriod, err), tc.want)
		})
	}
}

func TestZeroOptionsTakeTheDefaultsAndAreLogged(t *testing.T) {
	t.Parallel()
	s := start(t, http1, func(o *fxhttp.Options) { *o = fxhttp.Options{Addr: o.Addr} }, handle("/crash", explode), handle("GET /a", hello))
	s.get("/crash").want(t, 500, internalBody)
	wantText(t, s.awaitLog("listening"), "addr:"+s.Addr().String(), "idleTimeout:10m20s", "maxBodyBytes:1048576", "quietPeriod:0s",
		"routes:[/crash GET /a]")
}

func TestServeHTTPNeedsNoStartAndNoProbes(t *testing.T) {
	t.Parallel()
	var s *fxhttp.Server
	if app, _ := newApp(fx.Module("nested", fxhttp.Module), fx.Module("orders", handle("/hello", hello)), fx.Populate(&s)); app.Err() != nil {
		t.Fatal(app.Err())
	}
	for path, status := range map[string]int{"/hello": 200, "/health/live": 404, "//hello": 307} {
		w := httptest.NewRecorder()
		s.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
		read(w.Result(), nil).want(t, status, "")
	}
	if s.Addr() != nil {
		t.Errorf("the address is %v before the start", s.Addr())
	}
}

// strictListener panics if it is closed twice.
type strictListener struct {
	net.Listener
	closed chan struct{}
}

func (l strictListener) Close() error { close(l.closed); return l.Listener.Close() }

func TestASuppliedListener(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		l, g := strictListener{listen(t), make(chan struct{})}, newGate(t)
		s := start(t, m, func(o *fxhttp.Options) { o.Listener = l }, route(timed(soon, g.ServeHTTP)))
		read(s.client.Get(m.url(l.Addr()))).want(t, 504, timeoutBody)
		stopped := s.beginStop()
		testkit.Receive(t, l.closed)
		g.open()
		s.wantClean(stopped)
	})
}

func TestASuppliedListenerIsClosedWhenTheStartFails(t *testing.T) {
	t.Parallel()
	for name, mistake := range map[string]fx.Option{
		"an earlier hook": fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StartHook(func() error { return errors.New("no database") })) }),
		"a bad route":     handle("orders", hello),
	} {
		t.Run(name, func(t *testing.T) {
			l := strictListener{listen(t), make(chan struct{})}
			app, _ := newApp(fxhttp.Module, configured(func(o *fxhttp.Options) { o.Listener = l }), mistake)
			if app.Start(context.Background()) == nil {
				t.Fatal("the app started", app.Stop(context.Background()))
			}
			testkit.Receive(t, l.closed)
		})
	}
}

func TestTheAdminPortServesALongProfile(t *testing.T) {
	t.Parallel()
	var admin *fxhttp.AdminServer
	s := start(t, http1, nil, fxhttp.Admin, fx.Populate(&admin), fx.Provide(fxhttp.AsAdminRoute(func() fxhttp.Route {
		return fxhttp.Route{Pattern: "/debug/pprof/", Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if deadline, ok := r.Context().Deadline(); ok {
				t.Errorf("a profile must end within %v", time.Until(deadline))
			}
			pprof.Index(w, r)
		})}
	})))
	seconds := 1
	if testkit.Soak() {
		seconds = 30
	}
	const gzip = "\x1f\x8b"
	read(s.client.Get(fmt.Sprint(http1.url(admin.Addr()), "/debug/pprof/mutex?seconds=", seconds))).want(t, 200, gzip)
}

func TestProbesOnOtherPathsWinOverRoutes(t *testing.T) {
	t.Parallel()
	s := start(t, http1, nil, handle("GET /{page}", hello), fx.Replace(fxhealth.Options{LivePath: "/livez"}))
	s.get("/livez").want(t, 200, "uptimeMs")
	s.get("/health/live").want(t, 404, "")
	read(s.client.Head(s.url("/livez"))).want(t, 200, "")
}

func TestTheListenerDies(t *testing.T) {
	t.Parallel()
	l, g := listen(t), newGate(t)
	var admin *fxhttp.AdminServer
	s := start(t, http1, func(o *fxhttp.Options) { o.Listener = l }, fxhttp.Admin, fx.Populate(&admin), route(fxhttp.Route{Pattern: "/", Handler: g}))
	running := s.getLater("/")
	testkit.Receive(t, g.entered)
	read(s.client.Get(http1.url(admin.Addr())+"/health/ready")).want(t, 200, "ready")

	_ = l.Close()
	testkit.Receive(t, s.seq.Draining())
	read(s.client.Get(http1.url(admin.Addr())+"/health/ready")).want(t, 503, "draining")
	g.open()
	testkit.Receive(t, running).want(t, 200, "hello")
	wantText(t, s.stopErr(), "the listener on "+l.Addr().String()+" failed")
}

func TestAdminAloneSpansTheResources(t *testing.T) {
	t.Parallel()
	var admin *fxhttp.AdminServer
	client, profile := http1.client(t), newGate(t)
	get := func(path string) reply { return read(client.Get(http1.url(admin.Addr()) + path)) }
	calls := 0
	app, logs := newApp(
		fx.Invoke(func(lc fx.Lifecycle) {
			lc.Append(fx.StartStopHook(func() {
				calls++
				get("/health/startup").want(t, 503, "starting")
			}, func() {
				calls++
				get("/health/live").want(t, 200, "ok")
				get("/health/ready").want(t, 503, "draining")
				get("/metrics").want(t, 200, "hello")
			}))
		}),
		fxhealth.Module, fxhttp.Admin, fx.Populate(&admin), handle("/orders", hello),
		fx.Provide(
			fxhttp.AsAdminRoute(func() fxhttp.Route { return fxhttp.Route{Pattern: "/metrics", Handler: http.HandlerFunc(hello)} }),
			fxhttp.AsAdminRoute(func() fxhttp.Route { return fxhttp.Route{Pattern: "/profile", Handler: profile, Timeout: time.Hour} })))
	if err := app.Start(context.Background()); err != nil {
		t.Fatal(err)
	}
	get("/health/ready").want(t, 200, "ready")
	get("/orders").want(t, 404, "")
	cut := make(chan reply, 1)
	go func() { cut <- read(http1.client(t).Get(http1.url(admin.Addr()) + "/profile")) }()
	testkit.Receive(t, profile.entered)

	if err := app.Stop(context.Background()); err != nil || calls != 2 {
		t.Errorf("the stop returned %v after %d hooks", err, calls)
	}
	if testkit.Receive(t, cut).err == nil {
		t.Error("the profile outlived the app")
	}
	wantText(t, logs.FilterMessage("closed the admin port while it was in use").All(), "/profile")
}

func TestAnAdminPortWithNothingToServeDrawsAWarning(t *testing.T) {
	t.Parallel()
	route := fxhttp.AsAdminRoute(func() fxhttp.Route { return fxhttp.Route{Pattern: "GET /orders", Handler: http.HandlerFunc(hello)} })
	for _, tc := range []struct {
		content  fx.Option
		warnings int
	}{{fx.Options(), 1}, {fxhealth.Module, 0}, {fx.Provide(route), 0}} {
		app, logs := newApp(fxhttp.Admin, tc.content)
		if err := errors.Join(app.Start(t.Context()), app.Stop(t.Context())); err != nil {
			t.Fatal(err)
		}
		if got := logs.FilterLevelExact(zap.WarnLevel); got.Len() != tc.warnings || got.FilterMessageSnippet("serves nothing").Len() != tc.warnings {
			t.Errorf("warned %v", got.All())
		}
	}
}
