package fxdrain_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
)

func TestAFailureWaitsForProbesAsWellAsRouting(t *testing.T) {
	for timeout, want := range map[string]string{
		"25s": "-server@10s -handler@20s",
		"10s": "-server@6s -handler@8s", // a third of the 3s between the delay and the reserve
	} {
		t.Setenv("DRAIN_TIMEOUT", timeout)
		synctest.Test(t, func(t *testing.T) {
			j := newJournal()
			a := startApp(t, in(fxdrain.Servers, j.patient("handler"), fx.StopHook(func() { j.add("-server") })))
			a.seq.Stop(errors.New("broken"))
			wantError(t, a.Stop(context.Background()), "broken")
			j.expect(t, want)
		})
	}
}
