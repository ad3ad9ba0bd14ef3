package fxfatal

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// Go runs a goroutine from the app's start, or from now if it has started. Its
// context is cancelled, and it is awaited, in the Workers phase: after the last
// request and message, before any pool closes.
//
// An error or a panic fails the app as [Supervisor.Fail] does. Returning nil is
// fine at any time, and so is context.Canceled once cancelled. A goroutine that
// comes while the phase waits for others is run and awaited too, already cancelled. One
// that comes later cannot be run, since pools are closing, and so fails the stop.
func (s *Supervisor) Go(name string, run func(context.Context) error) {
	origin := debug.Stack()
	added := s.workers.add(name, run, func(err error) {
		gaveWay := s.workers.ctx.Err() != nil && errors.Is(err, context.Canceled) && !usercode.IsCrash(err)
		if !gaveWay {
			s.failTask(name, err, origin)
		}
	})
	if !added {
		s.failTask(name, errNotRun, origin)
	}
}

var errNotRun = errors.New("it was not run, because the app is stopping")

// Once runs a job, such as a migration or a backfill, when the app has started.
// Several run side by side, and when the last has returned, the app stops.
//
// The exit is 0 only if each returned nil. An error or a panic fails the app at
// once. A stop that begins meanwhile cancels the job's context as it does for
// [Supervisor.Go], but here context.Canceled is a failure too: return nil only if
// the job is complete.
func (s *Supervisor) Once(name string, run func(context.Context) error) {
	origin := debug.Stack()
	s.jobs.Add(1)
	finish := func(err error) {
		s.failTask(name, err, origin)
		if s.jobs.Add(-1) == 0 {
			s.seq.Stop(nil)
		}
	}
	job := func(ctx context.Context) error {
		if !s.awaitStart() {
			return errNotRun
		}
		return run(ctx)
	}
	if !s.workers.add(name, job, finish) {
		finish(errNotRun)
	}
}

// awaitStart says whether the app has started and has not begun to stop.
func (s *Supervisor) awaitStart() bool {
	select {
	case <-s.seq.Started():
	case <-s.seq.Draining():
	}
	return !event.Fired(s.seq.Draining())
}

// failTask fails the app unless err is nil. origin is the stack that started the
// task, since a returned error has none of its own.
func (s *Supervisor) failTask(name string, err error, origin []byte) {
	// A goroutine that logger.Fatal ended has been reported by the hook.
	crash, _ := errors.AsType[*usercode.Crash](err)
	reported := crash != nil && crash.Value == nil && s.Err() != nil
	if err != nil && !reported {
		s.fail(fmt.Errorf("%s: %w", name, err), origin)
	}
}

func (s *Supervisor) stopWorkers(ctx context.Context) error {
	s.workers.cancel(nil)
	stuck := s.workers.finish(ctx)
	if len(stuck) == 0 {
		return nil
	}
	s.logger().Error("goroutines were abandoned", zap.Strings("names", stuck.names()), stuck.stacks())
	return fmt.Errorf("abandoned goroutines that had not returned since their context was cancelled: %q", stuck.names())
}
