package fxhttp_test

import (
	"bufio"
	"cmp"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// use provides middleware, the first outermost.
func use(middleware ...func(http.Handler) http.Handler) fx.Option {
	var options []fx.Option
	for i, wrap := range middleware {
		options = append(options, provide(fxhttp.Middleware{Name: fmt.Sprint("number ", i), Order: i, Wrap: wrap}))
	}
	return fx.Options(options...)
}

// wrapWriter is typical middleware: it hands on a writer of its own.
func wrapWriter(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(&statusWriter{ResponseWriter: w}, r) })
}

// statusWriter notes the final status, as an access log does.
type statusWriter struct {
	http.ResponseWriter
	status int
}

func (w *statusWriter) WriteHeader(status int) {
	if w.ResponseWriter.WriteHeader(status); status >= 200 {
		w.status = cmp.Or(w.status, status)
	}
}

func (w *statusWriter) Write(p []byte) (int, error) {
	if w.status == 0 {
		w.WriteHeader(http.StatusOK)
	}
	return w.ResponseWriter.Write(p)
}

func (w *statusWriter) Flush() { _ = http.NewResponseController(w.ResponseWriter).Flush() }

func (w *statusWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return http.NewResponseController(w.ResponseWriter).Hijack()
}

func (w *statusWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func setHeader(name, value string) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set(name, value)
			next.ServeHTTP(w, r)
		})
	}
}

type requestID struct{}

func withRequestID(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), requestID{}, "r-7")))
	})
}

// carelessGzip has no Flush, no Unwrap and no care for Content-Length.
func carelessGzip(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Encoding", "gzip")
		z := gzip.NewWriter(w)
		defer z.Close()
		next.ServeHTTP(gzipWriter{w, z}, r)
	})
}

type gzipWriter struct {
	http.ResponseWriter
	z io.Writer
}

func (w gzipWriter) Write(p []byte) (int, error) { return w.z.Write(p) }

func TestMiddlewareSeesWhatTheClientGets(t *testing.T) {
	each(t, []mode{http1, modes[0]}, func(t *testing.T, m mode) {
		seen := make(chan int, 1)
		record := func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				wrapped := &statusWriter{ResponseWriter: w}
				next.ServeHTTP(wrapped, r)
				seen <- wrapped.status
			})
		}
		g := newGate(t)
		s := start(t, m, func(o *fxhttp.Options) {
			o.MaxBodyBytes = 1
			o.ErrorBody = func(ctx context.Context, e fxhttp.Error) (string, []byte) {
				return "text/plain", fmt.Appendf(nil, "%d %s id=%t", e.Status, e.Code, ctx.Value(requestID{}) != nil)
			}
		}, use(setHeader("Order", "first"), record, setHeader("Order", "last"), withRequestID, carelessGzip), handle("/measure", measure), handle("/crash", explode),
			route(fxhttp.Route{Pattern: "/slow", Handler: g, Timeout: soon, MaxInFlight: 1}),
			route(fxhttp.Route{Pattern: "/gone", Handler: fxhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error {
				return &fxhttp.Error{Status: 410, Code: "gone"}
			})}))
		check := func(got reply, status int, body string) {
			t.Helper()
			got.want(t, status, body)
			if saw := testkit.Receive(t, seen); saw != status || got.header.Get("Order") != "last" {
				t.Errorf("middleware saw %d and the client got %d with %v", saw, status, got.header)
			}
		}
		check(s.get("/measure"), 200, "0 bytes")
		check(s.get("/gone"), 410, "410 gone id=true")
		check(s.post("/measure", strings.NewReader("xx")), 413, "413 payload_too_large id=true")
		check(s.post("/measure", unsized("xx")), 413, "413 payload_too_large id=true")
		check(s.get("/crash"), 500, "500 internal_server_error id=true")
		timedOut := s.get("/slow")
		check(s.get("/slow"), 503, "503 overloaded id=true")
		g.open() // the client has had its 504, and middleware hears of it when the handler returns
		check(timedOut, 504, "504 request_timeout id=true")

		if got := s.get("/health/ready").want(t, 200, "ready"); got.header.Get("Order") != "" {
			t.Error("a probe went through the middleware")
		}
	})
}

