package httpcompat

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func wrapWriter(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		next.ServeHTTP(middleware.NewWrapResponseWriter(w, r.ProtoMajor), r)
	})
}

func measure(w http.ResponseWriter, r *http.Request) {
	n, err := io.Copy(io.Discard, r.Body)
	if err != nil {
		http.Error(w, "bad request", http.StatusBadRequest)
		return
	}
	fmt.Fprintf(w, "%d bytes", n)
}

func TestAChiRouterWorksAsUnderNetHTTP(t *testing.T) {
	router := chi.NewRouter()
	router.Use(middleware.Compress(5), middleware.NoCache)
	router.Get("/orders/{id}/*", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/plain")
		fmt.Fprint(w, chi.URLParam(r, "id"), r.PathValue("id"), r.URL.Path, r.Pattern)
	})
	each(t, modes, func(t *testing.T, m mode) {
		bare := httptest.NewUnstartedServer(router)
		if m.middleware {
			bare.Config.Handler = wrapWriter(router)
		}
		if bare.Config.Protocols, bare.EnableHTTP2 = m.protocols(), m.http2; m.secure {
			bare.StartTLS()
		} else {
			bare.Start()
		}
		defer bare.Close()
		for name, s := range map[string]*service{
			"alone":      start(t, m, nil, handle("/", router.ServeHTTP)),
			"among many": start(t, m, nil, handle("/", router.ServeHTTP), handle("GET /other", hello)),
			"stream":     start(t, m, nil, stream("/", router.ServeHTTP)),
		} {
			for _, line := range []string{"GET /orders/7/items", "GET /orders/7//a/../b", "GET /nowhere", "POST /orders/7/items"} {
				observe := func(base string) string {
					method, path, _ := strings.Cut(line, " ")
					r, _ := http.NewRequest(method, base+path, nil)
					if method == http.MethodPost {
						r, _ = http.NewRequest(method, base+path, strings.NewReader("x"))
					}
					got := read(s.client.Do(r))
					if got.header["Date"] != nil {
						got.header.Set("Date", "set")
					}
					return fmt.Sprintf("%+v", got)
				}
				if got, want := observe(s.url("")), observe(bare.URL); got != want {
					t.Errorf("%s, as a route %s:\n net/http: %s\n   fxhttp: %s", line, name, want, got)
				}
			}
			s.wantClean(s.beginStop())
			if records := s.logs.FilterLevelExact(zap.ErrorLevel).All(); len(records) > 0 {
				t.Errorf("logged %v", records)
			}
		}
	})
}

func TestAHandlerFuncInAChiRouter(t *testing.T) {
	router := chi.NewRouter()
	router.With(wrapWriter).Handle("/{after}", fxhttp.HandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		switch chi.URLParam(r, "after") {
		case "lookup":
			return &fxhttp.Error{Status: 404, Code: "no_order"}
		case "status":
			w.WriteHeader(http.StatusCreated)
		case "write":
			hello(w, r)
		}
		return errors.New("encoding")
	}))
	each(t, modes, func(t *testing.T, m mode) {
		s := start(t, m, nil, handle("/", router.ServeHTTP))
		s.post("/lookup", nil).want(t, 404, "no_order")
		s.post("/nothing", nil).want(t, 500, "internal_server_error")
		s.post("/status", nil).want(t, 500, "internal_server_error")
		if got := s.post("/write", nil); got.status != http.StatusOK || got.err == nil {
			t.Errorf("got %+v, want a 200 that breaks off", got)
		}
	})
}

func TestChiMiddlewareSeesWhatTheClientGets(t *testing.T) {
	each(t, []mode{http1, h2}, func(t *testing.T, m mode) {
		seen := make(chan int, 1)
		record := func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				wrapped := middleware.NewWrapResponseWriter(w, r.ProtoMajor)
				next.ServeHTTP(wrapped, r)
				seen <- wrapped.Status()
			})
		}
		held, release := context.WithCancel(t.Context())
		g := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-held.Done() })
		s := start(t, m, func(o *fxhttp.Options) {
			o.MaxBodyBytes = 1
			o.ErrorBody = func(ctx context.Context, e fxhttp.Error) (string, []byte) {
				return "text/plain", fmt.Appendf(nil, "%d %s id=%t", e.Status, e.Code, middleware.GetReqID(ctx) != "")
			}
		}, use(middleware.SetHeader("Order", "first"), record, middleware.SetHeader("Order", "last"), middleware.RequestID, middleware.Compress(5)),
			handle("/measure", measure), handle("/crash", explode),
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
		check(s.post("/measure", io.MultiReader(strings.NewReader("xx"))), 413, "413 payload_too_large id=true")
		check(s.get("/crash"), 500, "500 internal_server_error id=true")
		timedOut := s.get("/slow")
		check(s.get("/slow"), 503, "503 overloaded id=true")
		release() // the client has had its 504, and middleware hears of it when the handler returns
		check(timedOut, 504, "504 request_timeout id=true")

		if got := s.get("/health/ready").want(t, 200, "ready"); got.header.Get("Order") != "" {
			t.Error("a probe went through the middleware")
		}
	})
}

func TestChisEarlierDeadlineHolds(t *testing.T) {
	t.Parallel()
	s := start(t, http1, nil, use(middleware.Timeout(soon)), handle("/", func(w http.ResponseWriter, r *http.Request) {
		<-r.Context().Done()
		if deadline, _ := r.Context().Deadline(); time.Until(deadline) > 0 {
			hello(w, r)
		}
	}))
	if got := s.get("/").want(t, 504, ""); strings.Contains(got.body, "request_timeout") {
		t.Error("the middleware did not get to answer")
	}
}
