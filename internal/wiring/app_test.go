package wiring

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

type (
	route  struct{}
	config struct{}
)

// internal/e2e/wiring has every case. This one is also run with the oldest fx that we allow.
func TestFxsPrivateFieldsCanBeRead(t *testing.T) {
	hidden := fx.Module("shop", fx.Provide(As[route]("AsRoute", "routes", func() route { return route{} }), fx.Private))
	server := fx.Invoke(fx.Annotate(func([]route) {}, fx.ParamTags(`group:"routes"`)))
	options := fx.Module("server", fx.Supply(config{}), Options[config](), fx.Invoke(func(config) {}))
	for want, mistake := range map[string]fx.Option{
		"<nil>":            fx.Options(fx.Supply(route{}), fx.Invoke(func(route) {}), fx.Replace(config{})),
		"nothing takes":    fx.Supply(route{}),
		"fx.Private hides": fx.Options(hidden, server),
		`module "config"`:  fx.Module("config", fx.Replace(config{})),
	} {
		if err := fx.New(fx.NopLogger, fx.Provide(Read), options, Receives[route]("AsRoute"), mistake).Err(); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestAnAppThatCannotBeReadStartsWithAWarning(t *testing.T) {
	unknown := Read(fxtest.NewLifecycle(t))
	if err := fx.New(fx.NopLogger, fx.Supply(unknown, route{}), Receives[route]("AsRoute")).Err(); err != nil {
		t.Error(err)
	}
	core, logs := observer.New(zap.WarnLevel)
	if unknown.Warn(zap.New(core)); logs.FilterMessageSnippet("upgrade fxgrace").Len() != 1 {
		t.Errorf("logs: %v", logs.All())
	}
}

func TestAParameterStructMayEmbedSeveralOthers(t *testing.T) {
	type (
		common struct{ fx.In }
		routes struct {
			fx.In

			Route route
		}
		both struct {
			common
			routes
		}
	)
	if got := keys(reflect.TypeFor[both](), "", reflect.TypeFor[fx.In]()); !slices.Contains(got, key{typ: reflect.TypeFor[route]()}) {
		t.Errorf("keys: %v", got)
	}
}

// Half an app would be worse than none: a route whose tag was not read looks like a mistake.
func TestAnFxWithOneFieldRenamedIsNotReadAtAll(t *testing.T) {
	type (
		entry struct {
			Target  any
			Private bool
		}
		known struct {
			name                          string
			provides, decorators, invokes []entry
			modules                       []any
		}
	)
	plain := []entry{{Target: func() {}}}
	with := func(child any) known { return known{"", plain, plain, plain, []any{child}} }
	providing := func(target any) known { return with(known{provides: []entry{{Target: target}}}) }
	if readRoot(reflect.ValueOf(providing(fx.Annotate(func() {})))).unreadable {
		t.Fatal("an app with the fields of today was not read")
	}
	for renamed, root := range map[string]any{
		"modules": with(struct{ provides, decorators, invokes, children []entry }{}),
		"Target":  providing(struct{ Func any }{func() {}}),
		"ResultTags": providing(struct {
			Target             any
			ParamTags, Results []string
		}{Target: func() {}}),
	} {
		if a := readRoot(reflect.ValueOf(root)); !a.unreadable || a.takers != nil {
			t.Errorf("an app was read without %s", renamed)
		}
	}
}
