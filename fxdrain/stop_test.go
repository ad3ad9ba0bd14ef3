package fxdrain_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/fxgrace/fxgrace/fxdrain"
)

func TestStuckHooksAreNamedAndLaterOnesRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t,
			in(fxdrain.Servers, j.stuck(t, "forced"), j.stuck(t, "graceful")),
			appends(j.slow("cache", 0), j.stuck(t, "pool")),
			in(fxdrain.Telemetry, j.slow("exporter", 0)))
		err := a.Stop(context.Background())
		j.expect(t, "-graceful@5s -forced@21s -pool@22s -cache@23.375s -exporter@23.375s")
		if n := strings.Count(fmt.Sprint(err), "stuck.func"); n != 3 {
			t.Errorf("%d hooks are named, want 3: %v", n, err)
		}

		report, _ := a.seq.Report()
		var got []string
		for _, h := range report.Hooks {
			got = append(got, fmt.Sprint(h.Phase, h.Elapsed, h.Abandoned))
		}
		want := "[Servers 16s true Servers 1s true Resources 1.375s true Resources 0s false Telemetry 0s false]"
		if fmt.Sprint(got) != want || report.Err == nil || report.Elapsed != 23375*time.Millisecond {
			t.Errorf("hooks %v in %+v", got, report)
		}
		records := a.logs.FilterMessage("stopped with failures").All()
		if len(records) != 1 || strings.Count(fmt.Sprint(records[0].ContextMap()["hooks"]), "outcome:abandoned") != 3 {
			t.Errorf("logs: %v", a.logs.All())
		}
	})
}

func TestEveryHookHasItsTurnHoweverManyAreStuck(t *testing.T) {
	for phase := fxdrain.Readiness; phase <= fxdrain.Telemetry; phase++ {
		synctest.Test(t, func(t *testing.T) {
			j := newJournal()
			var hooks []fx.Hook
			for range 12 {
				hooks = append(hooks, j.stuck(t, "stuck"))
			}
			a := startApp(t, in(fxdrain.Telemetry, j.slow("last", 0)), in(phase, hooks...))
			if phase == fxdrain.Telemetry {
				stopCleanly(t, a)
			} else {
				wantError(t, a.Stop(context.Background()), "abandoned")
			}
			if took := time.Since(j.zero); took >= 25*time.Second || len(j.events) != 13 {
				t.Errorf("%v: took %v, ran %v", phase, took, j.events)
			}
		})
	}
}

func TestTelemetryGetsAFewSecondsAndFailsNoStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t, appends(j.slow("pool", time.Second)),
			in(fxdrain.Telemetry, j.slow("admin", 0), fx.StopHook(func() { panic("boom") }), j.stuck(t, "metrics"), j.patient("traces")))
		stopCleanly(t, a)
		j.expect(t, "-pool -traces@3s -metrics@3s -admin@4.5s")
		warnings := a.logs.FilterLevelExact(zap.WarnLevel).All()
		if len(warnings) != 3 {
			t.Fatalf("warnings: %v", warnings)
		}
		for i, want := range []string{fxdrain.ErrDeadline.Error(), "stuck.func", "panic: boom"} {
			if got := fmt.Sprint(warnings[i].ContextMap()); !strings.Contains(got, want) {
				t.Errorf("a warning lacks %q: %s", want, got)
			}
		}
		if report, _ := a.seq.Report(); report.Err != nil || !report.Hooks[2].Abandoned {
			t.Errorf("report: %+v", report)
		}
	})
}

func TestALaterHookMayUseTheTimeUpToTheWorkDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		stopCleanly(t, startApp(t, appends(j.slow("next", 2*time.Second), j.slow("flush", 19*time.Second))))
		j.expect(t, "-flush -next@19s")
	})
}

func TestAStuckReadinessHookLeavesTheDelayAndADrain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t, in(fxdrain.Readiness, j.stuck(t, "consul")), in(fxdrain.Servers, j.slow("http", 0)))
		wantError(t, a.Stop(context.Background()), "abandoned")
		j.expect(t, "-consul -http@12.5s")
	})
}

func TestContextsEndWithErrDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t, in(fxdrain.Servers, j.patient("server")), appends(j.patient("pool")))
		if err := a.Stop(context.Background()); !errors.Is(err, fxdrain.ErrDeadline) || strings.Contains(err.Error(), "abandoned") {
			t.Errorf("error: %v", err)
		}
		j.expect(t, "-server@20s -pool@21.875s")
	})
}

func TestThePlanShrinksToFitStopsContext(t *testing.T) {
	for _, begun := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			j := newJournal()
			a := startApp(t, in(fxdrain.Consumers, j.patient("consumer")), in(fxdrain.Servers, j.slow("server", 0)),
				appends(j.slow("cache", 0), j.stuck(t, "pool")))
			if begun {
				a.seq.Stop(nil)
				synctest.Wait()
			}
			ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
			defer cancel()
			wantError(t, a.Stop(ctx), "abandoned", fxdrain.ErrDeadline.Error())
			j.expect(t, "-server@1s -consumer@4s -pool@4s -cache@4.475s")
		})
	}
}

func TestCancellingStopsContextHurriesTheRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t, in(fxdrain.Servers, j.patient("server")), appends(j.slow("pool", 0)))
		ctx, cancel := context.WithCancel(context.Background())
		time.AfterFunc(time.Second, cancel)
		if err := a.Stop(ctx); !errors.Is(err, context.Canceled) {
			t.Errorf("error: %v", err)
		}
		synctest.Wait()
		j.expect(t, "-server@1s -pool@1s")
	})
}

func TestACrashInAHookIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t, appends(j.slow("pool", 0), fx.StopHook(runtime.Goexit), fx.StopHook(func() { panic("boom") })))
		wantError(t, a.Stop(context.Background()), "panic: boom", "exited without returning")
		j.expect(t, "-pool")
		if stack := fmt.Sprint(a.logs.FilterMessage("stopped with failures").All()[0].ContextMap()["stack"]); !strings.Contains(stack, "stop_test.go") {
			t.Errorf("stack: %s", stack)
		}
	})
}

func TestManyCausesMakeOneStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, first := newJournal(), errors.New("postgres://app:hunter2@db is gone")
		a := startApp(t, in(fxdrain.Servers, j.hook("server")))
		select {
		case <-a.seq.Draining():
			t.Fatal("draining before any stop")
		default:
		}
		a.seq.Stop(first)
		<-a.seq.Draining()
		if _, done := a.seq.Report(); done {
			t.Error("a report before the end of the stop")
		}
		var wg sync.WaitGroup
		for range 20 {
			wg.Go(func() { a.seq.Stop(errors.New("later")) })
		}
		wg.Wait()
		if err := a.Stop(context.Background()); !errors.Is(err, first) || err.Error() != "postgres://***@db is gone\nlater" {
			t.Errorf("error: %v", err)
		}
		j.expect(t, "+server -server@10s")
		if report, _ := a.seq.Report(); report.Cause != "postgres://***@db is gone" {
			t.Errorf("cause: %q", report.Cause)
		}
		for _, record := range a.logs.All() {
			if strings.Contains(fmt.Sprint(record.ContextMap()), "hunter2") {
				t.Errorf("a secret was logged: %v", record)
			}
		}
	})
}

func TestAFailureDuringACleanStopFailsIt(t *testing.T) {
	late := errors.New("late")
	a := startApp(t, fx.Invoke(func(lc fx.Lifecycle, seq *fxdrain.Sequence) {
		lc.Append(fx.StopHook(func() { seq.Stop(late) }))
	}))
	if err := a.Stop(t.Context()); !errors.Is(err, late) {
		t.Errorf("error: %v", err)
	}
}

func TestStopDrainsAnAppThatNobodyWaitsOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t, appends(j.hook("pool")))
		a.seq.Stop(nil)
		synctest.Wait()
		j.expect(t, "+pool -pool")
		if report, done := a.seq.Report(); !done || report.Err != nil {
			t.Errorf("report: %+v, %t", report, done)
		}
		stopCleanly(t, a)
	})
}

type sink struct {
	write func()
	sync  error
}

func (s sink) Write(b []byte) (int, error) { s.write(); return len(b), nil }
func (s sink) Sync() error                 { return s.sync }

func logTo(sinks ...zapcore.WriteSyncer) fx.Option {
	encoder := zapcore.NewJSONEncoder(zap.NewProductionEncoderConfig())
	return fx.Replace(zap.New(zapcore.NewCore(encoder, zapcore.NewMultiWriteSyncer(sinks...), zap.InfoLevel)))
}

func TestOnlyARealSyncErrorFailsTheStop(t *testing.T) {
	r, pipe, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	defer pipe.Close()
	stopCleanly(t, startApp(t, logTo(pipe, pipe)))

	disk := sink{write: func() {}, sync: &fs.PathError{Op: "sync", Path: "app.log", Err: syscall.EIO}}
	a := startApp(t, logTo(pipe, disk))
	wantError(t, a.Stop(t.Context()), "flushing the log: sync app.log")
	if report, _ := a.seq.Report(); !errors.Is(report.Err, syscall.EIO) || errors.Is(report.Err, syscall.EINVAL) {
		t.Errorf("report: %v", report.Err)
	}
}

func TestALoggerThatPanicsCostsNoHook(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, broken := newJournal(), false
		a := startApp(t, appends(j.hook("pool")), logTo(sink{write: func() {
			if broken {
				panic("boom")
			}
		}}))
		broken = true
		wantError(t, a.Stop(context.Background()), "flushing the log: panic: boom")
		j.expect(t, "+pool -pool")
	})
}

func TestABlockedLoggerHoldsUpNoHook(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, full := newJournal(), false
		a := startApp(t, appends(j.hook("pool")), logTo(sink{write: func() {
			if full {
				<-t.Context().Done()
			}
		}}))
		full = true
		wantError(t, a.Stop(context.Background()), "flushing the log: abandoned")
		j.expect(t, "+pool -pool@100ms")
	})
}
