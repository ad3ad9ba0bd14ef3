//go:build unix

package main

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhttp"
)

// Each limiter learns a scenario's usual traffic for warmUp, and is then scored.
const warmUp, scored = 10 * time.Second, 20 * time.Second

type scenario struct {
	name          string
	before, after float64 // requests a second
	capacity      float64 // the most that can be served after the warm-up
	backend       func() func()
}

var scenarios = []scenario{
	{"a pool of 10 × 20 ms at twice its capacity", 350, 1000, 500, func() func() { return pool(10, 20) }},
	{"a pool of 200 × 200 ms at twice its capacity", 700, 2000, 1000, func() func() { return pool(200, 200) }},
	{"no overload: a dependency slows from 20 to 200 ms", 350, 350, math.Inf(1), func() func() {
		began := time.Now()
		return func() { sleepEither(time.Since(began) < warmUp, 20, 200) }
	}},
	{"no overload: one route takes 2 ms, or one time in ten 600 ms", 500, 500, math.Inf(1), func() func() {
		return func() { sleepEither(rand.N(10) > 0, 2, 600) }
	}},
}

// sleep takes a log-normal time with a mean of ms.
func sleep(ms float64) {
	const sigma = .15
	time.Sleep(time.Duration(ms * 1e6 * math.Exp(sigma*(rand.NormFloat64()-sigma/2))))
}

func sleepEither(first bool, ms, otherwise float64) {
	if !first {
		ms = otherwise
	}
	sleep(ms)
}

func pool(size int, ms float64) func() {
	slots := make(chan struct{}, size)
	return func() {
		slots <- struct{}{}
		sleep(ms)
		<-slots
	}
}

// peers compares us with failsafe-go. The backends only sleep and there are no sockets, so all run at once.
func peers() error {
	results := make([][2]*tally, len(scenarios))
	var wg sync.WaitGroup
	for i, s := range scenarios {
		adaptive, err := ours(s.backend())
		if err != nil {
			return err
		}
		for side, do := range []request{adaptive, failsafe(s.backend())} {
			wg.Go(func() { results[i][side] = offer(do, phase{s.before, warmUp}, phase{s.after, scored}) })
		}
	}
	wg.Wait()
	fmt.Println("| answers in time, as a percentage of the possible | ours | failsafe-go | we shed | it shed |\n| --- | --- | --- | --- | --- |")
	for i, s := range scenarios {
		us, peer := results[i][0], results[i][1]
		possible := min(float64(us.sent.Load()), s.capacity*scored.Seconds()) / 100
		fmt.Printf("| %s | %.0f | %.0f | %d | %d |\n", s.name,
			float64(us.good.Load())/possible, float64(peer.good.Load())/possible, us.shed.Load(), peer.shed.Load())
	}
	return nil
}

func ours(backend func()) (request, error) {
	var server *fxhttp.Server
	handler := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { backend() })
	err := fx.New(fxdrain.Module, fxhttp.Module, draintest.Option, fx.NopLogger, fx.Supply(zap.NewNop()), fx.Populate(&server),
		fx.Provide(fxhttp.AsRoute(func() fxhttp.Route { return fxhttp.Route{Pattern: "/", Handler: handler} }))).Err()
	return func(ctx context.Context) int {
		// A server sees its client hang up, and never the client's deadline.
		connected, hangUp := context.WithCancel(context.Background())
		defer hangUp()
		defer context.AfterFunc(ctx, hangUp)()
		w := httptest.NewRecorder()
		server.ServeHTTP(w, httptest.NewRequestWithContext(connected, http.MethodGet, "/", nil))
		return w.Code
	}, err
}

// failsafe is its adaptive limiter with the default settings, which is the like of ours: no number is tuned.
func failsafe(backend func()) request {
	limiter := adaptivelimiter.NewBuilder[any]().Build()
	return func(ctx context.Context) int {
		permit, ok := limiter.TryAcquirePermit()
		if !ok {
			return http.StatusServiceUnavailable
		}
		if backend(); ctx.Err() != nil {
			permit.Drop()
		} else {
			permit.Record()
		}
		return http.StatusOK
	}
}
