package fxdrain_test

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxdrain"
)

func setenv(t *testing.T, vars string) {
	for v := range strings.SplitSeq(vars, ",") {
		name, value, _ := strings.Cut(v, "=")
		t.Setenv(name, value)
	}
}

func TestOptionsAreDefaultsThenEnvironmentThenDecorate(t *testing.T) {
	longer := fx.Decorate(func(o fxdrain.Options) fxdrain.Options { o.Timeout *= 2; return o })
	for _, tc := range []struct {
		vars     string
		decorate fx.Option
		want     [3]time.Duration
	}{
		{"DRAIN_TIMEOUT=", fx.Options(), [3]time.Duration{25, 5, 5}},
		{"DRAIN_TIMEOUT= 1m\r\n,DRAIN_DELAY=0", fx.Options(), [3]time.Duration{60, 0, 12}},
		{"DRAIN_TIMEOUT=5s,DRAIN_DELAY=4s", longer, [3]time.Duration{10, 4, 2}},
		{"DRAIN_RESERVE=3s", longer, [3]time.Duration{50, 5, 3}},
	} {
		t.Run(tc.vars, func(t *testing.T) {
			setenv(t, tc.vars)
			core, logs := observer.New(zap.InfoLevel)
			app := fx.New(fx.NopLogger, fxdrain.Module, fx.Supply(zap.New(core)), tc.decorate)
			if err := errors.Join(app.Start(t.Context()), app.Stop(t.Context())); err != nil {
				t.Fatal(err)
			}
			logged := logs.FilterMessage("starting").All()[0].ContextMap()
			for i, key := range []string{"timeout", "delay", "reserve"} {
				if logged[key] != tc.want[i]*time.Second {
					t.Errorf("%s is %v, want %ds", key, logged[key], tc.want[i])
				}
			}
		})
	}
}

func TestBadSettingsAreExplained(t *testing.T) {
	for vars, want := range map[string][]string{
		"DRAIN_TIMEOUT=30":                 {`DRAIN_TIMEOUT="30"`, "DRAIN_TIMEOUT=25s"},
		"DRAIN_SIGNALS=hup KILL":           {`(DRAIN_SIGNALS) has "KILL"`, "INT, HUP and QUIT"},
		"DRAIN_DELAY=s3cr3t-t0ken":         {"the value of DRAIN_DELAY (12 bytes, not shown) is not valid"},
		"DRAIN_TIMEOUT=0":                  {"DRAIN_TIMEOUT=0 is ambiguous"},
		"DRAIN_DELAY=5,DRAIN_RESERVE=soon": {"DRAIN_DELAY=5s", `DRAIN_RESERVE="soon"`},
		"DRAIN_DELAY=-1s":                  {"(DRAIN_DELAY) is -1s", "negative"},
		"DRAIN_TIMEOUT=10s,DRAIN_DELAY=8s": {"(DRAIN_TIMEOUT) is 10s", "(DRAIN_DELAY) is 8s", "(DRAIN_RESERVE) is 2s"},
	} {
		t.Run(vars, func(t *testing.T) {
			setenv(t, vars)
			wantError(t, fx.New(fx.NopLogger, fxdrain.Module).Start(t.Context()), want...)
		})
	}
}

func TestWiringMistakesAreExplained(t *testing.T) {
	wantError(t, fx.New(fx.NopLogger, in(fxdrain.Servers)).Err(), "fxdrain.Module is missing")
	wantError(t, fx.New(fx.NopLogger, fx.Module("infra", fxdrain.Module)).Err(), "move fxdrain.Module out of its fx.Module")
	wantError(t, fx.New(fx.NopLogger, fxdrain.Module, fxdrain.Module).Err(), "fxdrain.Options", "already provided")
	wantError(t, fx.New(fx.NopLogger, fxdrain.Module, in(17)).Err(), "Phase(17) is not a phase")
	own := fx.Decorate(func(lc fx.Lifecycle) fx.Lifecycle { return lc })
	wantError(t, fx.New(fx.NopLogger, fxdrain.Module, own).Err(), "fx.Lifecycle already decorated")
	if err := fx.ValidateApp(fx.NopLogger, fxdrain.Module, in(fxdrain.Servers)); err != nil {
		t.Error(err)
	}
}

// This is the fix that the table of wiring mistakes gives.
func TestAnAppMayDecorateTheLifecycleInsideAModule(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJournal()
		own := fx.Decorate(func(lc fx.Lifecycle) fx.Lifecycle { j.add("decorated"); return lc })
		stopCleanly(t, startApp(t, fx.Module("app", own, appends(j.hook("pool"))), in(fxdrain.Servers, j.hook("server"))))
		j.expect(t, "decorated +pool +server -server@5s -pool@5s")
	})
}
