// Package settings reads a module's options from the environment, and has the checks
// that the options of every module share. What a value means, and which values go
// together, is for the module to say.
package settings

import (
	"errors"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"time"

	"github.com/caarlos0/env/v11"
	"go.uber.org/zap"
)

// FromEnv returns defaults with the variables named by its env tags applied.
// Space around a value is dropped and an empty value counts as unset. A value with
// a comment after it is refused, since env files pass that on as part of the value.
//
// A zero field takes its default, but people who type 0 often mean "no limit",
// so a 0 is refused unless the default is zero or the field is tagged zero:"ok".
func FromEnv[T any](defaults T) (T, error) {
	vars := env.ToMap(os.Environ())
	var errs []error
	for field := range reflect.TypeFor[T]().Fields() {
		if name := field.Tag.Get("env"); comment.MatchString(vars[name]) {
			errs = append(errs, fmt.Errorf(`%s seems to end in a comment, which would be taken as part of its value: move the "#" and what follows to a line of its own`, name))
			delete(vars, name)
		}
	}
	for name, value := range vars {
		vars[name] = strings.TrimSpace(value)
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

var comment = regexp.MustCompile(`\s#|^#\s`)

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

// Warn logs each of T's text variables whose value stands in quotes. A shell removes
// them, but Docker's --env-file and a Compose list do not. It never logs a value.
func Warn[T any](log *zap.Logger, _ T) {
	for field := range reflect.TypeFor[T]().Fields() {
		name := field.Tag.Get("env")
		if field.Type.Kind() == reflect.String && quoted(strings.TrimSpace(os.Getenv(name))) {
			log.Warn("a variable's value is in quotes, which are taken as part of it: remove them", zap.String("variable", name))
		}
	}
}

func quoted(value string) bool {
	return len(value) >= 2 && value[0] == value[len(value)-1] && strings.ContainsAny(value[:1], `"'`)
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
