package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/go-chi/chi/v5"
	chimiddleware "github.com/go-chi/chi/v5/middleware"

	"github.com/fxgrace/fxgrace/internal/bench/measure"
)

// request times ServeHTTP alone, with no socket.
func request() {
	compare := func(what string, m middleware) {
		s := ours(noop, typical(m))
		defer s.stop()
		measure.Compare(41, nanoseconds(s.handler), nanoseconds(guardedChi(noop, m))).AtMost(what, 1)
	}
	compare("ns for a request with a no-op middleware, against chi with its four and the same", passThrough)
	compare("the same, with a middleware that wraps the writer", wrapWriter)

	s := ours(noop)
	defer s.stop()
	measure.Compare(41, nanoseconds(s.handler), nanoseconds(guardedChi(noop))).AtMost("ns with no middleware, against chi with its four", 0.6)

	mine, theirs := testing.AllocsPerRun(1000, caller(s.handler)), testing.AllocsPerRun(1000, caller(guardedChi(noop)))
	fmt.Printf("| allocations for that request | %g | %g | | at most 4 | %s |\n", mine, theirs, yes(mine <= 4))

	done := func(_ http.ResponseWriter, r *http.Request) {
		select {
		case <-r.Context().Done():
		default:
		}
	}
	s = ours(done)
	defer s.stop()
	measure.Compare(41, nanoseconds(s.handler), nanoseconds(guardedChi(done))).AtMost("ns when the handler uses its context's `Done`", 1.15)
}

func yes(met bool) string {
	if met {
		return "yes"
	}
	return "no"
}

func guardedChi(h http.HandlerFunc, around ...middleware) http.Handler {
	r := chi.NewRouter()
	r.Use(around...)
	r.Use(chimiddleware.Recoverer, chimiddleware.Throttle(10_000), chimiddleware.RequestSize(1<<20), chimiddleware.Timeout(25*time.Second))
	r.Get(path, h)
	return r
}

// cancellable is what net/http gives a request. A context that cannot end is cheaper to derive from.
var cancellable, _ = context.WithCancel(context.Background())

func caller(h http.Handler) func() {
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(cancellable, http.MethodGet, path, nil)
	return func() { h.ServeHTTP(w, r) }
}

func nanoseconds(h http.Handler) func() float64 {
	const calls = 20_000
	call := caller(h)
	return func() float64 {
		began := time.Now()
		for range calls {
			call()
		}
		return float64(time.Since(began)) / calls
	}
}
