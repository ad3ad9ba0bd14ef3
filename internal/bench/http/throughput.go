package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"slices"
	"strconv"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/bench/measure"
	"github.com/fxgrace/fxgrace/internal/load"
)

// rate runs load and returns its successful requests a second, once it is warm.
func rate(cfg load.Config, warm time.Duration, during func()) float64 {
	cfg.Path, cfg.MaxDuration = path, time.Minute
	run, err := load.Start(context.Background(), cfg)
	must(err)
	time.Sleep(warm)
	before, began := run.Result().OK, time.Now()
	during()
	perSecond := float64(run.Result().OK-before) / time.Since(began).Seconds()
	if result := run.Stop(); result.Failed > result.Failures[load.Status(http.StatusServiceUnavailable)] {
		log.Fatal(result)
	}
	return perSecond
}

func loopback() {
	throughput(ours(noop, typical(passThrough)), bare(noop, passThrough)).
		AtLeast("loopback requests a second with a no-op middleware, against bare net/http with the same", 0.93)
	throughput(ours(reply, typical(passThrough)), bare(reply, passThrough)).
		AtLeast("the same, with a handler that sets a header and writes a body", 0.93)
	throughput(ours(reply, typical(wrapWriter)), bare(reply, wrapWriter)).
		AtLeast("that handler, with a middleware that wraps the writer", 0.93)
}

// plain is loopback with no middleware.
func plain() {
	throughput(ours(noop), bare(noop)).AtLeast("loopback requests a second with no middleware, against bare net/http", 0.95)
	throughput(ours(reply), bare(reply)).AtLeast("the same, with a handler that sets a header and writes a body", 0.95)
}

// throughput compares two servers under 32 keep-alive clients, and stops them.
func throughput(a, b server) measure.Result {
	defer a.stop()
	defer b.stop()
	side := func(s server) func() float64 {
		return func() float64 {
			return rate(load.Config{Addr: s.addr, Clients: 32}, 20*time.Millisecond, func() { time.Sleep(80 * time.Millisecond) })
		}
	}
	return measure.Compare(101, side(a), side(b))
}

func overload() {
	const limit = 50
	s := ours(func(w http.ResponseWriter, r *http.Request) { time.Sleep(5 * time.Millisecond); reply(w, r) },
		fx.Decorate(func(o fxhttp.Options) fxhttp.Options { o.MaxInFlight = limit; return o }))
	defer s.stop()

	honour := func(r load.Response) {
		seconds, _ := strconv.Atoi(r.Header.Get("Retry-After"))
		time.Sleep(time.Duration(seconds) * time.Second)
	}
	// A new connection each time, as the kubelet makes.
	prober := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	var probes measure.Sample
	probe := func(times int) {
		for range times {
			began := time.Now()
			resp, err := prober.Get("http://" + s.addr + "/health/ready")
			must(err)
			if must(resp.Body.Close()); resp.StatusCode != http.StatusOK {
				log.Fatalf("the ready probe answered %s", resp.Status)
			}
			probes = append(probes, time.Since(began).Seconds()*1000)
			time.Sleep(20 * time.Millisecond)
		}
	}
	side := func(clients, times int) func() float64 {
		return func() float64 {
			return rate(load.Config{Addr: s.addr, Clients: clients, OnResponse: honour}, 200*time.Millisecond, func() { probe(times) })
		}
	}
	measure.Compare(5, side(10*limit, 100), side(limit, 50)).AtLeast("successful requests a second with ten times the clients admitted, against our peak", 0.9)
	fmt.Printf("| ms for the slowest of %d probes meanwhile | %.3g | | | at most 1000 | %s |\n", len(probes), slices.Max(probes), yes(slices.Max(probes) <= 1000))
}