func TestMiddlewareRunsBeforeRouting(t *testing.T) {
	t.Parallel()
	s := start(t, http1, nil, use(func(next http.Handler) http.Handler { return http.StripPrefix("/v1", next) }, setHeader("Seen", "yes")),
		handle("GET /orders/{id}", func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, r.PathValue("id"), w.Header()["Seen"])
		}))
	s.get("/v1/orders/7").want(t, 200, "7[yes]")
	if got := s.post("/v1/orders/7", nil).want(t, 405, ""); got.header.Get("Seen") != "yes" {
		t.Error("the 405 went around the middleware")
	}
}

func TestAPanicInMiddlewareIsA500(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		s := start(t, m, nil, use(func(http.Handler) http.Handler { return http.HandlerFunc(explode) }))
		s.get("/").want(t, 500, internalBody)
		wantText(t, s.awaitLog("handler panicked"), "(middleware)", "boom")
	})
}

func TestMiddlewareThatRecoversCannotHideACut(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		s := start(t, m, nil, use(func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				defer func() { _ = recover() }()
				next.ServeHTTP(w, r)
			})
		}), handle("/", func(w http.ResponseWriter, r *http.Request) { hello(w, r); explode(w, r) }))
		s.get("/").wantCut(t)
	})
}

// Session and GraphQL libraries set cookies through a writer that middleware put in the context.
func TestHeadersSetThroughMiddlewareWhileTheHandlerRunsAreSent(t *testing.T) {
	type key struct{}
	each(t, modes, func(t *testing.T, m mode) {
		s := start(t, m, nil, use(setHeader("Dropped", "1"), setHeader("Changed", "1"), func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Set-Cookie", "csrf=1")
				next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), key{}, w)))
			})
		}), handle("/", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Del("Dropped")
			w.Header().Set("Changed", "2")
			r.Context().Value(key{}).(http.ResponseWriter).Header().Add("Set-Cookie", "session=1")
			hello(w, r)
		}))
		h := s.get("/").want(t, 200, "hello").header
		wantText(t, fmt.Sprint(h["Dropped"], h["Changed"], h["Set-Cookie"]), "[] [2] [csrf=1 session=1]")
	})
}

func TestMiddlewareSeesThePatternOfAMountedMux(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		g, mux, seen := newGate(t), http.NewServeMux(), make(chan string, 1)
		mux.HandleFunc("GET /orders/{id}", hello)
		mux.HandleFunc("GET /crash/{id}", explode)
		mux.Handle("GET /slow/{id}", g)
		s := start(t, m, nil, use(func(next http.Handler) http.Handler {
			return wrapWriter(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				next.ServeHTTP(w, r)
				seen <- r.Pattern
			}))
		}), route(fxhttp.Route{Pattern: "/", Handler: mux}), handle("GET /own/{id}", hello),
			route(fxhttp.Route{Pattern: "/slow/", Handler: mux, Timeout: soon, MaxInFlight: 1}))
		s.get("/slow/7").want(t, 504, "")
		for _, tc := range []struct {
			path    string
			status  int
			pattern string
		}{
			{"/orders/7", 200, "GET /orders/{id}"},
			{"/own/7", 200, "GET /own/{id}"},
			{"/nowhere", 404, ""},
			{"/crash/7", 500, "GET /crash/{id}"},
			{"/slow/8", 503, "GET /slow/{id}"},
		} {
			s.get(tc.path).want(t, tc.status, "")
			if got := testkit.Receive(t, seen); got != tc.pattern {
				t.Errorf("%s had the pattern %q, want %q", tc.path, got, tc.pattern)
			}
		}
		g.open()
		wantText(t, testkit.Receive(t, seen), "GET /slow/{id}")
	})
}

func TestA504IsWholeWhenMiddlewareOnlyNamesAnEncoding(t *testing.T) {
	t.Parallel()
	s := start(t, http1, nil, use(setHeader("Content-Encoding", "identity")), route(timed(soon, newGate(t).ServeHTTP)))
	s.get("/").want(t, 504, timeoutBody)
}

func TestA504KeepsTheHeadersOfMiddlewareAndNotTheHandlers(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		g := newGate(t)
		s := start(t, m, nil, use(setHeader("Access-Control-Allow-Origin", "*")), route(timed(soon, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Set-Cookie", "half=done")
			w.WriteHeader(http.StatusCreated)
			g.ServeHTTP(w, r)
		})))
		if h := s.get("/").want(t, 504, timeoutBody).header; h.Get("Access-Control-Allow-Origin") != "*" || h.Get("Set-Cookie") != "" {
			t.Errorf("the 504 has headers %v", h)
		}
	})
}
