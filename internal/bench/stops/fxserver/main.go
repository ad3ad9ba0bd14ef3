// Fxserver is an fx service that stops in one of three ways. Each of them speaks
// TLS if HTTP_TLS_CERT_FILE and HTTP_TLS_KEY_FILE are set.
//
//	fxserver fxgrace|shutdown|sleep
package main

import (
	"context"
	"net"
	"net/http"
	"os"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/bench/stops/work"
)

func main() {
	fx.New(fx.NopLogger, map[string]fx.Option{
		"fxgrace":  graceful(),
		"shutdown": plain(0),
		"sleep":    plain(time.Second),
	}[os.Args[1]]).Run()
}

func graceful() fx.Option {
	route := func(pattern string, handler http.HandlerFunc) fx.Option {
		return fx.Provide(fxhttp.AsRoute(func() fxhttp.Route { return fxhttp.Route{Pattern: pattern, Handler: handler} }))
	}
	announce := func(lc fx.Lifecycle, s *fxhttp.Server) { lc.Append(fx.StartHook(func() { work.Announce(s.Addr()) })) }
	return fx.Options(fxdrain.Module, fxhealth.Module, fxhttp.Module, route("POST /orders", work.Order), route("POST /payments", work.Payment),
		fx.Module("announce", fxdrain.In(fxdrain.Readiness), fx.Invoke(announce)))
}

// plain is the usual hook: Serve on start and Shutdown on stop.
func plain(sleep time.Duration) fx.Option {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /orders", work.Order)
	mux.HandleFunc("POST /payments", work.Payment)
	mux.HandleFunc("GET /health/ready", work.Ready)
	srv := &http.Server{Handler: mux, Protocols: new(http.Protocols)}
	srv.Protocols.SetHTTP1(true)
	srv.Protocols.SetHTTP2(true)
	srv.Protocols.SetUnencryptedHTTP2(true)
	start := func() error {
		ln, err := net.Listen("tcp", "127.0.0.1:"+os.Getenv("PORT"))
		if err != nil {
			return err
		}
		if cert := os.Getenv("HTTP_TLS_CERT_FILE"); cert != "" {
			go func() { _ = srv.ServeTLS(ln, cert, os.Getenv("HTTP_TLS_KEY_FILE")) }()
		} else {
			go func() { _ = srv.Serve(ln) }()
		}
		work.Announce(ln.Addr())
		return nil
	}
	stop := func(ctx context.Context) error {
		time.Sleep(sleep)
		return srv.Shutdown(ctx)
	}
	return fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StartStopHook(start, stop)) })
}
