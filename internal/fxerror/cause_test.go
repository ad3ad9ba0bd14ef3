package fxerror

import (
	"errors"
	"testing"

	"go.uber.org/fx"
)

type recorder struct{ err error }

func (r *recorder) HandleError(err error) { r.err = err }

func TestCause(t *testing.T) {
	const text = "failed to build index: PORT is not valid\nnor is HOST"
	broken := func() (int, error) { return 0, errors.New(text) }
	for name, app := range map[string]fx.Option{
		"an invoke":     fx.Invoke(func() error { return errors.New(text) }),
		"a constructor": fx.Options(fx.Provide(broken, func(int) string { return "" }), fx.Invoke(func(string) {})),
		"a decorator":   fx.Options(fx.Supply(1), fx.Decorate(broken), fx.Invoke(func(int) {})),
		"a group": fx.Options(fx.Provide(fx.Annotate(broken, fx.ResultTags(`group:"g"`))),
			fx.Invoke(fx.Annotate(func([]int) {}, fx.ParamTags(`group:"g"`)))),
	} {
		var hook recorder
		fx.New(fx.NopLogger, fx.ErrorHook(&hook), app)
		if got := Cause(hook.err).Error(); got != text {
			t.Errorf("%s: got %q", name, got)
		}
	}
}
