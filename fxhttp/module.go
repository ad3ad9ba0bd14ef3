package fxhttp

import (
	"errors"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/wiring"
)

// Module serves the routes given to [AsRoute], and the probes if the app has
// fxhealth.Module. It provides [Options] and [*Server].
var Module = fx.Module("fxhttp",
	fxdrain.In(fxdrain.Servers),
	fx.Provide(newOptions, provideServer),
	wiring.Options[Options](),
	wiring.Receives[Route](routeHelpers),
	wiring.Receives[Middleware]("fxhttp.AsMiddleware"),
	fx.Invoke(func(lc fx.Lifecycle, s *Server) {
		if !s.listener.Held() {
			lc.Append(fx.StartStopHook(s.listen, s.drain))
		}
	}),
	// Nothing is routed to a socket that systemd holds, so there is no delay to wait
	// out. The server pulls connections from it, as a consumer pulls messages.
	fx.Module("systemd", fxdrain.In(fxdrain.Consumers), fx.Invoke(func(lc fx.Lifecycle, s *Server) {
		if s.listener.Held() {
			lc.Append(fx.StartStopHook(s.listen, s.drain))
		}
	})),
)

// Admin serves the probes and the routes given to [AsAdminRoute] on a port that
// opens before the first resource starts and closes after the last one stops.
// It provides [AdminOptions] and [*AdminServer]. It does not need [Module], but
// the probes need fxhealth.Module.
var Admin = fx.Module("fxhttp.Admin",
	fxdrain.In(fxdrain.Telemetry),
	fx.Supply(fx.Annotated{Group: "fxhttp.listings", Target: adminListing{}}),
	fx.Module("fxhttp.Admin.once", fx.WithLogger(explainSecondAdmin)),
	fx.Provide(newAdminOptions, provideAdmin),
	wiring.Options[AdminOptions](),
	wiring.Receives[Route](routeHelpers),
	fx.Invoke(func(lc fx.Lifecycle, a *AdminServer) { lc.Append(fx.StartStopHook(a.listen, a.close)) }),
)

// adminListing stands for one listing of [Admin].
type adminListing struct{}

type adminListings struct {
	fx.In

	All []adminListing `group:"fxhttp.listings"`
}

// explainSecondAdmin adds the fix to fx's "already provided". After that error, the
// constructors of event loggers are all that fx still runs.
func explainSecondAdmin(listings adminListings) (fxevent.Logger, error) {
	if len(listings.All) > 1 {
		return nil, errors.New("fxhttp.Admin is listed twice: fxops.Module includes it, so remove fxhttp.Admin")
	}
	return fxevent.NopLogger, nil
}

const routeHelpers = "fxhttp.AsRoute or fxhttp.AsAdminRoute"

// AsRoute prepares a constructor of a [Route] for fx.Provide, in any module. A route
// that is provided without it, or hidden by fx.Private, fails the start.
func AsRoute(constructor any) any {
	return wiring.As[Route]("fxhttp.AsRoute", "fxhttp.routes", constructor)
}

// AsAdminRoute is [AsRoute] for the port that [Admin] opens.
func AsAdminRoute(constructor any) any {
	return wiring.As[Route]("fxhttp.AsAdminRoute", "fxhttp.admin", constructor)
}
