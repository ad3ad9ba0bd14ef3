package fxops

import (
	"errors"
	"net/http"

	"go.opentelemetry.io/otel/metric"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/settings"
	"github.com/fxgrace/fxgrace/internal/wiring"
)

// Module opens the admin port with the package's routes. It includes fxhttp.Admin, and provides
// [Options] and [MeterProvider]. It needs fxdrain.Module and fxhealth.Module.
var Module = fx.Module("fxops",
	fxhttp.Admin,
	wiring.Options[Options](),
	fx.Provide(
		newOptions, provideGuard, newMetrics,
		func(m *metrics) MeterProvider { return m.provider },
		// The modules look for this name, which leaves the plain type to the app.
		fx.Annotate(func(m *metrics) metric.MeterProvider { return m.provider }, fx.ResultTags(`name:"fxops"`)),
		fxhttp.AsAdminRoute(metricsRoute),
		fxhttp.AsAdminRoute(queueRoute),
		fxhttp.AsAdminRoute(rotationRoute),
		fxhttp.AsAdminRoute(profilesRoute),
	),
)

func provideGuard(o Options, logging fxdrain.Logging) (*guard, error) {
	log := logging.Logger("fxops")
	settings.Warn(log, o)
	token, err := o.token()
	if err != nil {
		return nil, err
	}
	if token == "" {
		log.Info("the operator's routes are off: set ADMIN_TOKEN to turn them on")
	}
	return newGuard(token), nil
}

func metricsRoute(m *metrics, logging fxdrain.Logging) fxhttp.Route {
	return fxhttp.Route{Pattern: "GET /metrics", Handler: m.handler(logging.Logger("fxops"))}
}

// operatorParams is what the guarded routes are made from. fx makes an optional value nil
// when its constructor lacks a dependency, but the modules behind these two then fail the start.
type operatorParams struct {
	fx.In

	Guard   *guard
	Logging fxdrain.Logging
	Probes  *fxhealth.Probes `optional:"true"`
	Queue   http.Handler     `optional:"true" name:"fxqueue.routes"`
}

func queueRoute(p operatorParams) fxhttp.Route {
	if p.Queue == nil {
		return p.Guard.route("/queue/", notFound("this app has no fxqueue.Module"))
	}
	return p.Guard.route("/queue/", p.Queue)
}

func rotationRoute(p operatorParams) (fxhttp.Route, error) {
	if p.Probes == nil {
		return fxhttp.Route{}, errors.New("fxops.Module needs the probes: list fxhealth.Module in fx.New")
	}
	r := &rotation{probes: p.Probes, log: p.Logging.Logger("fxops")}
	return p.Guard.route("/rotation/", r.handler()), nil
}

func profilesRoute(g *guard) fxhttp.Route { return g.route("/debug/pprof/", profiles()) }
