package wiring

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/internal/settings"
)

// UnderTest is in the graph of an app that lists draintest.Option.
type UnderTest bool

// Options goes into the fx.Module that provides the options T. It fails the app if a change
// to them would not do what it seems to, and applies each [Override].
//
// fx runs a module's own decorator after those around it, so this one has the last word.
func Options[T any]() fx.Option {
	return fx.Decorate(func(options T, p optionsParams[T]) (T, error) {
		slices.SortFunc(p.Overrides, func(a, b override[T]) int { return cmp.Compare(a.order, b.order) })
		for _, o := range p.Overrides {
			o.change(&options)
		}
		var waitsOff []string
		if !p.Test {
			waitsOff = settings.WaitsOff(options)
		}
		return options, p.App.checkDecorators(key{typ: reflect.TypeFor[T]()}, waitsOff)
	})
}

type optionsParams[T any] struct {
	fx.In

	App       *App
	Test      UnderTest     `optional:"true"`
	Overrides []override[T] `group:"overrides"`
}

// checkDecorators refuses a decorator of options that their module cannot see, and one that
// turns waits off by ignoring its input: zero is no wait, and not the default.
func (a *App) checkDecorators(options key, waitsOff []string) error {
	for _, f := range a.decorators {
		if !slices.Contains(f.gives, options) {
			continue
		}
		reached := func(c *function) bool { return slices.Contains(c.gives, options) && f.module.contains(c.module) }
		switch {
		case !slices.ContainsFunc(a.constructors, reached):
			return fmt.Errorf("the change to %v by %v would be ignored, since it reaches only that module: list it directly in fx.New", options, f)
		case waitsOff != nil && !slices.Contains(f.takes, options):
			return fmt.Errorf("%v is replaced whole by %v, which turns off %s, so a stop could fail requests: change single fields with fx.Decorate",
				options, f, strings.Join(waitsOff, ", "))
		}
	}
	return nil
}

// override is one change to the options T. fx shuffles a group, so each has its place.
type override[T any] struct {
	order  int64
	change func(*T)
}

var overridesMade atomic.Int64

// Override is draintest.Override.
func Override[T any](change func(*T)) fx.Option {
	o := override[T]{order: overridesMade.Add(1), change: change}
	return fx.Options(fx.Supply(fx.Annotated{Group: "overrides", Target: o}), fx.Invoke(func(a *App) error {
		if !a.unreadable && a.takersOf(key{typ: reflect.TypeOf(o), group: "overrides"}) == nil {
			return fmt.Errorf("draintest.Override would be ignored: %v is not the options of a listed fxgrace module", reflect.TypeFor[T]())
		}
		return nil
	}))
}
