// Package settings reads a module's options from the environment, and has the checks
// that the options of every module share. What a value means, and which values go
// together, is for the module to say.
package settings

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"time"

	"github.com/caarlos0/env/v11"
)

// FromEnv returns defaults with the variables named by its env tags applied.
// Each is read by [Lookup], and an empty one counts as unset.
//
// A zero field takes its default, but people who type 0 often mean "no limit",
// so a 0 is refused unless the default is zero or the field is tagged zero:"ok".
func FromEnv[T any](defaults T) (T, error) {
	vars := map[string]string{}
	var errs []error
	for field := range reflect.TypeFor[T]().Fields() {
		if name := variableOf(field); name != "" {
			value, err := Lookup(name)
			vars[name], errs = value, append(errs, err)
		}
	}
	parsed := defaults
	err := env.ParseWithOptions(&parsed, env.Options{Environment: vars})

	// env's errors name the Go field, which an operator has never seen.
	var all env.AggregateError
	if err != nil && !errors.As(err, &all) {
		return parsed, err
	}
	for _, err := range all.Errors {
		if bad := (env.ParseError{}); errors.As(err, &bad) {
			field, _ := reflect.TypeFor[T]().FieldByName(bad.Name)
			name := field.Tag.Get("env")
			err = fmt.Errorf("%s is not valid: use %s", shown(name, vars[name]), sample(name, reflect.ValueOf(defaults).FieldByIndex(field.Index)))
		}
		errs = append(errs, err)
	}
	for field, was := range reflect.ValueOf(defaults).Fields() {
		zeroed := !was.IsZero() && reflect.ValueOf(parsed).FieldByIndex(field.Index).IsZero()
		if zeroed && was.CanInt() && !isWait(field) {
			name := field.Tag.Get("env")
			errs = append(errs, fmt.Errorf("%s=%s is ambiguous: unset it for the default, use %s, or use a negative value where a limit can be lifted",
				name, vars[name], sample(name, was)))
		}
	}
	return parsed, errors.Join(errs...)
}

// variableOf returns the name of a field's variable, or "" if it has none.
func variableOf(field reflect.StructField) string {
	name, _, _ := strings.Cut(field.Tag.Get("env"), ",")
	return strings.TrimPrefix(name, "-")
}

// WaitsOff names the fields tagged zero:"ok" that are zero, which for them is no wait and not the default.
func WaitsOff[T any](options T) (names []string) {
	for field, value := range reflect.ValueOf(options).Fields() {
		if isWait(field) && value.IsZero() {
			names = append(names, field.Name)
		}
	}
	return names
}

func isWait(field reflect.StructField) bool { return field.Tag.Get("zero") == "ok" }

// sample describes a valid value for a variable whose default is given.
func sample(name string, def reflect.Value) string {
	switch {
	case def.Type() == reflect.TypeFor[time.Duration]():
		d := time.Duration(def.Int())
		if d <= 0 {
			d = 5 * time.Second
		}
		return fmt.Sprintf("a duration with a unit, such as %s=%s", name, d)
	case def.CanInt():
		return fmt.Sprintf("a whole number in digits, such as %s=%d", name, max(def.Int(), 1))
	default:
		return name + "=true or " + name + "=false"
	}
}

// shown is a rejected value as an error may give it. Anything longer than a
// mistyped number may be a secret that was put into the wrong variable.
func shown(name, value string) string {
	if mistyped.MatchString(value) {
		return fmt.Sprintf("%s=%q", name, value)
	}
	return fmt.Sprintf("the value of %s (%d bytes, not shown)", name, len(value))
}

var mistyped = regexp.MustCompile(`^["']?(?:[-+]?[\d.,_ ]{1,20}[A-Za-zµ%]{0,7}|[A-Za-z]{1,9})?["']?$`)
