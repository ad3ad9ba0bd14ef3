package fxdrain_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
)

func TestAFailedStartStopsWhatHadStarted(t *testing.T) {
	for phase, want := range map[fxdrain.Phase]string{
		fxdrain.Telemetry: "+admin -admin",
		fxdrain.Resources: "+admin +pool -pool -admin",
		fxdrain.Consumers: "+admin +pool +server -server -pool -admin",
	} {
		synctest.Test(t, func(t *testing.T) {
			j, refused := newJournal(), errors.New("refused")
			a := newApp(t, in(fxdrain.Telemetry, j.hook("admin")), in(fxdrain.Resources, j.hook("pool")),
				in(fxdrain.Servers, j.hook("server")), in(fxdrain.Readiness, j.hook("ready")),
				in(phase, fx.StartStopHook(func() error { return refused }, func() { j.add("-failed") })))
			if err := a.Start(context.Background()); !errors.Is(err, refused) {
				t.Errorf("error: %v", err)
			}
			stopCleanly(t, a)
			j.expect(t, want)
		})
	}
}

func TestAFailedStartReturnsTheRollbacksErrorsToo(t *testing.T) {
	a := newApp(t, appends(fx.StopHook(closePool), fx.StartHook(func() { panic("boom") })))
	wantError(t, a.Start(t.Context()), "OnStart hook", "panic: boom", "closePool", "leak")
}

func TestAStartThatTimesOutIsRolledBackBeforeStartReturns(t *testing.T) {
	for name, tc := range map[string]struct {
		third func(ctx, test context.Context) error
		want  string
	}{
		"gives way":   {func(ctx, _ context.Context) error { <-ctx.Done(); return ctx.Err() }, "+a +b -b@12s -a@12s"},
		"hangs":       {func(_, test context.Context) error { <-test.Done(); return nil }, "+a +b -b@13.485s -a@13.485s"},
		"ends, later": {func(_, _ context.Context) error { time.Sleep(13 * time.Second); return nil }, "+a +b -c@13s -b@13s -a@13s"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				j := newJournal()
				third := fx.StartStopHook(func(ctx context.Context) error { return tc.third(ctx, t.Context()) }, func() { j.add("-c") })
				a := newApp(t, appends(j.hook("a"), j.hook("b"), third, j.hook("d")))
				ctx, cancel := context.WithTimeout(context.Background(), a.StartTimeout())
				defer cancel()
				wantError(t, a.Start(ctx), "timed out in OnStart hook", "TestAStartThatTimesOut", "fx.StartTimeout")
				j.expect(t, tc.want)
			})
		})
	}
}

func TestAFailureDuringTheStartCancelsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := newApp(t, in(fxdrain.Servers, j.hook("server")),
			appends(j.hook("pool"), fx.StartHook(func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() })))
		time.AfterFunc(time.Second, func() { a.seq.Stop(errors.New("fatal")) })
		wantError(t, a.Start(context.Background()), "fatal")
		j.expect(t, "+pool -pool@1s")
	})
}

func TestACleanStopWaitsForTheStartToFinish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t, in(fxdrain.Consumers, j.hook("consumer")), fx.Invoke(func(lc fx.Lifecycle, seq *fxdrain.Sequence) {
			lc.Append(fx.StartHook(func() { seq.Stop(nil) }))
		}))
		<-a.seq.Draining()
		stopCleanly(t, a)
		j.expect(t, "+consumer -consumer")
	})
}

func TestAFailureBeforeTheStartStartsNothing(t *testing.T) {
	j, early := newJournal(), errors.New("early")
	a := newApp(t, in(fxdrain.Telemetry, j.hook("admin")), appends(j.hook("pool")))
	a.seq.Stop(early)
	if err := a.Start(t.Context()); !errors.Is(err, early) {
		t.Errorf("error: %v", err)
	}
	j.expect(t, "")
}

func TestTheStartsDeadlineIsHarmlessOnceStarted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newApp(t)
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		if err := a.Start(ctx); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		stopCleanly(t, a)
		wantError(t, a.Start(context.Background()), "starts only once")
	})
}

// The two calls wake at the same moment, and neither may take the error from the other.
func TestAStopThatInterruptsTheStartFailsBothCalls(t *testing.T) {
	for range 20 {
		synctest.Test(t, func(t *testing.T) {
			a := newApp(t, in(fxdrain.Resources, fx.StartHook(func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() })))
			started := make(chan error)
			go func() { started <- a.Start(context.Background()) }()
			synctest.Wait()
			if stopErr, startErr := a.Stop(context.Background()), <-started; stopErr == nil || startErr == nil {
				t.Errorf("app.Start returned %v, and app.Stop %v", startErr, stopErr)
			}
		})
	}
}
