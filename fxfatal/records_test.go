package fxfatal_test

import (
	"context"
	"fmt"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxfatal"
	"github.com/fxgrace/fxgrace/fxhealth"
)

func awaitOutcome(outcomes <-chan error) error { return <-outcomes }

func TestPeriodicWorkThatFailsOrHangsIsShown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var probes *fxhealth.Probes
		outcomes := make(chan error)
		a := newApp(t, fxhealth.Module, fx.Populate(&probes), fx.Module("before fxfatal's", fx.Invoke(func(sup *fxfatal.Supervisor) {
			sup.Every("sweep", time.Minute, func(context.Context) error { return awaitOutcome(outcomes) })
		})))
		a.RequireStart()
		a.sup.Every("sweep", time.Minute, takes(0, nil)) // a healthy namesake must hide nothing
		a.sup.Every("later", time.Minute, takes(2*time.Minute, nil))
		shows := func(want string) {
			t.Helper()
			synctest.Wait()
			answer := httptest.NewRecorder()
			probes.ServeHTTP(answer, httptest.NewRequest("GET", "/health/ready", nil))
			if answer.Code != 200 || !strings.Contains(answer.Body.String(), `{"periodic later":"ok","periodic sweep":"`+want+`"}`) {
				t.Errorf("got %d %s, want %s", answer.Code, answer.Body, want)
			}
		}

		time.Sleep(3*time.Minute - time.Second)
		shows("ok")
		time.Sleep(401 * time.Minute) // to a second before a run of "later" ends, so that the stop can wait for it
		shows("hung")
		a.wantStack(t, "a periodic run seems to hang", "awaitOutcome")

		outcomes <- errBroken
		shows("failing")
		if failed := a.logs.FilterMessage("a periodic run failed").All(); !strings.Contains(fmt.Sprint(failed[0].ContextMap()["stack"]), "records_test.go") {
			t.Errorf("the failure's record has no stack: %v", failed)
		}
		close(outcomes)
		shows("ok")
		a.RequireStop()
	})
}
