package e2e

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxfatal"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/queuetest"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	modules = []fx.Option{fxdrain.Module, fxfatal.Module, fxhealth.Module, fxhttp.Module, fxqueue.Module}
	quiet   = fx.Options(draintest.Option, fx.NopLogger, fx.Provide(zap.NewNop), fx.StartTimeout(testkit.Patience))
)

func TestEveryOrderOfTheModules(t *testing.T) {
	t.Parallel()
	broker := queuetest.Start(t)
	js := natstest.Connect(t, broker.URL())
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
	defer cancel()
	if _, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "WORK"}); err != nil {
		t.Fatal(err)
	}
	if _, err := js.Publish(ctx, "WORK", nil); err != nil { // it waits for each app's consumer
		t.Fatal(err)
	}
	for batch := range slices.Chunk(slices.Collect(testkit.Permutations(len(modules))), 15) {
		var wg sync.WaitGroup
		for _, order := range batch {
			name := strings.ReplaceAll(strings.Trim(fmt.Sprint(order), "[]"), " ", "")
			wg.Go(func() { t.Run(name, func(t *testing.T) { testOrder(t, order, name, broker) }) })
		}
		wg.Wait()
	}
}

// testOrder stops an app while it has a request and a message in hand.
func testOrder(t *testing.T, order []int, name string, broker *queuetest.Server) {
	var (
		events   = make(chan string, 20)
		busy     = make(chan struct{}, 3)
		seq      *fxdrain.Sequence
		server   *fxhttp.Server
		probes   *fxhealth.Probes
		answered = make(chan error, 1)
	)
	readiness := func() int {
		w := httptest.NewRecorder()
		probes.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/health/ready", nil))
		return w.Code
	}
	work := func(ctx context.Context) {
		events <- "+work"
		busy <- struct{}{}
		<-seq.Draining()
		events <- fmt.Sprint("-work:", readiness(), ":", ctx.Err())
	}
	pool := func(lc fx.Lifecycle) {
		look := func(event string) { events <- fmt.Sprint(event, readiness()) }
		lc.Append(fx.StartStopHook(func() {
			if server.Addr() != nil {
				t.Error("the server was listening before a pool had started")
			}
			look("+pool:")
		}, func() { look("-pool:") }))
	}
	type constructed struct{}

	options := []fx.Option{quiet, broker.Option(), fx.Populate(&seq, &server, &probes), fx.Invoke(pool),
		fx.Provide(
			func(lc fx.Lifecycle) constructed { pool(lc); return constructed{} },
			fxhttp.AsRoute(func(constructed) fxhttp.Route {
				return fxhttp.Route{Pattern: "/", Timeout: -1, Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { work(r.Context()) })}
			}),
			fxqueue.AsConsumer(func(constructed) fxqueue.Consumer {
				return fxqueue.Consumer{Stream: "WORK", Name: name, Handle: func(ctx context.Context, _ *fxqueue.Message) error { work(ctx); return nil }}
			}),
		),
		fx.Invoke(func(s *fxfatal.Supervisor) {
			s.Go("worker", func(ctx context.Context) error {
				events <- "+work"
				busy <- struct{}{}
				<-ctx.Done()
				events <- "-worker"
				return nil
			})
		}),
	}
	for i, m := range order {
		if options = append(options, modules[m]); i == order[0] { // so that it takes every position
			options = append(options, fx.Module("unrelated", fx.Invoke(pool)))
		}
	}
	app := fxtest.New(t, options...).RequireStart()
	go func() {
		resp, err := (&http.Client{Timeout: time.Minute}).Get("http://" + server.Addr().String())
		if err == nil {
			if resp.Body.Close(); resp.StatusCode != http.StatusOK {
				err = fmt.Errorf("status %d", resp.StatusCode)
			}
		}
		answered <- err
	}()
	for range cap(busy) {
		testkit.Receive(t, busy)
	}
	app.RequireStop()
	if err := testkit.Receive(t, answered); err != nil {
		t.Error(err)
	}

	var got []string
	for len(events) > 0 {
		got = append(got, <-events)
	}
	want := strings.Fields(`+pool:503 +pool:503 +pool:503 +work +work +work -work:503:<nil> -work:503:<nil> -worker -pool:503 -pool:503 -pool:503`)
	if !slices.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestEachModuleNeedsOnlyFxdrain(t *testing.T) {
	t.Parallel()
	broker := queuetest.Start(t)
	for _, module := range append(slices.Clone(modules[1:]), fxhttp.Admin) {
		var seq *fxdrain.Sequence
		fxtest.New(t, quiet, broker.Option(), fxdrain.Module, fx.Module("nested", module), fx.Populate(&seq)).RequireStart().RequireStop()
		if report, _ := seq.Report(); len(report.Hooks) == 0 {
			t.Errorf("%.30s stopped nothing", module)
		}
		if err := fx.New(quiet, module).Err(); !strings.Contains(fmt.Sprint(err), "fxdrain.Module is missing") {
			t.Errorf("%.30s alone: %v", module, err)
		}
		if err := fx.New(quiet, fxdrain.Module, module, module).Err(); !strings.Contains(fmt.Sprint(err), "already provided") {
			t.Errorf("%.30s twice: %v", module, err)
		}
	}
}
