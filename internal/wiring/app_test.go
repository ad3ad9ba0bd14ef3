package wiring

import (
	"fmt"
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
