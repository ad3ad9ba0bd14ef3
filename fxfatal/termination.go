package fxfatal

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/fxgrace/fxgrace/internal/fxerror"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// terminationLimit is as much of the file as Kubernetes keeps.
const terminationLimit = 4096

// terminationLog tells the platform why the process ended.
//
// It is not given to debug.SetCrashOutput. For a fatal error, such as a concurrent
// map write, the runtime would copy the stack without the cause, and a file that is
// not empty keeps Kubernetes from showing the end of the log, which has both.
type terminationLog struct {
	path string
	once sync.Once
}

// open never creates the file: where there is none, nobody will read it.
func (t *terminationLog) open() (*os.File, error) {
	return os.OpenFile(t.path, os.O_WRONLY|os.O_APPEND, 0)
}

// check returns why the file, if it exists, cannot be written.
func (t *terminationLog) check() error {
	f, err := t.open()
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return f.Close()
}

// write records the first cause. It is cut to fit, since Kubernetes would keep its end.
func (t *terminationLog) write(cause error) {
	t.once.Do(func() {
		f, err := t.open()
		if err != nil {
			return // the start has warned of any reason but its absence
		}
		defer f.Close()
		text := redact.Error(cause).Error()
		if crash, ok := errors.AsType[*usercode.Crash](cause); ok {
			text = fmt.Sprintf("%s\n\n%s", text, crash.Stack)
		}
		_, _ = f.WriteString(strings.ToValidUTF8(text[:min(len(text), terminationLimit)], "")) // the log has the cause too
	})
}

// terminationOnFailure is the fx.ErrorHook that records why fx.New failed, as it does for a
// bad variable. There may be no Supervisor by then, and no Options.
type terminationOnFailure struct{}

func (terminationOnFailure) HandleError(err error) {
	if o, bad := optionsFromEnv(); bad == nil && !testing.Testing() {
		(&terminationLog{path: o.TerminationLog}).write(fxerror.Cause(err))
	}
}
