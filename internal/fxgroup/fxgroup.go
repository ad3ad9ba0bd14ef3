// Package fxgroup builds helpers such as fxhttp.AsRoute, which put a constructor's result
// into one of fx's value groups. fx ignores in silence a value that misses its group, so the
// package also reads the app's graph to find those. What to do about one is for the module.
package fxgroup

import (
	"fmt"
	"reflect"

	"go.uber.org/fx"
)

// As puts the T that constructor returns into a value group. fx would drop
// any other type in silence, so that fails the app with an error naming helper.
func As[T any](helper, group string, constructor any) any {
	want, got := reflect.TypeFor[T](), reflect.TypeOf(constructor)
	if got == nil || got.Kind() != reflect.Func || got.NumOut() == 0 || got.Out(0) != want {
		constructor = func() (T, error) {
			var none T
			return none, fmt.Errorf("%s needs a constructor whose first result is %v, but got %v", helper, want, got)
		}
	}
	return fx.Annotate(constructor, fx.ResultTags(`group:"`+group+`"`))
}
