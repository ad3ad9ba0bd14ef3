package load_test

import (
	"io"
	"maps"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestAStreamReconnectsWhileItIsRouted(t *testing.T) {
	overBothProtocols(t, func(t *testing.T, http2 bool) {
		abort := make(chan bool)
		srv := serve(t, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/feed" {
				w.Header().Set("Connection", "close")
				return
			}
			if r.Method != http.MethodGet || r.Header.Get("X-Key") != "k" || r.Header.Get("Accept") != "text/event-stream" {
				t.Errorf("got %s %v", r.Method, r.Header)
			}
			_ = http.NewResponseController(w).Flush()
			if <-abort {
				panic(http.ErrAbortHandler)
			}
		})
		var ended atomic.Int64
		run := start(t, srv, load.Config{
			HTTP2: http2, Method: "POST", Header: http.Header{"X-Key": {"k"}}, Think: time.Millisecond, Streams: 1, StreamPath: "/feed",
			OnDeparture: func(d load.Departure) {
				if d.Stream {
					ended.Add(1)
				}
			},
		})
		for n := range int64(3) {
			testkit.Until(t, "the stream is open", func() bool { return ended.Load() == n && run.Result().Streams == 1 })
			if n == 2 {
				run.Unroute()
			}
			abort <- n == 1
		}
		if res := run.Wait(); ended.Load() != 3 || res.Failed != 0 || res.Streams != 0 {
			t.Errorf("got %v, and %d streams ended", res, ended.Load())
		}
	})
}

func TestAGRPCStreamThatIsTurnedDownFails(t *testing.T) {
	t.Parallel()
	srv := serve(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if r.URL.Path == "/unary" {
			<-r.Context().Done()
		} else if string(body) == "\x00\x00\x00\x00\x00" {
			w.Header().Set("Grpc-Status", r.URL.Query().Get("status"))
		}
	})
	for status, want := range map[string]bool{"12": true, "14": false} {
		var ended atomic.Int64
		run := start(t, srv, load.Config{
			GRPC: true, Path: "/unary", Timeout: 100 * time.Millisecond, Streams: 1, StreamPath: "/watch?status=" + status,
			OnDeparture: func(load.Departure) { ended.Add(1) },
		})
		testkit.Until(t, "the stream is answered", func() bool { return ended.Load() > 0 || run.Result().Failures["grpc_unimplemented"] > 0 })
		failures := run.Stop().Failures
		maps.DeleteFunc(failures, func(kind load.Kind, _ int) bool { return !kind.Answered() })
		if failed := len(failures) > 0; failed != want || failed == (ended.Load() > 0) {
			t.Errorf("status %s: got %v, and %d streams ended", status, failures, ended.Load())
		}
	}
}
