// Graceful is the least service that stops cleanly.
package main

import (
	"net/http"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
)

func main() {
	fx.New(fxdrain.Module, fxhealth.Module, fxhttp.Module, fx.NopLogger, fx.Provide(fxhttp.AsRoute(newOrders), fxhttp.AsRoute(newFeed))).Run()
}

func newOrders() fxhttp.Route {
	accept := func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusAccepted) }
	return fxhttp.Route{Pattern: "POST /orders", Handler: http.HandlerFunc(accept)}
}

func newFeed() fxhttp.Route {
	feed := func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		_ = http.NewResponseController(w).Flush()
		select {
		case <-fxhttp.Draining(r.Context()):
		case <-r.Context().Done():
		}
	}
	return fxhttp.Route{Pattern: "GET /feed", Stream: true, Handler: http.HandlerFunc(feed)}
}
