package limiter

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
)

// router is a route that holds a router, at a time that the test sets.
type router struct {
	*Route
	now time.Duration
}

func newRouter() *router { return &router{Route: New(nil).Route("/", false), now: time.Hour} }

func (r *router) find(method, path string) *Route {
	return r.limiter.endpoints.find(r.Route, method, path, r.now)
}

// settled is the endpoint that requests have once there have been many of them.
func (r *router) settled(method string, path func() string) (found *Route) {
	for range 200 {
		found = r.find(method, path())
	}
	return found
}

// nameOf spells out the branches that lead to an endpoint, as "GET /orders/*".
func (r *router) nameOf(found *Route) string {
	for b, e := range r.limiter.endpoints.all() {
		switch {
		case &e.Route != found:
		case b.from == r.Route:
			return b.segment + " "
		default:
			return r.nameOf(b.from) + "/" + b.segment
		}
	}
	return ""
}

func fixed(path string) func() string { return func() string { return path } }

func word() string {
	letters := make([]byte, 12)
	for i := range letters {
		letters[i] = byte('a' + rand.N(26))
	}
	return string(letters)
}

func TestEndpointsAreToldApartByMethodAndPathWithoutIDs(t *testing.T) {
	for path, want := range map[string]string{
		"/orders":       "GET /orders",
		"//orders/":     "GET /orders",
		"/v2/orders/17": "GET /v2/orders/*",
		"/orders/f47ac10b-58cc-4372-a567-0e02b2c3d479/items": "GET /orders/*/items",
		"/charges/ch_3Mq8x7":                     "GET /charges/*",
		"/hooks/anUnguessableTokenOfLettersOnly": "GET /hooks/*",
		"/oauth2/token":                          "GET /oauth2/token",
		"/shop.orders.v1.OrderService/Place":     "GET /shop.orders.v1.OrderService/Place",
		"/" + strings.Repeat("a.", 1000):         "GET /*",
		strings.Repeat("/a", 1000):               "GET " + strings.Repeat("/a", maxDepth),
	} {
		r := newRouter()
		if got := r.nameOf(r.settled("GET", fixed(path))); got != want {
			t.Errorf("%.60s is %q, want %q", path, got, want)
		}
	}
	r := newRouter()
	if r.settled("GET", fixed("/orders")) == r.settled("POST", fixed("/orders")) {
		t.Error("GET and POST share an endpoint")
	}
	if got := r.nameOf(r.settled("GET", func() string { return "/users/" + word() + "/orders" })); got != "GET /users/*/orders" {
		t.Errorf("paths with users' names are %q", got)
	}
}

func TestAScannerNeitherFlushesNorFillsTheEndpoints(t *testing.T) {
	r := newRouter()
	orders := r.settled("GET", fixed("/orders"))
	for i := range 50_000 {
		r.find("GET", "/"+word()+"/"+word())
		r.find(word(), "/orders")
		if r.now += 10 * time.Millisecond; i%1000 == 0 && r.find("GET", "/orders") != orders {
			t.Fatal("an endpoint in use was dropped")
		}
	}
	if n := len(r.limiter.endpoints.all()); n > 20 {
		t.Errorf("paths that never repeat made %d endpoints", n)
	}
	if got := r.nameOf(r.settled("GET", fixed("/reports"))); got != "GET /reports" {
		t.Errorf("an endpoint that came later is %q", got)
	}
}

func TestEndpointsAreBoundedThoughPathsRepeat(t *testing.T) {
	r := newRouter()
	orders := r.settled("GET", fixed("/orders"))
	for range 500 {
		path := fmt.Sprintf("/%s/%s/%s", word(), word(), word())
		for range 3 * minHits {
			r.find("GET", path)
			r.find("PUT", "/deep"+strings.Repeat(path, 2))
			r.find("PUT", "/deep"+strings.Repeat(path, 2))
		}
	}
	if n := len(r.limiter.endpoints.all()); n != maxEndpoints || r.find("GET", "/orders") != orders {
		t.Errorf("there are %d endpoints, want %d with the first among them", n, maxEndpoints)
	}

	r.now += (idlePeriods + 1) * hitPeriod
	if got := r.nameOf(r.settled("GET", fixed("/reports"))); got != "GET /reports" || len(r.limiter.endpoints.all()) > 4 {
		t.Errorf("once they are idle, a new one is %q, among %d", got, len(r.limiter.endpoints.all()))
	}
}
