package fxhttp_test

import (
	"fmt"
	"net/http"
	"testing"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxhttp"
)

func provide(m fxhttp.Middleware) fx.Option {
	return fx.Provide(fxhttp.AsMiddleware(func() fxhttp.Middleware { return m }))
}

// signing adds its name to a header on the way in.
func signing(name string, order int) fxhttp.Middleware {
	return fxhttp.Middleware{Name: name, Order: order, Wrap: func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Add("Passed", name)
			next.ServeHTTP(w, r)
		})
	}}
}

func newDenyAll() fxhttp.Middleware {
	return fxhttp.Middleware{Name: "deny", Order: 5, Wrap: func(http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) })
	}}
}

func TestModulesContributeMiddlewareInOrder(t *testing.T) {
	t.Parallel()
	for range 5 { // fx shuffles a group
		s := start(t, http1, nil, provide(signing("first", 0)), provide(signing("second", 1)), handle("/", hello),
			fx.Module("auth", provide(signing("auth", 10)), fx.Module("nested", provide(signing("tenant", 20)))),
			fx.Module("telemetry", provide(signing("log", -1)), provide(signing("trace", -100))))
		wantText(t, fmt.Sprintf("%q", s.get("/").want(t, 200, "hello").header["Passed"]),
			`["trace" "log" "first" "second" "auth" "tenant"]`)
		wantText(t, s.awaitLog("using middleware"), "[trace log first second auth tenant]")
	}
}

func TestAModulesMiddlewareGuardsEveryRequestButTheProbes(t *testing.T) {
	t.Parallel()
	for name, option := range map[string]fx.Option{
		"in a module":         fx.Module("auth", fx.Provide(fxhttp.AsMiddleware(newDenyAll))),
		"private at the root": fx.Provide(fxhttp.AsMiddleware(newDenyAll), fx.Private),
		"passed on":           fx.Provide(newDenyAll, fxhttp.AsMiddleware(func(m fxhttp.Middleware) fxhttp.Middleware { m.Order = 0; return m })),
	} {
		t.Run(name, func(t *testing.T) {
			s := start(t, http1, nil, fx.Module("orders", handle("/orders", hello)), option)
			s.get("/orders").want(t, 403, "")
			s.get("/nowhere").want(t, 403, "")
			s.get("/health/live").want(t, 200, "ok")
		})
	}
}

func TestMiddlewareMistakesFailTheStart(t *testing.T) {
	t.Parallel()
	unused := []string{"would be ignored", "fxhttp.AsMiddleware"}
	for name, tc := range map[string]struct {
		option fx.Option
		want   []string
	}{
		"same order":       {fx.Options(provide(signing("b", 7)), provide(signing("a", 7))), []string{`"a" and "b" both have Order 7`}},
		"no order":         {fx.Options(provide(signing("b", 0)), provide(signing("a", 0))), []string{`"a" and "b" both have Order 0`}},
		"no name":          {provide(signing(" ", 3)), []string{"Order 3 has no Name"}},
		"no Wrap":          {provide(fxhttp.Middleware{Name: "a"}), []string{`"a" has no Wrap`}},
		"nil handler":      {provide(fxhttp.Middleware{Name: "a", Wrap: func(http.Handler) http.Handler { return nil }}), []string{`"a" returned a nil handler`}},
		"a plain function": {fx.Provide(fxhttp.AsMiddleware(wrapWriter)), []string{"fxhttp.AsMiddleware", "fxhttp.Middleware"}},
		"no AsMiddleware":  {fx.Provide(newDenyAll), append(unused, "fxhttp_test.newDenyAll")},
		"supplied":         {fx.Supply(newDenyAll()), unused},
		"a pointer":        {fx.Provide(func() *fxhttp.Middleware { return nil }), unused},
		"a slice":          {fx.Provide(func() []fxhttp.Middleware { return nil }), unused},
		"named":            {fx.Provide(fx.Annotate(newDenyAll, fx.ResultTags(`name:"auth"`))), unused},
		"another group":    {fx.Provide(fx.Annotate(newDenyAll, fx.ResultTags(`group:"middleware"`))), append(unused, `group "middleware"`)},
		"cannot be built":  {fx.Provide(func(*testing.B) fxhttp.Middleware { return newDenyAll() }), unused},
		"private and bare": {fx.Module("auth", fx.Provide(newDenyAll, fx.Private)), unused},
		"private": {fx.Options(provide(signing("log", 1)), fx.Module("auth", fx.Provide(fxhttp.AsMiddleware(newDenyAll), fx.Private))),
			[]string{"fx.Private hides", `fxhttp_test.newDenyAll in module "auth"`}},
	} {
		t.Run(name, func(t *testing.T) {
			app, _ := newApp(fxhttp.Module, tc.option)
			wantText(t, app.Err(), tc.want...)
		})
	}
}
