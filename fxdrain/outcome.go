package fxdrain

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// maxStopErrors bounds what is kept when, say, every request calls Sequence.Stop.
const maxStopErrors = 100

// outcome collects what went wrong, and what became of each hook.
type outcome struct {
	mu         sync.Mutex
	failures   []error
	stopErrors map[string]bool // the texts of those given to Sequence.Stop
	hooks      []HookReport
	sealed     *Report // nil until the last hook has ended
}

func (o *outcome) fail(err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.failures = append(o.failures, err)
}

// failOnce records an error unless it has one with that text. It says whether a
// new error came too late for the logged report.
func (o *outcome) failOnce(err error) (missedReport bool) {
	text := fmt.Sprint(err)
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case o.stopErrors[text], len(o.stopErrors) > maxStopErrors:
		return false
	case len(o.stopErrors) == maxStopErrors:
		err = fmt.Errorf("there were more errors than these %d", maxStopErrors)
	case o.stopErrors == nil:
		o.stopErrors = map[string]bool{}
	}
	o.stopErrors[text] = true
	o.failures = append(o.failures, err)
	return o.sealed != nil
}

func (o *outcome) addHook(h HookReport) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.hooks = append(o.hooks, h)
}

// since returns how many failures there are, and those after the first n.
func (o *outcome) since(n int) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	var errs []error
	for _, err := range o.failures[n:] {
		errs = append(errs, redact.Error(err)) // fx will log it
	}
	return len(o.failures), errors.Join(errs...)
}

// seal completes r with the hooks and the failures so far.
func (o *outcome) seal(r Report) {
	o.mu.Lock()
	defer o.mu.Unlock()
	r.Hooks = o.hooks
	if abandoned := r.abandoned(); len(o.failures) == 0 && abandoned != nil {
		o.failures = append(o.failures, abandoned)
	}
	o.sealed = &r
}

// report is the sealed report, with any failure that has come since.
func (o *outcome) report() Report {
	o.mu.Lock()
	defer o.mu.Unlock()
	r := *o.sealed
	r.Err = errors.Join(o.failures...)
	return r
}

// crashStacks is the log field with the stack of each failure that was a panic.
func (o *outcome) crashStacks() zap.Field {
	o.mu.Lock()
	failures := slices.Clone(o.failures)
	o.mu.Unlock()
	var stacks []byte
	for _, err := range failures {
		if crash, ok := errors.AsType[*usercode.Crash](err); ok {
			stacks = append(append(stacks, crash.Stack...), '\n')
		}
	}
	if stacks == nil {
		return zap.Skip()
	}
	return zap.ByteString("stack", stacks)
}
