package fxfatal_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxfatal"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errBroken = errors.New("broken")

type app struct {
	*fxtest.App
	sup  *fxfatal.Supervisor
	seq  *fxdrain.Sequence
	log  *zap.Logger
	logs *observer.ObservedLogs
}

func newApp(t *testing.T, opts ...fx.Option) *app {
	core, logs := observer.New(zap.InfoLevel)
	a := &app{logs: logs}
	a.App = fxtest.New(t, fx.NopLogger, fx.Options(opts...), fxdrain.Module, fxfatal.Module, draintest.Option,
		fx.Provide(func(s *fxfatal.Supervisor) *zap.Logger { return zap.New(core, s.FatalHook()) }),
		fx.Populate(&a.sup, &a.seq, &a.log))
	return a
}

func (a *app) wantStack(t *testing.T, message, function string) {
	t.Helper()
	records := a.logs.FilterMessage(message).All()
	if len(records) != 1 {
		t.Fatalf("logs: %v", a.logs.All())
	}
	if stacks := fmt.Sprint(records[0].ContextMap()["stacks"]); !strings.Contains(stacks, function) || !strings.Contains(stacks, "_test.go:") {
		t.Errorf("stacks: %s", stacks)
	}
}

func hookIn(phase fxdrain.Phase, h fx.Hook) fx.Option {
	return fx.Module("user", fxdrain.In(phase), fx.Invoke(func(lc fx.Lifecycle) { lc.Append(h) }))
}

func TestWorkersOutliveServersAndNotPools(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		events := make(chan string, 10)
		say := func(event string) func() { return func() { synctest.Wait(); events <- event } }
		a := newApp(t, hookIn(fxdrain.Servers, fx.StartStopHook(say("+server"), say("-server"))),
			hookIn(fxdrain.Resources, fx.StartStopHook(say("+pool"), say("-pool"))))
		a.sup.Go("worker", func(ctx context.Context) error {
			events <- "+worker"
			<-ctx.Done()
			time.Sleep(time.Second)
			events <- "-worker"
			return fmt.Errorf("querying: %w", ctx.Err())
		})
		a.RequireStart()
		a.sup.Go("job", func(context.Context) error { events <- "job"; return nil })
		a.sup.Fail(nil)
		a.RequireStop()
		synctest.Wait()
		close(events)

		var got []string
		for event := range events {
			got = append(got, event)
		}
		if want := strings.Fields("+pool +worker +server job -server -worker -pool"); !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
		if a.sup.Err() != nil {
			t.Errorf("error %v; logs %v", a.sup.Err(), a.logs.All())
		}
	})
}

func TestAGoroutineThatComesLateRunsOrFailsTheStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, flushed := newApp(t), false
		a.sup.Go("batcher", func(ctx context.Context) error {
			<-ctx.Done()
			a.sup.Go("last batch", func(context.Context) error { time.Sleep(time.Second); flushed = true; return nil })
			return nil
		})
		a.RequireStart().RequireStop()
		if !flushed {
			t.Error("the stop was clean, and the last batch was dropped")
		}

		a = newApp(t, fx.Invoke(func(lc fx.Lifecycle, sup *fxfatal.Supervisor) {
			lc.Append(fx.StopHook(func() {
				sup.Go("receipt", func(context.Context) error { t.Error("it ran while the pools closed"); return nil })
			}))
		}))
		if err := a.RequireStart().Stop(t.Context()); err == nil || !strings.Contains(err.Error(), "receipt: it was not run") {
			t.Errorf("the stop returned %v", err)
		}
	})
}

func TestEveryKindOfFailureDrainsTheApp(t *testing.T) {
	work := func(run func(*app) error) func(*app) {
		return func(a *app) { a.sup.Go("relay", func(context.Context) error { return run(a) }) }
	}
	for want, fail := range map[string]func(*app){
		"broken":                  func(a *app) { a.sup.Fail(errBroken) },
		"relay: broken":           work(func(*app) error { return errBroken }),
		"relay: context canceled": work(func(*app) error { return context.Canceled }), // not by us
		"relay: panic: boom":      work(func(*app) error { panic("boom") }),
		"relay: the goroutine ex": work(func(*app) error { runtime.Goexit(); return nil }),
		"tick: panic: boom":       func(a *app) { time.AfterFunc(0, a.sup.Guard("tick", func() { panic("boom") })) },
		"logger.Fatal: no disk: broken": work(func(a *app) error {
			a.log.Fatal("no disk", zap.Error(errBroken))
			return errors.New("Fatal returned")
		}),
	} {
		t.Run(want, func(t *testing.T) {
			closed := make(chan struct{})
			a := newApp(t, hookIn(fxdrain.Resources, fx.StopHook(func() { close(closed) })))
			a.RequireStart()
			fail(a)
			<-closed
			if err := a.Stop(t.Context()); !errors.Is(err, a.sup.Err()) || !strings.HasPrefix(fmt.Sprint(a.sup.Err()), want) {
				t.Errorf("Stop returned %v, and Err %v", err, a.sup.Err())
			}
			records := a.logs.FilterMessage("fatal error").All()
			if len(records) != 1 || !strings.Contains(fmt.Sprint(records[0].ContextMap()["stack"]), "supervisor_test.go") {
				t.Errorf("logs: %v", records)
			}
		})
	}
}

