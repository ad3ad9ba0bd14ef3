// Package draintest makes an app safe to run in tests, also in parallel ones.
package draintest

import (
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/internal/wiring"
)

// Option goes into fxtest.New beside the app's own options. It changes the defaults
// of the modules: no drain delay, free loopback ports, no signal handlers, no
// termination log, and no request refused for want of CPU. The real start and stop
// code still runs, and the app's own fx.Decorate still outranks these defaults.
var Option = fx.Supply(wiring.UnderTest(true))

// Override changes the options of any fxgrace module for a test, after the app's own
// fx.Decorate. A second fx.Decorate of one type would fail with "already decorated".
//
//	draintest.Override(func(o *fxhttp.Options) { o.MaxBodyBytes = 10 })
//
// Several apply in the order that they were made. Only the module sees the change: a
// constructor of the app's that takes the options gets them as they were.
func Override[Options any](change func(*Options)) fx.Option { return wiring.Override(change) }
