package fxdrain_test

import (
	"bytes"
	"context"
	"errors"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestPhasesOutrankTheOrderOfModules(t *testing.T) {
	for order := range testkit.Permutations(6) {
		synctest.Test(t, func(t *testing.T) {
			j := newJournal()
			var modules []fx.Option
			for _, i := range order {
				modules = append(modules, in(fxdrain.Phase(i), j.hook(fxdrain.Phase(i).String())))
			}
			stopCleanly(t, startApp(t, append(modules, appends(j.hook("root")))...))
			j.expect(t, `+Telemetry +Resources +root +Workers +Servers +Consumers +Readiness
				-Readiness -Consumers -Servers@5s -Workers@5s -root@5s -Resources@5s -Telemetry@5s`)
		})
	}
}

func TestAHookBelongsToTheModuleThatDeclaresIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type pool struct{}
		type server struct{}
		j := newJournal()
		stopCleanly(t, startApp(t,
			fx.Provide(func(lc fx.Lifecycle) pool { lc.Append(j.hook("pool")); return pool{} }),
			fx.Module("server", fxdrain.In(fxdrain.Servers),
				fx.Provide(func(lc fx.Lifecycle, _ pool) server { lc.Append(j.hook("server")); return server{} }),
				fx.Module("inherits", appends(j.hook("inner"))),
				in(fxdrain.Resources, j.hook("own")),
			),
			fx.Invoke(func(server) {}),
		))
		j.expect(t, "+own +pool +inner +server -server@5s -inner@5s -pool@5s -own@5s")
	})
}

func TestModulesDrainSideBySideAndTheirHooksInTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, other := newJournal(), newJournal()
		stopCleanly(t, startApp(t,
			in(fxdrain.Readiness, j.slow("deregister", time.Second)),
			in(fxdrain.Consumers, j.slow("second", time.Second), j.slow("first", 7*time.Second)),
			in(fxdrain.Consumers, other.slow("kafka", time.Second)),
			in(fxdrain.Servers, j.slow("http", 4*time.Second)),
			in(fxdrain.Servers, other.slow("grpc", 3*time.Second)),
			in(fxdrain.Workers, j.slow("worker", 0)),
		))
		j.expect(t, "-deregister -first@1s -http@6s -second@8s -worker@10s")
		other.expect(t, "-kafka@1s -grpc@6s")
	})
}

func TestNoDelayWithoutServers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t, in(fxdrain.Consumers, j.hook("c")), appends(j.hook("pool")))
		stopCleanly(t, a)
		j.expect(t, "+pool +c -c -pool")
		if delay := a.logs.FilterMessage("draining").All()[0].ContextMap()["delay"]; delay != time.Duration(0) {
			t.Errorf("the log announces a delay of %v", delay)
		}
	})
}

func openPool(context.Context) error { return nil }
func closePool() error               { return errors.New("leak") }
func closeCache(context.Context) error {
	return nil
}

func TestHooksKeepTheirNames(t *testing.T) {
	a := startApp(t, appends(fx.Hook{OnStart: openPool, OnStop: closeCache}, fx.StopHook(closePool)))
	err := a.Stop(t.Context())
	wantError(t, err, "fxdrain_test.closePool (appended by ", "appends.func", "leak")
	if n := strings.Count(err.Error(), "leak"); n != 1 {
		t.Errorf("the error is there %d times: %v", n, err)
	}
	report, _ := a.seq.Report()
	if h := report.Hooks; len(h) != 2 || !strings.HasSuffix(h[0].Name, ".closePool") || !strings.HasSuffix(h[1].Name, ".closeCache") {
		t.Errorf("report: %+v", h)
	}
}

func TestALoggerThatUsesTheLifecycleIsBuiltOnce(t *testing.T) {
	built, synced := 0, 0
	app := fx.New(fxdrain.Module,
		fx.WithLogger(func(l *zap.Logger) fxevent.Logger { return &fxevent.ZapLogger{Logger: l} }),
		fx.Provide(func(lc fx.Lifecycle) *zap.Logger {
			built++
			lc.Append(fx.StopHook(func() { synced++ }))
			return zap.NewNop()
		}))
	if err := errors.Join(app.Start(t.Context()), app.Stop(t.Context())); err != nil || built != 1 || synced != 1 {
		t.Errorf("built %d, stopped %d, error %v", built, synced, err)
	}
}

// fx times a hook from when it asks for it, which for a pool would include the delay and the drain.
func TestFxsLogBlamesNoHookForTheTimeOfOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var fxLog bytes.Buffer
		slowServer := fx.StartStopHook(func() { time.Sleep(3 * time.Second) }, func() {})
		stopCleanly(t, startApp(t, fx.WithLogger(func() fxevent.Logger { return &fxevent.ConsoleLogger{W: &fxLog} }),
			appends(fx.Hook{OnStart: openPool, OnStop: closeCache}), in(fxdrain.Servers, slowServer)))
		for _, want := range []string{`startAllHooks.* ran successfully in 3s`, `drainAndStopAllHooks.* ran successfully in 5s`} {
			if !regexp.MustCompile(want).Match(fxLog.Bytes()) {
				t.Errorf("fx's log lacks %q", want)
			}
		}
		if blamed := regexp.MustCompile(`(openPool|closeCache).* ran successfully in [1-9].*`).FindAllString(fxLog.String(), -1); blamed != nil {
			t.Errorf("fx's log says %q", blamed)
		}
	})
}

func TestAStopHookThatIsAppendedLateRunsInItsPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		var lc fx.Lifecycle
		opensPool := fx.StartHook(func() { lc.Append(j.slow("pool", 0)) })
		a := startApp(t, fx.Populate(&lc), appends(j.hook("config"), opensPool, j.hook("store")), in(fxdrain.Servers, j.hook("server")))
		lc.Append(j.slow("lazy", 0))
		stopCleanly(t, a)
		j.expect(t, "+config +store +server -server@5s -lazy@5s -store@5s -pool@5s -config@5s")
	})
}

func TestAStartHookThatIsAppendedLateFailsTheStart(t *testing.T) {
	var lc fx.Lifecycle
	late := func() { lc.Append(fx.StartHook(openPool)) }
	wantError(t, newApp(t, fx.Populate(&lc), appends(fx.StartHook(late))).Start(t.Context()), "openPool", "after the start began", "fx.Invoke")

	// Once the app serves, it is too late to fail the start, and no reason to stop.
	a := startApp(t, fx.Populate(&lc))
	late()
	if stopCleanly(t, a); a.logs.FilterMessageSnippet("will never run").Len() != 1 {
		t.Errorf("logs: %v", a.logs.All())
	}
}