func TestAFailureBeforeTheLoggerExistsFailsTheStart(t *testing.T) {
	a := newApp(t, fx.Module("early", fx.Invoke(func(s *fxfatal.Supervisor) {
		s.Go("never", func(context.Context) error { t.Error("a worker ran"); return nil })
		s.Fail(errBroken)
		s.Fail(errors.New("second"))
	})))
	if err := a.Start(t.Context()); !errors.Is(err, errBroken) || !errors.Is(a.sup.Err(), errBroken) {
		t.Errorf("Start returned %v, and Err %v", err, a.sup.Err())
	}
	if n := a.logs.FilterMessage("fatal error").Len(); n != 2 {
		t.Errorf("%d failures were logged", n)
	}
	if report, _ := a.seq.Report(); fmt.Sprint(report.Err) != "broken\nsecond" {
		t.Errorf("the report has %q", report.Err)
	}
}

func TestAFailureDuringTheStopFailsIt(t *testing.T) {
	a := newApp(t)
	a.sup.Go("flush", func(ctx context.Context) error { <-ctx.Done(); return errBroken })
	if err := a.RequireStart().Stop(t.Context()); !errors.Is(err, errBroken) {
		t.Errorf("error: %v", err)
	}
}

func TestAStuckWorkerIsNamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		closed := false
		a := newApp(t, hookIn(fxdrain.Resources, fx.StopHook(func() { closed = true })))
		a.sup.Go("deaf", func(context.Context) error { <-t.Context().Done(); return nil })
		a.sup.Go("polite", func(ctx context.Context) error { <-ctx.Done(); return nil })
		if err := a.RequireStart().Stop(context.Background()); !strings.HasSuffix(fmt.Sprint(err), `["deaf"]`) || !closed {
			t.Errorf("error %v; pool closed: %t", err, closed)
		}
		a.wantStack(t, "goroutines were abandoned", "TestAStuckWorkerIsNamed")
	})
}

func TestTerminationLog(t *testing.T) {
	for name, tc := range map[string]struct {
		act  func(*app)
		want string
	}{
		"clean":       {func(*app) {}, ""},
		"first cause": {func(a *app) { a.sup.Fail(errors.New("nats://token@broker")); a.sup.Fail(errBroken) }, "nats://***@broker"},
		"any module":  {func(a *app) { a.seq.Stop(errBroken) }, "broken"},
		"too long":    {func(a *app) { a.sup.Fail(errors.New("a" + strings.Repeat("é", 3000))) }, "a" + strings.Repeat("é", 2047)},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "termination-log")
			if err := os.WriteFile(path, nil, 0o600); err != nil {
				t.Fatal(err)
			}
			a := newApp(t, fx.Replace(fxfatal.Options{TerminationLog: path}))
			a.RequireStart()
			tc.act(a)
			err := a.Stop(t.Context())
			if got, _ := os.ReadFile(path); string(got) != tc.want || !utf8.Valid(got) || (err == nil) != (tc.want == "") {
				t.Errorf("the file holds %q; Stop returned %v", got, err)
			}
		})
	}
}

func TestAMissingTerminationLogIsNotCreated(t *testing.T) {
	path := filepath.Join(t.TempDir(), "absent")
	a := newApp(t, fx.Replace(fxfatal.Options{TerminationLog: path}))
	a.RequireStart()
	a.sup.Fail(errBroken)
	stopErr := a.Stop(t.Context())
	if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) || !errors.Is(stopErr, errBroken) {
		t.Errorf("Stat returned %v, and Stop %v", err, stopErr)
	}
}
