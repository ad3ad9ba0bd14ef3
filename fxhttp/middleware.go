package fxhttp

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/fxgrace/fxgrace/internal/wiring"
)

// Middleware wraps every request on the main port but the probes. It runs before
// routing and outside the limits, so it sees their answers. Any module can
// provide one through [AsMiddleware].
//
// A 504 is sent on time, and so does not wait for the middleware. It has the headers
// that middleware had set before calling the next handler. When that handler returns,
// the middleware's writer is given the status, so that it logs what the client got.
type Middleware struct {
	// Name identifies it in the log and in errors, and is required.
	Name string
	// Order is its place: the lowest is outermost, and sees a request first.
	// Two in one place fail the start.
	Order int
	// Wrap is called once, as the server is built.
	Wrap func(next http.Handler) http.Handler
}

// AsMiddleware prepares a constructor of a [Middleware] for fx.Provide, in any
// module. One that is provided without it, or hidden by fx.Private, fails the start.
func AsMiddleware(constructor any) any {
	return wiring.As[Middleware]("fxhttp.AsMiddleware", "fxhttp.middleware", constructor)
}

// sortMiddleware checks the middleware, and returns it with the outermost first.
func sortMiddleware(provided []Middleware) ([]Middleware, error) {
	all := slices.SortedFunc(slices.Values(provided), func(a, b Middleware) int {
		return cmp.Or(cmp.Compare(a.Order, b.Order), cmp.Compare(a.Name, b.Name))
	})
	var errs []error
	for i, m := range all {
		switch {
		case strings.TrimSpace(m.Name) == "":
			errs = append(errs, fmt.Errorf("fxhttp: the middleware with Order %d has no Name", m.Order))
		case m.Wrap == nil:
			errs = append(errs, fmt.Errorf("fxhttp: the middleware %q has no Wrap", m.Name))
		case i > 0 && all[i-1].Order == m.Order:
			errs = append(errs, fmt.Errorf("fxhttp: the middleware %q and %q both have Order %d: give the outer one a lower Order",
				all[i-1].Name, m.Name, m.Order))
		}
	}
	return all, errors.Join(errs...)
}

func middlewareNames(list []Middleware) []string {
	names := make([]string, len(list))
	for i, m := range list {
		names[i] = m.Name
	}
	return names
}
