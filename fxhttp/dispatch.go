package fxhttp

import (
	"fmt"
	"net/http"
	"slices"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxhttp/internal/conns"
	"github.com/fxgrace/fxgrace/fxhttp/internal/exchange"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// dispatcher takes a request to a probe, or through the middleware and the router to its route:
//
//	dispatcher ─┬─ probe
//	            └─ guard ─ middleware ─ router ─ route: admission, and then the handler
//
// With no middleware the guard begins at the route, which saves a copy of the request.
type dispatcher struct {
	draining  <-chan struct{}
	guard     *exchange.Guard
	admission *admission
	router    router

	// front is the middleware around the router. It is like a route with no limits, so that
	// its panics are counted and a drain waits for it.
	front         exchange.Policy
	frontSlot     slot
	hasMiddleware bool
}

// newDispatcher builds the routes and the middleware. It calls wakeDrain when a request ends during a stop.
func newDispatcher(config serverConfig, guard *exchange.Guard, wakeDrain func()) (*dispatcher, error) {
	d := &dispatcher{draining: config.draining, guard: guard, admission: newAdmission(config, wakeDrain)}
	if config.probes != nil {
		config.probes.Mount(&d.router.probes)
	}
	for _, r := range config.routes {
		if err := d.router.add(newRoute(r, config.options, guard, d.admission)); err != nil {
			return nil, err
		}
	}

	middleware, err := sortMiddleware(config.middleware)
	if err != nil {
		return nil, err
	}
	var handler http.Handler = &d.router
	for _, m := range slices.Backward(middleware) {
		if handler = m.Wrap(handler); handler == nil {
			return nil, fmt.Errorf("fxhttp: the middleware %q returned a nil handler", m.Name)
		}
		handler = guard.Layer(handler)
	}
	if d.hasMiddleware = len(middleware) > 0; d.hasMiddleware {
		config.log.Info("using middleware", zap.Strings("outermostFirst", middlewareNames(middleware)))
	}
	d.front = exchange.Policy{Endpoint: &serve.Endpoint{Name: "(middleware)", Shared: &d.admission.middleware}, Handler: handler}
	d.frontSlot = slot{admission: d.admission, endpoint: d.front.Endpoint}
	return d, nil
}

func (d *dispatcher) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	d.admission.yield(r)
	draining := event.Fired(d.draining)
	retiring := draining && r.ProtoMajor < 2
	if probe := d.router.probes.find(r.URL.Path); probe != nil {
		if retiring {
			w.Header().Set("Connection", "close")
		}
		probe.ServeHTTP(w, r)
		return
	}
	if draining {
		conns.From(r.Context()).NoteRequest()
	}
	// The front also puts "Connection: close" on the router's own 404s and redirects.
	if d.hasMiddleware || retiring {
		d.front.Endpoint.Take() // it has no limit
		d.guard.Front(w, r, &d.front, &d.frontSlot)
		return
	}
	d.router.ServeHTTP(w, r)
}

// abandon counts the running requests as abandoned, and lists their routes.
func (d *dispatcher) abandon() []string {
	running := serve.CountRunning(d.router.endpoints())
	// A request that has reached its route holds the front's slot too.
	if n := int(d.front.Endpoint.Own.Used()) - running.Total(); n > 0 {
		running[d.front.Endpoint.Name] = n
	}
	d.admission.abandon(running.Total())
	return running.Names()
}
