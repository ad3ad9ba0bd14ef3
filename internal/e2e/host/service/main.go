// Command service is an HTTP service with default settings, for the tests beside it.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
)

func main() {
	if len(os.Args) > 1 && os.Args[1] == "healthcheck" {
		if err := fxhttp.Probe(context.Background(), ""); err != nil {
			log.Fatal(err)
		}
		return
	}
	fx.New(fxdrain.Module, fxhealth.Module, fxhttp.Module, fxhttp.Admin,
		fx.Provide(fxhttp.AsRoute(newRoute)),
		fx.Module("announce", fxdrain.In(fxdrain.Readiness), fx.Invoke(func(lc fx.Lifecycle) {
			lc.Append(fx.StopHook(func() { fmt.Println("service: stopping") }))
		})),
	).Run()
}

func newRoute() fxhttp.Route {
	mux := http.NewServeMux()
	mux.Handle("/", fxhttp.HandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if _, err := io.Copy(io.Discard, r.Body); err != nil {
			return err
		}
		_, err := fmt.Fprint(w, os.Getpid())
		return err
	}))
	// This needs descriptors as a pool of 20 connections would.
	mux.Handle("/pool", fxhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error {
		for range 20 {
			f, err := os.Open(os.DevNull)
			if err != nil {
				return err
			}
			defer f.Close()
		}
		return nil
	}))
	return fxhttp.Route{Pattern: "/", Handler: mux}
}
