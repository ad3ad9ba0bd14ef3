package fxops_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"
	"go.uber.org/fx/fxtest"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxops"
)

func TestMain(m *testing.M) {
	os.Unsetenv("ADMIN_TOKEN")
	goleak.VerifyTestMain(m)
}

const (
	token  = "aGk+/correct-horse=="
	bearer = "Bearer " + token
)

var (
	base      = fx.Options(fxdrain.Module, draintest.Option, fxhealth.Module)
	withToken = fx.Decorate(func(o fxops.Options) fxops.Options { o.Token = token; return o })
)

type app struct {
	*fxtest.App
	t     *testing.T
	admin string
	logs  *observer.ObservedLogs // with fx's own
}

func start(t *testing.T, options ...fx.Option) *app {
	t.Helper()
	core, logs := observer.New(zap.DebugLevel)
	log := zap.New(core)
	var admin *fxhttp.AdminServer
	a := fxtest.New(t, base, fxops.Module, fx.Options(options...), fx.Supply(log), fx.Populate(&admin),
		fx.WithLogger(func() fxevent.Logger { return &fxevent.ZapLogger{Logger: log} })).RequireStart()
	t.Cleanup(a.RequireStop)
	return &app{App: a, t: t, admin: "http://" + admin.Addr().String(), logs: logs}
}

// startError returns why an app with these options cannot be built.
func startError(options ...fx.Option) string {
	return fmt.Sprint(fx.New(fx.NopLogger, fx.Provide(zap.NewNop), fx.Options(options...)).Err())
}

// send makes a request such as "GET /path", and returns "status body".
func send(base, request, authorization string) string {
	method, path, _ := strings.Cut(request, " ")
	req, _ := http.NewRequest(method, base+path, nil)
	req.Header.Set("Authorization", authorization)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, " ", string(body))
}

// wants checks an answer's status and what its body contains, and returns it.
func (a *app) wants(request, authorization, status string, contents ...string) string {
	a.t.Helper()
	got := send(a.admin, request, authorization)
	if !strings.HasPrefix(got, status+" ") {
		a.t.Errorf("%s with %q: want %s, got %.200q", request, authorization, status, got)
	}
	for _, want := range contents {
		if !strings.Contains(got, want) {
			a.t.Errorf("%s: no %q in %s", request, want, got)
		}
	}
	return got
}

func (a *app) log() string {
	var text strings.Builder
	for _, e := range a.logs.All() {
		fmt.Fprintln(&text, e.Message, e.ContextMap())
	}
	return text.String()
}
