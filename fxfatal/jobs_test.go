package fxfatal_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// takes is work that lasts d unless it is cancelled.
func takes(d time.Duration, result error) func(context.Context) error {
	return func(ctx context.Context) error {
		select {
		case <-time.After(d):
			return result
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func TestOnceStopsTheAppAndIsCleanOnlyIfEveryJobWas(t *testing.T) {
	type jobs = []func(context.Context) error
	for name, tc := range map[string]struct {
		jobs      jobs
		interrupt time.Duration
		stopsAt   time.Duration
		want      string
	}{
		"all succeed": {jobs{takes(0, nil), takes(time.Hour, nil)}, 0, time.Hour, "<nil>"},
		"one fails":   {jobs{takes(time.Second, errBroken), takes(time.Hour, nil)}, 0, time.Second, "job0: broken\njob1: context canceled"},
		"one panics":  {jobs{func(context.Context) error { panic("boom") }}, 0, 0, "job0: panic: boom"},
		"interrupted": {jobs{takes(time.Hour, nil)}, time.Minute, time.Minute, "job0: context canceled"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				a, born := newApp(t), time.Now()
				for i, job := range tc.jobs {
					a.sup.Once(fmt.Sprint("job", i), job)
				}
				a.RequireStart()
				if tc.interrupt > 0 {
					time.AfterFunc(tc.interrupt, func() { a.seq.Stop(nil) })
				}
				<-a.seq.Draining()
				if err := a.Stop(context.Background()); fmt.Sprint(err) != tc.want || time.Since(born) != tc.stopsAt {
					t.Errorf("stopped after %v with %v", time.Since(born), err)
				}
			})
		})
	}
}

func TestOnceAndEveryRunNothingInAnAppThatFailsToStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newApp(t, hookIn(fxdrain.Readiness, fx.StartHook(func() error { time.Sleep(time.Second); return errBroken })))
		ran := func(context.Context) error { t.Error("it ran"); return nil }
		a.sup.Once("migrate", ran)
		a.sup.Every("sweep", time.Millisecond, ran)
		if err := a.Start(context.Background()); !errors.Is(err, errBroken) || !strings.Contains(err.Error(), "migrate: it was not run") {
			t.Errorf("error: %v", err)
		}
	})
}

// The job ends before main has begun to wait, so fx keeps only the last Shutdown.
func TestACleanStopKeepsTheExitCodeThatAJobGaveFx(t *testing.T) {
	var shutdowner fx.Shutdowner
	a := newApp(t, fx.Populate(&shutdowner))
	a.sup.Once("check", func(context.Context) error { return shutdowner.Shutdown(fx.ExitCode(3)) })
	defer a.RequireStart().RequireStop()
	testkit.Until(t, "the stop has ended", func() bool { _, ended := a.seq.Report(); return ended })
	if code := testkit.Receive(t, a.Wait()).ExitCode; code != 3 {
		t.Errorf("the exit code is %d", code)
	}
}

func TestAJobThatComesTooLateFailsTheStop(t *testing.T) {
	var a *app
	a = newApp(t, hookIn(fxdrain.Resources, fx.StopHook(func() { a.sup.Once("late", takes(0, nil)) })))
	if err := a.RequireStart().Stop(t.Context()); !strings.Contains(fmt.Sprint(err), "late: it was not run") {
		t.Errorf("error: %v", err)
	}
}

func TestEveryOutlivesErrorsAndNeverOverlaps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, born := newApp(t), time.Now()
		var began []time.Duration
		runs := []func(context.Context) error{takes(0, errBroken), takes(0, errBroken), takes(35*time.Second, nil), takes(0, nil), takes(15*time.Second, nil)}
		a.sup.Every("relay", 10*time.Second, func(ctx context.Context) error {
			began = append(began, time.Since(born))
			return runs[len(began)-1](ctx)
		})
		workerEnded := make(chan time.Duration, 1)
		a.sup.Go("worker", func(ctx context.Context) error { <-ctx.Done(); workerEnded <- time.Since(born); return nil })
		a.RequireStart()
		time.Sleep(61 * time.Second)
		// The last run ends at 75 s, with a tick due that must not be taken.
		if err := a.Stop(context.Background()); err != nil || fmt.Sprint(began, <-workerEnded) != "[0s 10s 20s 55s 1m0s] 1m15s" {
			t.Errorf("runs began at %v; error %v", began, err)
		}
		failed := a.logs.FilterMessage("a periodic run failed").All()
		if len(failed) != 2 || failed[1].ContextMap()["failuresInARow"] != int64(2) {
			t.Errorf("logs: %v", failed)
		}
	})
}

func TestARunThatOutlastsTheWorkDeadlineFailsTheStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, born := newApp(t), time.Now()
		var cancelled time.Duration
		a.sup.Every("idle", time.Hour, takes(0, nil))
		a.sup.Every("slow", time.Hour, func(ctx context.Context) error {
			if err := takes(time.Hour, nil)(ctx); errors.Is(err, fxdrain.ErrDeadline) {
				cancelled = time.Since(born)
			}
			return nil
		})
		a.RequireStart()
		synctest.Wait()
		if err := a.Stop(context.Background()); !strings.Contains(fmt.Sprint(err), `cut short: ["slow"]`) || cancelled.Truncate(time.Second) != 20*time.Second {
			t.Errorf("cancelled after %v; error %v", cancelled, err)
		}
		a.wantStack(t, "periodic runs were cut short", "takes")
	})
}

func TestEveryFailsTheAppForAPanicOrABadPeriod(t *testing.T) {
	for want, period := range map[string]time.Duration{"sweep: panic: boom": time.Hour, "sweep: the period given to Every is 30ns": 30} {
		a := newApp(t)
		a.RequireStart()
		a.sup.Every("sweep", period, func(context.Context) error { panic("boom") })
		<-a.seq.Draining()
		if err := a.Stop(t.Context()); !strings.HasPrefix(fmt.Sprint(err), want) {
			t.Errorf("error: %v", err)
		}
	}
}
