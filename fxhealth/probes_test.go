package fxhealth_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func waitForLog(a *app, message string) {
	testkit.Until(a.t, "the log says "+message, func() bool { return a.logs.FilterMessage(message).Len() > 0 })
}

func hookIn(phase fxdrain.Phase, h fx.Hook) fx.Option {
	return fx.Module("user", fxdrain.In(phase), fx.Invoke(func(lc fx.Lifecycle) { lc.Append(h) }))
}

func TestAnswersThroughTheAppsLife(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var a *app
		a = newApp(t, with(fxhealth.Check{Name: "db", Run: newScript("p").run}),
			hookIn(fxdrain.Readiness, fx.StartHook(func() { // the last hook to start
				a.expect("live", `200 {"status":"ok","uptimeMs":0}`)
				a.expect("startup", `503 {"status":"starting"}`)
				a.expect("ready", `503 {"status":"not_ready","checks":{"db":{"status":"up"}}}`)
			})))
		a.RequireStart()
		a.expect("startup", `200 {"status":"started"}`)
		a.expect("ready", `200 {"status":"ready","checks":{"db":{"status":"up"}}}`)

		a.seq.Stop(nil)
		a.expect("ready", `503 {"status":"draining"`)
		a.RequireStop()
		after(time.Minute)
		a.expect("ready", `503 {"status":"draining","checks":{"db":{"status":"up"}}}`)
		a.expect("live", `200 {"status":"ok","uptimeMs":60000}`)
		a.expect("startup", "200")
		a.expect("other", "404")
	})
}

func TestHolds(t *testing.T) {
	a := startApp(t)
	first, second, other := a.probes.Hold("cache"), a.probes.Hold("cache"), a.probes.Hold("index")
	a.expect("ready", `503 {"status":"not_ready","holds":["cache","index"]}`)
	first()
	first()
	other()
	a.expect("ready", `503 {"status":"not_ready","holds":["cache"]}`)
	second()
	a.expect("ready", `200 {"status":"ready"}`)
}

func TestTheDelayIsSkippedOnlyIfTheAppWasNeverReady(t *testing.T) {
	for runs, want := range map[string]time.Duration{"f": 0, "pf": 5 * time.Second, "fp": 5 * time.Second, "p": 5 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			a := newApp(t, with(fxhealth.Check{Name: "db", Run: newScript(runs).run}), hookIn(fxdrain.Servers, fx.StopHook(func() {})),
				fx.Decorate(func(o fxdrain.Options) fxdrain.Options { o.Delay = 5 * time.Second; return o }))
			a.RequireStart()
			after(time.Minute)
			a.RequireStop()
			if report, _ := a.seq.Report(); report.Elapsed != want {
				t.Errorf("after the runs %q the stop took %v, want %v", runs, report.Elapsed, want)
			}
		})
	}
}

func TestOverASocket(t *testing.T) {
	t.Setenv("HEALTH_READY_PATH", "/readyz ")
	mux, db := http.NewServeMux(), newScript("p")
	a := startApp(t, with(fxhealth.Check{Name: "db", Run: db.run, Interval: time.Hour}), fx.Invoke(func(p *fxhealth.Probes) { p.Mount(mux) }))
	waitForLog(a, "check is up")
	server := httptest.NewServer(mux)
	defer server.Close()

	var wg sync.WaitGroup
	for i := range 20 {
		wg.Go(func() {
			req, _ := http.NewRequest([]string{http.MethodGet, http.MethodHead}[i%2], server.URL+"/readyz?from=lb", nil)
			resp, err := server.Client().Do(req)
			if err != nil {
				t.Error(err)
				return
			}
			defer resp.Body.Close()
			body, _ := io.ReadAll(resp.Body)
			if resp.StatusCode != http.StatusOK || resp.Header.Get("Cache-Control") != "no-store" ||
				resp.Header.Get("Content-Type") != "application/json" || (len(body) == 0) != (req.Method == http.MethodHead) {
				t.Errorf("%s: %s %v %q", req.Method, resp.Status, resp.Header, body)
			}
		})
	}
	wg.Wait()
	if db.runs.Load() != 1 || a.logs.FilterMessageSnippet("nothing serves").Len() != 0 {
		t.Errorf("%d runs; logs: %v", db.runs.Load(), a.logs.All())
	}
}

func TestUnservedProbesArePointedOut(t *testing.T) {
	if a := startApp(t); a.logs.FilterMessageSnippet("nothing serves the probes").Len() != 1 {
		t.Errorf("logs: %v", a.logs.All())
	}
}

func TestWatchersHearOfEachChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newApp(t, with(fxhealth.Check{Name: "db", FailureThreshold: 1, Run: newScript("pfp").run}))
		seen := make([][]string, 2)
		var watchers sync.WaitGroup
		over := make(chan struct{})
		for i := range seen {
			watchers.Go(func() {
				for {
					status, changed := a.probes.Watch()
					seen[i] = append(seen[i], fmt.Sprint(status))
					select {
					case <-changed:
					case <-over:
						return
					}
				}
			})
		}
		release := a.probes.Hold("cache")
		synctest.Wait()
		a.RequireStart()
		synctest.Wait()
		release()
		after(5 * time.Second)
		a.RequireStop()
		synctest.Wait()
		close(over)
		watchers.Wait()
		want := "[{false map[db:false]} {false map[db:true]} {true map[db:true]} {false map[db:false]} {true map[db:true]} {false map[db:true]}]"
		for _, got := range seen {
			if fmt.Sprint(got) != want {
				t.Errorf("got  %v\nwant %s", got, want)
			}
		}
	})
}
