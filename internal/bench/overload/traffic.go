//go:build unix

package main

import (
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// patience is how long a client waits for its answer.
const patience = time.Second

// request makes one request and returns its status, or zero if it got none.
type request func(context.Context) int

// tally counts requests. A good one was answered with a 200 in time.
type tally struct{ sent, good, shed atomic.Int64 }

func (t *tally) send(do request, wait time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), wait)
	defer cancel()
	t.sent.Add(1)
	switch status := do(ctx); {
	case status == http.StatusServiceUnavailable:
		t.shed.Add(1)
	case status == http.StatusOK && ctx.Err() == nil:
		t.good.Add(1)
	}
}

// phase is Poisson arrivals at a rate. As real users do, they keep coming however slow the answers are.
type phase struct {
	rate   float64
	length time.Duration
}

// offer runs a warm-up, and then without a pause the phase that it counts.
func offer(do request, warmUp, counted phase) *tally {
	var wg sync.WaitGroup
	defer wg.Wait()
	random, next := rand.New(rand.NewPCG(1, 1)), time.Now()
	run := func(p phase) *tally {
		t := new(tally)
		for end := next.Add(p.length); next.Before(end); next = next.Add(time.Duration(random.ExpFloat64() / p.rate * 1e9)) {
			time.Sleep(time.Until(next))
			wg.Go(func() { t.send(do, patience) })
		}
		return t
	}
	run(warmUp)
	return run(counted)
}

// peak is the good answers a second that a few clients get, each waiting for its last.
func peak(do request, clients int) float64 {
	var t tally
	var wg sync.WaitGroup
	began := time.Now()
	for range clients {
		wg.Go(func() {
			for time.Since(began) < 2*time.Second {
				t.send(do, patience)
			}
		})
	}
	wg.Wait()
	return float64(t.good.Load()) / time.Since(began).Seconds()
}

const http1, http2, gRPC = "HTTP/1.1", "HTTP/2", "gRPC"

// newTransport keeps every connection that it opens, as a proxy would.
func newTransport(protocol string) *http.Transport {
	t := &http.Transport{MaxIdleConnsPerHost: 5000, Protocols: new(http.Protocols)}
	t.Protocols.SetHTTP1(protocol == http1)
	t.Protocols.SetUnencryptedHTTP2(protocol == http2)
	return t
}

// get puts a new number in place of an {id} in the URL each time.
func get(t *http.Transport, url string) request {
	return func(ctx context.Context) int {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, strings.Replace(url, "{id}", strconv.Itoa(rand.IntN(1e6)), 1), nil)
		if err != nil {
			return 0
		}
		resp, err := t.RoundTrip(req)
		if err != nil {
			return 0
		}
		defer resp.Body.Close()
		if _, err := io.Copy(io.Discard, resp.Body); err != nil {
			return 0
		}
		return resp.StatusCode
	}
}

// probe asks as the kubelet does: on a new connection each time, and waiting a second. The
// function that it returns ends that, and gives the most probes that failed in a row.
func probe(url string, period time.Duration) (stop func() int) {
	do := get(&http.Transport{DisableKeepAlives: true}, url)
	var inARow, most int
	end := repeat(period, func() {
		var t tally
		if t.send(do, time.Second); t.good.Load() > 0 {
			inARow = 0
		} else {
			inARow++
		}
		most = max(most, inARow)
	})
	return func() int { end(); return most }
}

// repeat calls f once in each period, until stop is called. stop waits for the last call.
func repeat(period time.Duration, f func()) (stop func()) {
	var stopped atomic.Bool
	var wg sync.WaitGroup
	wg.Go(func() {
		for tick := time.Tick(period); !stopped.Load(); <-tick {
			f()
		}
	})
	return func() { stopped.Store(true); wg.Wait() }
}
