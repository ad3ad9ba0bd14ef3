package fxops

import (
	"io"
	"net/http"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// The route is on the main port, since a busy machine could outlast the admin port's one second.
func TestAStopEndsARecordingWithWhatItHas(t *testing.T) {
	var out io.Writer
	started := make(chan struct{})
	record := recording(maxSeconds,
		func(w io.Writer) error { out = w; close(started); return nil },
		func() { _, _ = io.WriteString(out, "the profile") })
	var server *fxhttp.Server
	app := fxtest.New(t, fxdrain.Module, draintest.Option, fxhttp.Module, fx.NopLogger, fx.Provide(zap.NewNop), fx.Populate(&server),
		fx.Provide(fxhttp.AsRoute(func() fxhttp.Route { return fxhttp.Route{Pattern: "/", Handler: record, Timeout: time.Hour} }))).RequireStart()
	answer := make(chan string, 1)
	go func() {
		resp, err := http.Get("http://" + server.Addr().String())
		if err != nil {
			answer <- err.Error()
			return
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		answer <- string(body)
	}()
	testkit.Receive(t, started)
	app.RequireStop()
	if got := testkit.Receive(t, answer); got != "the profile" {
		t.Errorf("the client got %q", got)
	}
}
