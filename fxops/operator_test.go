package fxops_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxops"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

var guarded = []string{
	"GET /queue/consumers", "POST /rotation/out", "GET /rotation/out", "GET /debug/pprof/", "GET /debug/pprof/heap",
	"GET /debug/pprof/profile", "GET /metrics/../debug/pprof/heap", "GET //debug/pprof/heap", "GET /debug/%70prof/heap",
}

func TestWithoutATokenOnlyProbesAndMetricsAnswer(t *testing.T) {
	t.Setenv("ADMIN_TOKEN", " \n")
	a := start(t)
	for _, request := range guarded {
		for _, authorization := range []string{"", "Bearer ", bearer} {
			a.wants(request, authorization, "404", "no ADMIN_TOKEN")
		}
	}
	for _, path := range []string{"/health/live", "/health/ready", "/health/startup", "/metrics"} {
		a.wants("GET "+path, "", "200")
	}
}

func TestOperatorRoutesNeedTheToken(t *testing.T) {
	t.Parallel()
	var public *fxhttp.Server
	a := start(t, withToken, fxhttp.Module, fx.Populate(&public))
	for _, request := range guarded {
		for _, wrong := range []string{"", "Bearer", token, "Basic " + token, "Bearer " + token[1:], bearer + "x", strings.ToUpper(bearer)} {
			a.wants(request, wrong, "401", `"unauthorized"`)
		}
		if got := send("http://"+public.Addr().String(), request, bearer); !strings.HasPrefix(got, "404") {
			t.Errorf("%s on the public port: %s", request, got)
		}
	}
	a.wants("GET /health/ready", "", "200")
	a.wants("GET /metrics", "", "200")
	a.wants("GET /debug/pprof/", "bearer  "+token, "200")
	a.wants("GET /queue/consumers", bearer, "404", "no fxqueue.Module")
	a.RequireStop()
	if log := a.log(); strings.Contains(log, "horse") {
		t.Errorf("the token is in the log:\n%s", log)
	}
}

func TestTokensAsPeopleSaveThem(t *testing.T) {
	for _, saved := range []string{token, token + "\n", " " + token + "\r\n", "\ufeff" + token + "\r\n", token + "\u00a0"} {
		t.Setenv("ADMIN_TOKEN", saved)
		start(t).wants("GET /debug/pprof/", bearer, "200")
	}
	for _, saved := range []string{
		`"horse"`, `'horse'`, "“horse”", "Bearer horse", "horse # prod", "horse\nhorse", "horse\u200b", "${horse}", "$(horse)",
	} {
		t.Setenv("ADMIN_TOKEN", saved)
		if err := startError(base, fxops.Module); !strings.Contains(err, "ADMIN_TOKEN") || strings.Contains(err, "horse") {
			t.Errorf("%q: %s", saved, err)
		}
	}
}

func TestAnOperatorTakesAnInstanceOutAndPutsItBack(t *testing.T) {
	t.Parallel()
	a := start(t, withToken)
	for _, way := range []string{"in", "out", "out", "in", "out"} {
		a.wants("POST /rotation/"+way, bearer, "204")
		if way == "out" {
			a.wants("GET /health/ready", "", "503", `"holds":["taken out of rotation by an operator"]`)
		} else {
			a.wants("GET /health/ready", "", "200")
		}
	}
	a.wants("GET /rotation/in", bearer, "405")
}

func TestProfiles(t *testing.T) {
	t.Parallel()
	a := start(t, withToken)
	const get, gzip = "GET /debug/pprof/", "200 \x1f\x8b"
	a.wants(get, bearer, "200", "\ngoroutine\n", "\nheap\n")
	a.wants(get+"goroutine?debug=1", bearer, "200", "fxops_test.TestProfiles")
	a.wants(get+"heap?gc=1", bearer, "200", gzip)
	a.wants(get+"profile?seconds=1", bearer, "200", gzip)
	a.wants(get+"trace", bearer, "200", "200 go 1.")
	a.wants(get+"cmdline", bearer, "404")
	for _, bad := range []string{"profile?seconds=0", "profile?seconds=30s", "trace?seconds=601", "heap?seconds=5", "heap?debug=yes"} {
		a.wants(get+bad, bearer, "400")
	}

	// Of two at once, one is refused. The other must not hold up the stop, or fail it.
	answers := make(chan string, 2)
	for range 2 {
		go func() { answers <- send(a.admin, get+"profile?seconds=600", bearer) }()
	}
	if got := testkit.Receive(t, answers); !strings.HasPrefix(got, "409") {
		t.Errorf("a second profile: %q", got)
	}
	a.RequireStop()
	testkit.Receive(t, answers)
}

func TestNothingReachesTheDefaultServeMux(t *testing.T) {
	t.Parallel()
	start(t, withToken)
	for _, path := range []string{"/debug/vars", "/debug/pprof/", "/debug/requests", "/metrics", "/queue/", "/rotation/out", "/health/ready", "/"} {
		if _, pattern := http.DefaultServeMux.Handler(httptest.NewRequest(http.MethodGet, path, nil)); pattern != "" {
			t.Errorf("%s is registered", pattern)
		}
	}
}

func TestWiringErrorsNameTheFix(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ got, want string }{
		{startError(base, fxhttp.Admin, fxops.Module), "remove fxhttp.Admin"},
		{startError(base, fxops.Module, fxhttp.Admin), "remove fxhttp.Admin"},
		{startError(fxdrain.Module, draintest.Option, fxops.Module), "list fxhealth.Module"},
	} {
		if !strings.Contains(c.got, c.want) {
			t.Errorf("no %q in: %s", c.want, c.got)
		}
	}
}
