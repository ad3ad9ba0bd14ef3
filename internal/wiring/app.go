// Package wiring finds the wiring that fx would ignore in silence, and fails the app with
// its fix: a value that nothing receives, and options that are changed where their module
// cannot see it. It also builds the helpers, such as fxhttp.AsRoute, that deliver a value.
//
// Every check asks one question of an [App]: does a function that can see this result take
// it? The answer comes from the functions' types, so no constructor is run for it. The package
// does not know what a function then does with a value, or whether fx ever calls it.
package wiring

import (
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"strings"

	"go.uber.org/fx"
)

// App lists the functions that an app was built from. fxdrain.Module provides it, and
// it never changes.
type App struct {
	constructors, decorators []*function
	takers                   []*function // all of those, and the invokes
}

// function is a constructor, a decorator or an invoke.
type function struct {
	name         string
	module       *module
	private      bool
	takes, gives []key
}

// key is what fx matches a result and a parameter by. In a group, typ is that of one member.
type key struct {
	typ         reflect.Type
	name, group string
}

// module is an fx.Module, or the app itself if it has no parent.
type module struct {
	name   string
	parent *module
}

func (m *module) contains(inner *module) bool {
	return inner != nil && (inner == m || m.contains(inner.parent))
}

// Read lists the functions of the app that lc, which must be fx's own, belongs to.
//
// It reads fx's private fields, and writes none. fx.DotGraph is public but leaves out invokes
// and decorators, so it would take a value that an invoke uses for one that nothing does. If
// a release of fx renames a field the App is empty: no check fails, and [App.Warn] says so.
func Read(lc fx.Lifecycle) *App {
	a := new(App)
	a.add(field(reflect.ValueOf(lc), "Lifecycle", "logger", "app", "root"), nil)
	if a.constructors == nil || a.decorators == nil || len(a.takers) == len(a.constructors)+len(a.decorators) {
		return new(App) // fxdrain.Module alone has all three kinds
	}
	return a
}

func (a *App) add(fxModule reflect.Value, parent *module) {
	m := &module{name: field(fxModule, "name").String(), parent: parent}
	functions := func(list string) (found []*function) {
		for _, entry := range elements(field(fxModule, list)) {
			if f := readFunction(entry, m); f != nil {
				found = append(found, f)
			}
		}
		a.takers = append(a.takers, found...)
		return found
	}
	a.constructors = append(a.constructors, functions("provides")...)
	a.decorators = append(a.decorators, functions("decorators")...)
	functions("invokes")
	for _, child := range elements(field(fxModule, "modules")) {
		a.add(child, m)
	}
}

// readFunction takes an entry whose Target is a function, an fx.Annotated or the result of fx.Annotate.
func readFunction(entry reflect.Value, m *module) *function {
	target := field(entry, "Target")
	fn := target
	if target.Kind() == reflect.Struct {
		fn = field(target, "Target")
	}
	if fn.Kind() != reflect.Func {
		return nil
	}
	private := field(entry, "Private")
	f := &function{name: runtime.FuncForPC(fn.Pointer()).Name(), module: m, private: private.IsValid() && private.Bool()}
	if strings.HasPrefix(f.name, "reflect.") {
		f.name = "fx.Supply or fx.Replace"
	}
	for i, param := range slices.Collect(fn.Type().Ins()) {
		f.takes = append(f.takes, keys(param, tagOf(target, "ParamTags", i), reflect.TypeFor[fx.In]())...)
	}
	for i, result := range slices.Collect(fn.Type().Outs()) {
		f.gives = append(f.gives, keys(result, tagOf(target, "ResultTags", i), reflect.TypeFor[fx.Out]())...)
	}
	return f
}

// tagOf returns what an annotation adds to a function's i'th parameter or result.
func tagOf(target reflect.Value, list string, i int) reflect.StructTag {
	if tags := elements(field(target, list)); i < len(tags) {
		return reflect.StructTag(tags[i].String())
	}
	if group := field(target, "Group"); group.IsValid() && list == "ResultTags" { // an fx.Annotated
		return reflect.StructTag(fmt.Sprintf("name:%q group:%q", field(target, "Name").String(), group.String()))
	}
	return ""
}

// keys returns the key of a parameter or a result, or those of its fields if it embeds marker.
func keys(t reflect.Type, tag reflect.StructTag, marker reflect.Type) (all []key) {
	if t.Kind() == reflect.Struct {
		if embedded, _ := t.FieldByName(marker.Name()); embedded.Type == marker {
			for member := range t.Fields() {
				all = append(all, keys(member.Type, member.Tag, marker)...)
			}
			return all
		}
	}
	group, options, _ := strings.Cut(tag.Get("group"), ",")
	if group != "" && t.Kind() == reflect.Slice && (marker == reflect.TypeFor[fx.In]() || options == "flatten") {
		t = t.Elem()
	}
	return []key{{typ: t, name: tag.Get("name"), group: group}}
}

// field follows a path of fields through pointers and interfaces. It returns the zero Value if there is none.
func field(v reflect.Value, path ...string) reflect.Value {
	for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	switch {
	case len(path) == 0:
		return v
	case v.Kind() == reflect.Struct:
		return field(v.FieldByName(path[0]), path[1:]...)
	}
	return reflect.Value{}
}

func elements(slice reflect.Value) (all []reflect.Value) {
	if slice.Kind() == reflect.Slice {
		for _, element := range slice.Seq2() {
			all = append(all, element)
		}
	}
	return all
}

// takersOf returns the functions that ask for k, whether or not they can see it. One that only
// decorates k does not count. One that asks for an interface does, since fx.As may be at work.
func (a *App) takersOf(k key) (found []*function) {
	fits := func(wanted key) bool {
		return wanted.name == k.name && wanted.group == k.group && k.typ.AssignableTo(wanted.typ) &&
			(wanted.typ == k.typ || wanted.typ.Kind() == reflect.Interface)
	}
	for _, f := range a.takers {
		if slices.ContainsFunc(f.takes, fits) && !slices.Contains(f.gives, k) {
			found = append(found, f)
		}
	}
	return found
}

func (f *function) String() string {
	if f.module.parent == nil {
		return f.name
	}
	return fmt.Sprintf("%s in module %q", f.name, f.module.name)
}

func (k key) String() string {
	switch {
	case k.group != "":
		return fmt.Sprintf("%v in group %q", k.typ, k.group)
	case k.name != "":
		return fmt.Sprintf("%v named %q", k.typ, k.name)
	}
	return k.typ.String()
}
