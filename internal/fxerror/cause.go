// Package fxerror finds the cause in an error from fx.New, for places that show only a line or two.
package fxerror

import "regexp"

// function is how dig names a constructor: "path/to/pkg".name (file.go:12).
const function = `function .*? \(.*?:\d+\): `

// path is the chain of constructors through which dig came to the one that failed.
var path = regexp.MustCompile(`^(?:could not build arguments for ` + function + `(?:failed to build|could not build value group) .*?: )+` +
	`(?:received non-nil error from ` + function + `)?`)

// Cause returns err without the chain of constructors that its text begins with. It goes by
// the text, because the error that fx gives an fx.ErrorHook cannot be unwrapped. Text of
// any other form is left whole.
func Cause(err error) error { return cause{err} }

type cause struct{ error }

func (c cause) Error() string { return path.ReplaceAllString(c.error.Error(), "") }
func (c cause) Unwrap() error { return c.error }
