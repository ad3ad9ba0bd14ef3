package fxhttp_test

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// scripted does one step for each letter of its script. Only a handler that
// gets through them all ends its body with its id.
var scripted = fxhttp.HandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
	for _, step := range r.FormValue("script") {
		switch step {
		case 'h':
			w.WriteHeader(http.StatusOK)
		case '1':
			w.WriteHeader(http.StatusEarlyHints)
		case 'w':
			_, _ = io.WriteString(w, "part ")
		case 'W':
			_, _ = w.Write(make([]byte, 70_000))
		case 'f':
			w.(http.Flusher).Flush()
		case 'r':
			if _, err := io.Copy(io.Discard, r.Body); err != nil {
				return err
			}
		case 's':
			time.Sleep(8 * time.Millisecond)
		case 'c':
			if r.URL.Path != "/stream" {
				<-r.Context().Done()
				return nil // stops short, and does not say so
			}
		case 'd':
			select {
			case <-fxhttp.Draining(r.Context()):
			case <-time.After(30 * time.Millisecond):
			}
		case 'e':
			return io.ErrUnexpectedEOF
		case 'p':
			panic("boom")
		case 'a':
			panic(http.ErrAbortHandler)
		case 'x':
			runtime.Goexit()
		}
	}
	_, err := io.WriteString(w, "end of "+r.FormValue("id"))
	return err
})

func TestEveryClientGetsAWholeResponseOrAnError(t *testing.T) {
	seeds := uint64(4)
	if testkit.Soak() {
		seeds = 60
	}
	eachAlone(t, modes, func(t *testing.T, m mode) {
		for seed := range seeds {
			s := start(t, m, func(o *fxhttp.Options) {
				o.RequestTimeout, o.MaxBodyBytes, o.MaxInFlight, o.MaxStreams = 15*time.Millisecond, 100, 4, 2
				waits(0, soon)(o)
			}, delay(soon), route(fxhttp.Route{Pattern: "/", Handler: scripted}), stream("/stream", scripted.ServeHTTP))

			const clients, requests = 6, 12
			stopAt := 1 + rand.New(rand.NewPCG(seed, clients)).IntN(requests-1)
			var wg sync.WaitGroup
			for client := range uint64(clients) {
				wg.Go(func() {
					rng := rand.New(rand.NewPCG(seed, client))
					for n := range requests {
						if client == 0 && n == stopAt {
							s.seq.Stop(nil)
						}
						select {
						case <-s.ListenerClosed(): // the port may be another test's by now
							return
						default:
							checkScript(s, rng, fmt.Sprintf("%d.%d.%d", seed, client, n))
						}
					}
				})
			}
			wg.Wait()
			s.client.CloseIdleConnections()
			s.wantClean(s.beginStop())
			if held := s.Held(); held != 0 || s.Connections() != 0 {
				t.Errorf("seed %d: the stop returned with %d slots held and %d connections", seed, held, s.Connections())
			}
		}
	})
}

func checkScript(s *service, rng *rand.Rand, id string) {
	const steps = "hh1wwwWffrrsssscddepax"
	var script strings.Builder
	for range rng.IntN(5) {
		script.WriteByte(steps[rng.IntN(len(steps))])
	}
	path := []string{"/", "/", "/stream"}[rng.IntN(3)] + "?id=" + id + "&script=" + script.String()
	body := []io.Reader{nil, strings.NewReader("small"), unsized("small"), unsized(strings.Repeat("x", 200))}[rng.IntN(4)]
	patience := testkit.Patience
	if rng.IntN(5) == 0 {
		patience = time.Duration(rng.IntN(20)) * time.Millisecond
	}
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	r, _ := http.NewRequestWithContext(ctx, http.MethodPost, s.url(path), body)

	got := read(s.client.Do(r))
	bodies := map[string]string{"413": tooLargeBody, "500": internalBody, "503": overloadedBody, "504": timeoutBody}
	switch {
	case got.err != nil:
		if ctx.Err() != nil && patience == testkit.Patience {
			s.t.Errorf("%s hung", path)
		}
	case got.status == http.StatusOK && strings.HasSuffix(got.body, "end of "+id):
	case got.body != bodies[strconv.Itoa(got.status)]+"\n":
		s.t.Errorf("%s got %d %.80q", path, got.status, got.body)
	}
}
