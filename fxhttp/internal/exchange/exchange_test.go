package exchange

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/limiter"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// These tests have a recorder for a client, and virtual time. Package fxhttp has those with sockets.

// ticket is an Admission that notes what it is told, and when.
type ticket struct {
	began       time.Time
	streamsFull bool

	mu   sync.Mutex
	told []string
}

func (a *ticket) note(what string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.told = append(a.told, fmt.Sprint(what, "@", time.Since(a.began)))
}

func (a *ticket) Report(o limiter.Outcome) {
	a.note([]string{limiter.Answered: "answered", limiter.ClientLeft: "left", limiter.Failed: "failed"}[o])
}
func (a *ticket) Release() { a.note("released") }

func (a *ticket) BecomeStream() Admission {
	if a.streamsFull {
		return nil
	}
	a.note("stream")
	return a
}

func newTestGuard(ctx context.Context, middleware bool) *Guard {
	return NewGuard(Config{
		Log: zap.NewNop(), Limits: &serve.LimitLog{Log: zap.NewNop()}, Streams: serve.NewStreams(ctx, serve.DefaultTimers()),
		ErrorBody: JSONBody, HasMiddleware: middleware, WriteStallTimeout: time.Minute, Timers: DefaultTimers(),
	})
}

// script is a handler that does one step for each word.
func script(steps string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		for step := range strings.FieldsSeq(steps) {
			switch step {
			case "events":
				w.Header().Set("Content-Type", "text/event-stream")
			case "write":
				_, _ = io.WriteString(w, "x")
			case "read":
				_, _ = io.Copy(io.Discard, r.Body)
			case "wait":
				<-r.Context().Done()
			case "leave":
				<-Draining(r.Context())
			case "panic":
				panic("boom")
			default:
				d, _ := time.ParseDuration(step)
				time.Sleep(d)
			}
		}
	}
}

func TestWhatTheClientTheMiddlewareAndTheAdmissionGet(t *testing.T) {
	for name, tc := range map[string]struct {
		steps            string
		own, streamsFull bool
		want             string // with a timeout of 10 s, and streams sent away at 60 s with 5 s of grace
	}{
		"an answer":               {steps: "1s write", want: "200 [answered@1s released@1s]"},
		"a hang":                  {steps: "30s write", want: "504 [failed@30s released@30s]"},
		"a panic":                 {steps: "panic", want: "500 [answered@0s released@0s]"},
		"a panic halfway":         {steps: "write panic", want: "cut [answered@0s released@0s]"},
		"a large body":            {steps: "read write", want: "413 [answered@0s released@0s]"},
		"a download":              {steps: "write 8s write 8s write", want: "200 [answered@10s released@16s]"},
		"a download that hangs":   {steps: "write 8s write wait", want: "cut [answered@10s released@18s]"},
		"its own timeout":         {steps: "write 8s write wait", own: true, want: "cut [failed@10s released@10s]"},
		"events that are told":    {steps: "events write leave write", want: "200 [stream@0s answered@0s released@1m0s]"},
		"events that are not":     {steps: "events write wait", want: "cut [stream@0s answered@0s released@1m5s]"},
		"events that never begin": {steps: "events wait", want: "504 [failed@10s released@10s]"},
		"events that come late":   {steps: "events wait write", want: "504 [failed@10s released@10s]"},
		"no room for events":      {steps: "events write wait", streamsFull: true, want: "503 [answered@0s released@0s]"},
	} {
		for _, middleware := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", middleware ", middleware), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					g, a := newTestGuard(t.Context(), middleware), &ticket{began: time.Now(), streamsFull: tc.streamsFull}
					time.AfterFunc(time.Minute, func() { g.config.Streams.SendAway(5 * time.Second) })
					p := &Policy{Endpoint: new(serve.Endpoint), Handler: script(tc.steps), Timeout: 10 * time.Second, HardTimeout: tc.own, MaxBodyBytes: 1}
					status := respond(t, g, func(w http.ResponseWriter, r *http.Request) { g.Route(w, r, p, a) })
					if got := fmt.Sprint(status, " ", a.told); got != tc.want {
						t.Errorf("got %s, want %s", got, tc.want)
					}
				})
			})
		}
	}
}

// respond returns the client's status, or "cut". If g has middleware, that must see the same.
func respond(t *testing.T, g *Guard, route http.HandlerFunc) (status string) {
	defer func() {
		if crash := recover(); crash != nil {
			status = "cut"
		}
	}()
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", strings.NewReader("{}"))
	if !g.config.HasMiddleware {
		route(w, r)
		return fmt.Sprint(w.Code)
	}
	log := &statusWriter{status: http.StatusOK}
	g.Front(w, r, &Policy{Endpoint: new(serve.Endpoint), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		log.ResponseWriter = w
		route(log, r)
	})}, new(ticket))
	if log.status != w.Code {
		t.Errorf("middleware saw %d, and the client got %d", log.status, w.Code)
	}
	return fmt.Sprint(w.Code)
}

type statusWriter struct {
	http.ResponseWriter
	status int
}

func (w *statusWriter) WriteHeader(status int) {
	w.status = status
	w.ResponseWriter.WriteHeader(status)
}

// flushes is a recorder that tells of its first flush.
type flushes struct {
	*httptest.ResponseRecorder
	flushed serve.Signal
}

func (w flushes) Flush() { w.flushed.Send() }

func TestThe504IsPunctualThoughTheHandlerKeepsTheGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, w, began := newTestGuard(t.Context(), false), flushes{httptest.NewRecorder(), serve.NewSignal()}, time.Now()
		p := &Policy{Endpoint: new(serve.Endpoint), Handler: script("1h"), Timeout: time.Second}
		var handler sync.WaitGroup
		handler.Go(func() { g.Route(w, httptest.NewRequest(http.MethodGet, "/", nil), p, new(ticket)) })
		if <-w.flushed; time.Since(began) != time.Second || w.Code != http.StatusGatewayTimeout {
			t.Errorf("a %d came after %v", w.Code, time.Since(began))
		}
		handler.Wait()
	})
}
