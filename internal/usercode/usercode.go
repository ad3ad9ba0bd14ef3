// Package usercode calls code that may panic or call runtime.Goexit, and makes either an error.
// Every hook, handler and check of the app's goes through it, so that none can end the process
// or leave its caller waiting. It sets no time limit; the caller decides when to give up.
package usercode

import (
	"errors"
	"fmt"
	"runtime/debug"

	"go.uber.org/zap"
)

// Crash is the error of user code that panicked or called runtime.Goexit.
type Crash struct {
	// Value is what recover returned: nil after Goexit.
	Value any
	Stack []byte
}

// Crashed describes what recover returned. Call it in the deferred function,
// while the stack that crashed is still there.
func Crashed(recovered any) *Crash { return &Crash{Value: recovered, Stack: debug.Stack()} }

func (c *Crash) Error() string {
	if c.Value == nil {
		return "the goroutine exited without returning (logger.Fatal or runtime.Goexit)"
	}
	return fmt.Sprintf("panic: %v", c.Value)
}

// Unwrap returns the panic's value if that is an error that can be unwrapped in
// turn. A nil pointer may not be, and would panic again in whoever recovered it.
func (c *Crash) Unwrap() error {
	defer func() { _ = recover() }()
	err, _ := c.Value.(error)
	_ = IsCrash(err)
	return err
}

// Call runs user code and gives done its error, or a *Crash. done runs exactly
// once, even after runtime.Goexit, which ends the goroutine as soon as it has.
func Call(run func() error, done func(error)) {
	var err error
	returned := false
	defer func() {
		if !returned {
			err = Crashed(recover())
		}
		done(err)
	}()
	if err = run(); err != nil {
		// The methods of a nil pointer may panic. Let them do it here, not in a logger.
		_, _ = err.Error(), IsCrash(err)
	}
	returned = true
}

// Go is Call in a new goroutine. The caller owns the goroutine, and may give up on it.
func Go(run func() error) <-chan error {
	result := make(chan error, 1)
	go Call(run, func(err error) { result <- err })
	return result
}

// Stack is the log field for the stack of the crash in err, if there is one.
func Stack(err error) zap.Field {
	if crash, ok := errors.AsType[*Crash](err); ok {
		return zap.ByteString("stack", crash.Stack)
	}
	return zap.Skip()
}

// IsCrash says whether err holds a *Crash.
func IsCrash(err error) bool { return errors.As(err, new(*Crash)) }
