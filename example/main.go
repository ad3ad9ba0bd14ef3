// Example is an order service built from the fxgrace modules. It needs
// nothing installed:
//
//	go run ./example
//	curl -i localhost:8080/orders -d '{"item":"tea","quantity":2}'
package main

import (
	"context"
	"log"
	"os"
	"strings"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxfatal"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxops"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/outbox"
)

func main() {
	log.SetFlags(0)
	// For an image that has no curl: "orders healthcheck [/health/live]" asks a probe
	// of the service that is already running.
	if len(os.Args) > 1 && os.Args[1] == "healthcheck" {
		if err := fxhttp.Probe(context.Background(), strings.Join(os.Args[2:], " ")); err != nil {
			log.Fatal(err)
		}
		return
	}
	cfg, err := newConfig(os.Environ())
	if err != nil {
		log.Fatal(err)
	}
	fx.New(service(cfg), fx.Provide(newLogger), fx.WithLogger(newFxLogger), greeting).Run()
}

// service is the whole app but for its logger, so that tests run what main does.
func service(cfg config) fx.Option {
	return fx.Options(
		fxdrain.Module, fxfatal.Module, fxhealth.Module, fxhttp.Module, fxqueue.Module, outbox.Module, fxops.Module,
		tracing, imports, caching(cfg), embeddedBroker(cfg),
		fx.Supply(cfg),
		fx.Provide(
			openDatabase,
			newStore,
			fxhealth.AsCheck(newStoreCheck),
			fxqueue.AsStream(newOrderStream),
			fxqueue.AsStream(newEventStream),
			fxqueue.AsConsumer(newOrderConsumer),
			fxhttp.AsRoute(newPlaceRoute),
			fxhttp.AsRoute(newFindRoute),
			fxhttp.AsRoute(newFeedRoute),
			fxhttp.AsRoute(newReportRoute),
		),
		fx.Invoke(enforceRetention, logTotals),
		fx.Decorate(func(o fxhttp.Options) fxhttp.Options {
			// Below the 15 s between the end of the delay and the work deadline, so
			// that a request accepted late in a stop still has all its time.
			o.RequestTimeout = min(o.RequestTimeout, 12*time.Second)
			return o
		}),
	)
}

// greeting needs the server's address, so it starts in the phase after Servers.
var greeting = fx.Module("greeting", fxdrain.In(fxdrain.Readiness),
	fx.Invoke(func(lc fx.Lifecycle, server *fxhttp.Server, log *zap.Logger) {
		lc.Append(fx.StartHook(func() {
			url := "http://" + strings.Replace(server.Addr().String(), "[::]", "localhost", 1)
			log.Info("try: curl " + url + `/orders -d '{"item":"tea","quantity":2}'`)
		}))
	}),
)
