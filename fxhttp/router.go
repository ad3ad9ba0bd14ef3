package fxhttp

import (
	"fmt"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// router finds a request's route. It is an http.ServeMux, except that a path which ServeMux
// would clean and redirect goes to the route "/" as it is: a mounted router has its own rules.
type router struct {
	probes probes
	routes []*route
	root   *route // the pattern "/", if there is one
	mux    http.ServeMux
}

// registeredAt is where ServeMux says that a pattern came from: always this file.
var registeredAt = regexp.MustCompile(` \(registered at .*?:\d+\)`)

func (m *router) add(rt *route) (err error) {
	pattern := rt.pattern()
	if rt.policy.Handler == nil {
		return fmt.Errorf("fxhttp: the route %q has no Handler", pattern)
	}
	if err := settings.CheckUnit(fmt.Sprintf("fxhttp: the Timeout of the route %q", pattern), rt.policy.Timeout); err != nil {
		return err
	}
	if at := strings.Index(pattern, "/"); at >= 0 && m.probes.find(pattern[at:]) != nil {
		return fmt.Errorf("fxhttp: the route %q conflicts with a probe: change it, or the path in fxhealth.Options", pattern)
	}
	defer func() {
		if problem := recover(); problem != nil { // ServeMux has no other way to say it
			err = fmt.Errorf("fxhttp: the route %q: %s", pattern, registeredAt.ReplaceAllString(fmt.Sprint(problem), ""))
		}
	}()
	m.mux.Handle(pattern, rt)
	m.routes = append(m.routes, rt)
	if pattern == "/" {
		m.root = rt
	}
	return nil
}

func (m *router) endpoints() (endpoints []*serve.Endpoint) {
	for _, rt := range m.routes {
		endpoints = append(endpoints, rt.policy.Endpoint)
	}
	return endpoints
}

// patterns returns the routes' patterns, sorted, since fx shuffles the routes.
func (m *router) patterns() []string {
	var patterns []string
	for _, rt := range m.routes {
		patterns = append(patterns, rt.pattern())
	}
	slices.Sort(patterns)
	return patterns
}

func (m *router) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if m.root != nil && (len(m.routes) == 1 || !isClean(r.URL.EscapedPath())) {
		r.Pattern = "/"
		m.root.ServeHTTP(w, r)
		return
	}
	m.mux.ServeHTTP(w, r)
}

// isClean says whether ServeMux would route p as it is, and not redirect it.
func isClean(p string) bool {
	clean := path.Clean(p)
	return p == clean || clean != "/" && strings.TrimSuffix(p, "/") == clean
}

// probes are matched before anything else, by their exact paths.
type probes []probe

type probe struct {
	path    string
	handler http.Handler
}

func (p *probes) Handle(path string, h http.Handler) { *p = append(*p, probe{path, h}) }

func (p *probes) find(path string) http.Handler {
	for _, probe := range *p {
		if probe.path == path {
			return probe.handler
		}
	}
	return nil
}
