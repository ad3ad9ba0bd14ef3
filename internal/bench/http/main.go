// Http measures fxhttp against chi and bare net/http, in under five minutes.
//
//	go run -C internal/bench ./http [request] [loopback] [plain] [overload] [stop] [idle]
package main

import (
	"context"
	"log"
	"net"
	"net/http"
	"os"

	chimiddleware "github.com/go-chi/chi/v5/middleware"
	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/bench/measure"
)

func main() {
	if kind := os.Getenv(childVariable); kind != "" {
		child(kind)
		return
	}
	parts := map[string]func(){
		"request": request, "loopback": loopback, "plain": plain, "overload": overload, "stop": stopLatency, "idle": idle,
	}
	names := os.Args[1:]
	if len(names) == 0 {
		names = []string{"request", "loopback", "plain", "overload", "stop", "idle"}
	}
	measure.Header()
	for _, name := range names {
		if parts[name] == nil {
			log.Fatalf("there is no benchmark %q: use request, loopback, plain, overload, stop or idle", name)
		}
		parts[name]()
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// server is either side of a comparison, listening on loopback.
type server struct {
	handler http.Handler
	addr    string
	stop    func()
}

const path = "/orders"

// ours has the default limits and the probes, as a service would.
func ours(h http.HandlerFunc, options ...fx.Option) server {
	var s *fxhttp.Server
	app := fx.New(fxdrain.Module, fxhealth.Module, fxhttp.Module, draintest.Option,
		fx.NopLogger, fx.Supply(zap.NewNop()), fx.Populate(&s), fx.Options(options...),
		fx.Provide(fxhttp.AsRoute(func() fxhttp.Route { return fxhttp.Route{Pattern: "GET " + path, Handler: h} })))
	must(app.Start(context.Background()))
	return server{s, s.Addr().String(), func() { must(app.Stop(context.Background())) }}
}

// typical is what most services add: one middleware.
func typical(m middleware) fx.Option {
	return fx.Provide(fxhttp.AsMiddleware(func() fxhttp.Middleware { return fxhttp.Middleware{Name: "typical", Wrap: m} }))
}

// bare has a ServeMux, and no limit or timeout.
func bare(h http.HandlerFunc, around ...middleware) server {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	mux := http.NewServeMux()
	mux.Handle("GET "+path, h)
	s := &http.Server{Handler: mux}
	for _, m := range around {
		s.Handler = m(s.Handler)
	}
	go func() { _ = s.Serve(l) }()
	return server{s.Handler, l.Addr().String(), func() { must(s.Shutdown(context.Background())) }}
}

func noop(http.ResponseWriter, *http.Request) {}

func reply(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write([]byte(`{"id":1}`))
}

type middleware = func(http.Handler) http.Handler

func passThrough(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(w, r) })
}

// wrapWriter hands on a writer of its own, as an access log or a tracer does.
func wrapWriter(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		next.ServeHTTP(chimiddleware.NewWrapResponseWriter(w, r.ProtoMajor), r)
	})
}
