package fxfatal

import (
	"os"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// Options configures the module. Override it with fx.Decorate.
type Options struct {
	// TerminationLog is the file that gets the cause of a failure, if that file
	// exists. Kubernetes shows it in the pod's status. A failure in fx.New may come
	// before any decorator, so for that only the variable counts.
	// TERMINATION_LOG; default /dev/termination-log.
	TerminationLog string `env:"TERMINATION_LOG"`
}

const defaultTerminationLog = "/dev/termination-log"

func newOptions(seq *fxdrain.Sequence) (Options, error) {
	if seq.UnderTest() {
		return Options{TerminationLog: os.DevNull}, nil
	}
	return optionsFromEnv()
}

func optionsFromEnv() (Options, error) {
	return settings.FromEnv(Options{TerminationLog: defaultTerminationLog})
}
