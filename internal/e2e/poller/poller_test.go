package poller_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/e2e/poller"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// broker has jobs that say how long they take.
type broker struct {
	jobs chan string
	say  func(string)
}

func (b broker) Receive(ctx context.Context) (string, error) {
	select {
	case job := <-b.jobs:
		return job, nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func (b broker) Delete(_ context.Context, job string) error { b.say("deleted " + job); return nil }

func handle(ctx context.Context, job string) error {
	d, _ := time.ParseDuration(job)
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func TestThePollerDrainsInItsPhaseAndIsInTheReport(t *testing.T) {
	for job, want := range map[string]string{
		"8s": "[deleted 1s@1m1s deleted 8s@1m9s pool closed@1m9s] {1 0 0} <nil>",
		"1h": "[deleted 1s@1m1s pool closed@1m22s] {0 1 0} 1 jobs were abandoned",
	} {
		synctest.Test(t, func(t *testing.T) {
			born := time.Now()
			var events []string
			b := broker{make(chan string, 3), func(event string) { events = append(events, fmt.Sprint(event, "@", time.Since(born))) }}
			b.jobs <- "1s"
			b.jobs <- job
			b.jobs <- "2s"
			var seq *fxdrain.Sequence
			var probes *fxhealth.Probes
			app := fxtest.New(t, fx.NopLogger, poller.Module, fxdrain.Module, fxhealth.Module, draintest.Option,
				fx.Supply(zap.NewNop(), poller.Handler(handle), fx.Annotate(b, fx.As(new(poller.Broker)))), fx.Populate(&seq, &probes),
				fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StopHook(func() { b.say("pool closed") })) }))
			time.AfterFunc(time.Minute, probes.Hold("warming"))
			app.RequireStart()
			time.Sleep(62 * time.Second)
			err := app.Stop(context.Background())

			report, _ := seq.Report()
			if got := fmt.Sprint(events, report.Tallies["jobs"], err); got != want || len(b.jobs) != 1 {
				t.Errorf("got  %s\nwant %s", got, want)
			}
			if h := report.Hooks[1]; h.Phase != fxdrain.Consumers || !strings.Contains(h.Name, "poller") {
				t.Errorf("hooks: %+v", report.Hooks)
			}
		})
	}
}

// The manual offers this module as one to copy.
func TestThePollerImportsOnlyWhatUsersCan(t *testing.T) {
	source, err := os.ReadFile("poller.go")
	if err != nil || strings.Contains(string(source), "/internal/") {
		t.Errorf("poller.go cannot be read, or imports an internal package: %v", err)
	}
}
