package fxdrain_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/event"
)

func TestModulesShareCountersByName(t *testing.T) {
	var a *app
	count := func(name string, n int) fx.Hook { return fx.StopHook(func() { a.seq.Counter(name).AddFinished(n) }) }
	a = startApp(t, appends(count("records", 2), count("records", 3), count("requests", 7)))
	a.seq.Counter("records").AddFinished(100) // before the stop
	stopCleanly(t, a)
	report, _ := a.seq.Report()
	if got := fmt.Sprint(report.Tallies); got != "map[records:{5 0 0} requests:{7 0 0}]" {
		t.Errorf("report: %s", got)
	}
	logged := a.logs.FilterMessage("stopped").All()[0].ContextMap()
	if got := fmt.Sprint(logged["tallies"]); got != "map[records:map[abandoned:0 finished:5] requests:map[abandoned:0 finished:7]]" {
		t.Errorf("log: %s", got)
	}
}

func TestAbandonedWorkFailsTheStopEvenIfNoHookSaysSo(t *testing.T) {
	a := startApp(t)
	a.seq.Counter("records").AddAbandoned(2)
	wantError(t, a.Stop(t.Context()), "2 records were abandoned")
}

func TestEveryObserverGetsTheOutcomeAndNoneCanHideTheReport(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, broken := startApp(t), errors.New("broken")
		seen := make(chan error, 2)
		a.seq.OnOutcome(func(fxdrain.Report) { <-t.Context().Done() })
		a.seq.OnOutcome(func(r fxdrain.Report) { seen <- r.Err })
		a.seq.OnOutcome(func(r fxdrain.Report) { seen <- r.Err; panic("boom") })
		a.seq.Stop(broken)
		wantError(t, a.Stop(context.Background()), "OnOutcome: abandoned", "OnOutcome: panic: boom")
		if first, second := <-seen, <-seen; !errors.Is(first, broken) || !errors.Is(second, broken) || a.logs.FilterMessage("stopped with failures").Len() != 1 {
			t.Errorf("logs: %v", a.logs.All())
		}
	})
}

func TestTheDelayNeedsEveryConditionOfReadiness(t *testing.T) {
	for second, want := range map[bool]string{true: "-5s/500ms@5s", false: "-0s/500ms"} {
		synctest.Test(t, func(t *testing.T) {
			j := newJournal()
			var a *app
			a = newApp(t, in(fxdrain.Servers, fx.StopHook(func() { j.add(fmt.Sprintf("-%v/%v", a.seq.Delay(), a.seq.Unwind())) })))
			a.seq.ReadyWhen(func() bool { return true })
			a.seq.ReadyWhen(func() bool { return second })
			if early := event.Fired(a.seq.Started()); a.Start(context.Background()) != nil || early || !event.Fired(a.seq.Started()) {
				t.Error("Started is wrong")
			}
			stopCleanly(t, a)
			j.expect(t, want)
		})
	}
}

func TestABrokenConditionOfReadinessCostsNoHookAndKeepsTheDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t, in(fxdrain.Servers, j.slow("server", 0)))
		a.seq.ReadyWhen(func() bool { panic("boom") })
		wantError(t, a.Stop(context.Background()), "ReadyWhen: panic: boom")
		j.expect(t, "-server@5s")
	})
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		a := startApp(t, in(fxdrain.Servers, j.slow("server", 0)))
		a.seq.ReadyWhen(func() bool { <-t.Context().Done(); return true })
		stopCleanly(t, a)
		j.expect(t, "-server@5.1s")
	})
}
