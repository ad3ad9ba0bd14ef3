package wiring

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"

	"go.uber.org/fx"
	"go.uber.org/zap"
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

// Receives goes into a module that takes values of T from the app. It fails the app if a T, or
// a pointer to one or a slice of them, is provided and reaches no function. helper delivers one.
func Receives[T any](helper string) fx.Option {
	return ReceivesKind(func(t reflect.Type) bool {
		for t.Name() == "" && (t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice) {
			t = t.Elem()
		}
		return t == reflect.TypeFor[T]()
	}, "wrap its constructor in "+helper, "beside "+helper)
}

// ReceivesKind is [Receives] for the types that match. fix ends the error for a value that
// nothing asks for, and where says where the fx.Private or fx.Invoke stands that loses one.
func ReceivesKind(match func(reflect.Type) bool, fix, where string) fx.Option {
	return fx.Invoke(func(a *App) error {
		var errs []error
		for _, f := range a.constructors {
			for _, k := range f.gives {
				if !match(k.typ) || a.missingModule(k) != "" {
					continue
				}
				takers := a.takersOf(k)
				if takers == nil {
					errs = append(errs, fmt.Errorf("nothing takes the %v from %v, so it would be ignored: %s", k, f, fix))
				} else if f.private && !slices.ContainsFunc(takers, func(t *function) bool { return f.module.contains(t.module) }) {
					errs = append(errs, fmt.Errorf("fx.Private hides the %v from %v, so it would be ignored: remove fx.Private %s", k.typ, f, where))
				}
			}
		}
		for _, f := range a.invokes {
			if i := slices.IndexFunc(f.gives, func(k key) bool { return match(k.typ) && moduleOf[k.group] != "" }); i >= 0 {
				errs = append(errs, fmt.Errorf("fx.Invoke drops the %v from %v, so it would be ignored: use fx.Provide %s", f.gives[i].typ, f, where))
			}
		}
		return errors.Join(errs...)
	})
}

// moduleOf has the module that takes each group of the As helpers.
var moduleOf = map[string]string{
	"fxhealth.checks": "fxhealth.Module",
	"fxhttp.routes":   "fxhttp.Module", "fxhttp.middleware": "fxhttp.Module", "fxhttp.admin": "fxhttp.Admin",
	"fxqueue.consumers": "fxqueue.Module", "fxqueue.consumerLists": "fxqueue.Module", "fxqueue.subscriptions": "fxqueue.Module",
	"fxqueue.streams": "fxqueue.Module", "fxqueue.middleware": "fxqueue.Module",
}

// ourFunction tells what one module offers another, such as fxqueue's check, from the app's own wiring.
var ourFunction = regexp.MustCompile(`^github\.com/fxgrace/fxgrace/fx[a-z]+\.`)

// missingModule names the module whose group k is in, if the app does not list it.
func (a *App) missingModule(k key) string {
	inGroup := func(wanted key) bool { return wanted.group == k.group }
	if moduleOf[k.group] == "" || slices.ContainsFunc(a.takers, func(f *function) bool { return slices.ContainsFunc(f.takes, inGroup) }) {
		return ""
	}
	return moduleOf[k.group]
}

// Warn logs the values that are meant for a module that the app does not list. That
// is no error, since an API and a worker may share their constructors.
func (a *App) Warn(log *zap.Logger) {
	if a.unreadable {
		log.Warn("this version of fx is too new for the wiring to be checked: upgrade fxgrace")
	}
	unused := map[string][]string{}
	for _, f := range a.constructors {
		for _, k := range f.gives {
			if module := a.missingModule(k); module != "" && !ourFunction.MatchString(f.name) {
				unused[module] = append(unused[module], f.String())
			}
		}
	}
	for module, constructors := range unused {
		log.Warn("some constructors have no effect, because their module is not listed", zap.String("module", module), zap.Strings("constructors", constructors))
	}
}
