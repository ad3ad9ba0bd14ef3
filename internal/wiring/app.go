// Package wiring finds the wiring that fx would ignore in silence, and fails the app with
// its fix: a value that nothing receives, and options that are changed where their module
// cannot see it. It also builds the helpers, such as fxhttp.AsRoute, that deliver a value.
//
// Every check asks one question of an [App]: does a function that can see this result take
// it? The answer comes from the functions' types, so no constructor is run for it. The package
// does not know what a function then does with a value, or whether fx ever calls it. The checks
// are invokes and decorators, so fx.ValidateApp, which calls none, does not make them.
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
	constructors, decorators, invokes []*function
	takers                            []*function // all of those
	unreadable                        bool        // fx's fields are not as expected, so the lists are empty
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
// and decorators, so it would take a value that an invoke uses for one that nothing does. fx's
// events name no parameters, and go only to the app's own logger. If a release of fx renames
// a field that a verdict rests on, the App is empty: no check fails, and [App.Warn] says so.
func Read(lc fx.Lifecycle) *App {
	return readRoot(field(reflect.ValueOf(lc), "Lifecycle", "logger", "app", "root"))
}

func readRoot(root reflect.Value) *App {
	a := new(App)
	a.add(root, nil)
	if a.unreadable {
		return &App{unreadable: true} // a part of the app would look like wiring with mistakes
	}
	return a
}

func (a *App) add(fxModule reflect.Value, parent *module) {
	m := &module{name: field(fxModule, "name").String(), parent: parent}
	functions := func(list string) (found []*function) {
		for _, entry := range a.list(fxModule, list) {
			found = append(found, a.readFunction(entry, m))
		}
		a.takers = append(a.takers, found...)
		return found
	}
	a.constructors = append(a.constructors, functions("provides")...)
	a.decorators = append(a.decorators, functions("decorators")...)
	a.invokes = append(a.invokes, functions("invokes")...)
	for _, child := range a.list(fxModule, "modules") {
		a.add(child, m)
	}
}

// readFunction takes an entry whose Target is a function, an fx.Annotated or the result of fx.Annotate.
func (a *App) readFunction(entry reflect.Value, m *module) *function {
	target := field(entry, "Target")
	fn := target
	if target.Kind() == reflect.Struct {
		fn = field(target, "Target")
	}
	if fn.Kind() != reflect.Func {
		a.unreadable = true
		return nil
	}
	private := field(entry, "Private")
	f := &function{name: runtime.FuncForPC(fn.Pointer()).Name(), module: m, private: private.Kind() == reflect.Bool && private.Bool()}
	if strings.HasPrefix(f.name, "reflect.") {
		f.name = "fx.Supply or fx.Replace"
	}
	paramTags, resultTags := make([]reflect.StructTag, fn.Type().NumIn()), make([]reflect.StructTag, fn.Type().NumOut())
	if target.Type() == reflect.TypeFor[fx.Annotated]() {
		tag := fmt.Sprintf("name:%q group:%q", field(target, "Name").String(), field(target, "Group").String())
		resultTags = slices.Repeat([]reflect.StructTag{reflect.StructTag(tag)}, len(resultTags))
	} else if target.Kind() == reflect.Struct {
		copy(paramTags, a.tags(target, "ParamTags"))
		copy(resultTags, a.tags(target, "ResultTags"))
	}
	for i, tag := range paramTags {
		f.takes = append(f.takes, keys(fn.Type().In(i), tag, reflect.TypeFor[fx.In]())...)
	}
	for i, tag := range resultTags {
		f.gives = append(f.gives, keys(fn.Type().Out(i), tag, reflect.TypeFor[fx.Out]())...)
	}
	return f
}

func (a *App) tags(annotated reflect.Value, list string) (tags []reflect.StructTag) {
	for _, tag := range a.list(annotated, list) {
		tags = append(tags, reflect.StructTag(tag.String()))
	}
	return tags
}

// keys returns the key of a parameter or a result, or those of its fields if it embeds marker.
func keys(t reflect.Type, tag reflect.StructTag, marker reflect.Type) (all []key) {
	if embeds(t, marker) {
		for member := range t.Fields() {
			all = append(all, keys(member.Type, member.Tag, marker)...)
		}
		return all
	}
	group, options, _ := strings.Cut(tag.Get("group"), ",")
	if group != "" && t.Kind() == reflect.Slice && (marker == reflect.TypeFor[fx.In]() || options == "flatten") {
		t = t.Elem()
	}
	return []key{{typ: t, name: tag.Get("name"), group: group}}
}

func embeds(t, marker reflect.Type) bool {
	return t.Kind() == reflect.Struct && slices.ContainsFunc(slices.Collect(t.Fields()), func(f reflect.StructField) bool {
		return f.Anonymous && (f.Type == marker || embeds(f.Type, marker))
	})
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

// list returns the elements of a field that must be a slice.
func (a *App) list(v reflect.Value, name string) (all []reflect.Value) {
	slice := field(v, name)
	if slice.Kind() != reflect.Slice {
		a.unreadable = true
		return nil
	}
	for _, element := range slice.Seq2() {
		all = append(all, element)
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
