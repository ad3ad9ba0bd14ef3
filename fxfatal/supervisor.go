package fxfatal

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/settings"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// Supervisor turns failures into a stop. [Module] provides it. Its methods are
// safe to call at any time, from any goroutine.
//
// It keeps the first failure as the cause, and writes that to the termination log when
// the stop is over. It knows only the goroutines and callbacks that it is given.
type Supervisor struct {
	seq         *fxdrain.Sequence
	termination *terminationLog

	workers, periodic *group
	records           records      // of the periodic runs
	jobs              atomic.Int64 // calls of Once that have not finished

	failing sync.RWMutex // read-held until a failure has been logged

	mu       sync.Mutex
	log      *zap.Logger // nil while the graph is still building it
	unlogged []failure
	err      error
}

type failure struct {
	err   error
	stack []byte
}

func newSupervisor(seq *fxdrain.Sequence, o Options) *Supervisor {
	s := &Supervisor{
		seq: seq, workers: newGroup(), periodic: newGroup(),
		termination: &terminationLog{path: cmp.Or(o.TerminationLog, defaultTerminationLog)},
	}
	seq.OnOutcome(s.conclude)
	return s
}

func (s *Supervisor) start() {
	log := s.logger()
	path := s.termination.path
	if _, err := os.Stat(path); err != nil {
		path = "none" // and what names no file may be a secret in the wrong variable
	}
	log.Info("starting", zap.String("terminationLog", path))
	settings.Warn(log, Options{})
	if err := s.termination.check(); err != nil {
		log.Warn("the termination log cannot be written", zap.Error(err))
	}
	s.workers.start()
}

// logger is not nil once the app is built.
func (s *Supervisor) logger() *zap.Logger {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.log
}

// attach sets the logger, and logs what failed before there was one.
func (s *Supervisor) attach(log *zap.Logger) {
	s.mu.Lock()
	s.log = log
	unlogged := s.unlogged
	s.mu.Unlock()
	for _, f := range unlogged {
		f.logTo(log)
	}
}

// Fail logs err with a stack, drains the app and makes it exit non-zero, also
// before the start or during a stop. It does not wait. Fail(nil) does nothing.
func (s *Supervisor) Fail(err error) {
	if err != nil {
		s.fail(err, debug.Stack())
	}
}

// Err returns the first failure, or nil.
func (s *Supervisor) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// Guard returns f with its panic turned into a call to Fail. It is for callbacks
// and timers, whose goroutines the supervisor did not start and does not await.
//
//	time.AfterFunc(d, sup.Guard("refresh", refresh))
func (s *Supervisor) Guard(name string, f func()) func() {
	return func() {
		defer func() {
			if v := recover(); v != nil {
				s.Fail(fmt.Errorf("%s: %w", name, usercode.Crashed(v)))
			}
		}()
		f()
	}
}

// FatalHook is a zap option that makes logger.Fatal drain the app where it would
// have exited. Fatal still does not return: it ends its goroutine, after the
// deferred calls. Before the start and after the stop it exits at once.
func (s *Supervisor) FatalHook() zap.Option { return zap.WithFatalHook(fatalHook{s}) }

type fatalHook struct{ s *Supervisor }

func (h fatalHook) OnWrite(entry *zapcore.CheckedEntry, fields []zapcore.Field) {
	err := fmt.Errorf("logger.Fatal: %s", entry.Message)
	for _, f := range fields {
		if cause, ok := f.Interface.(error); ok && f.Type == zapcore.ErrorType {
			err = fmt.Errorf("%w: %w", err, cause)
		}
	}
	h.s.Fail(err)
	h.s.seq.StopAndExit(err)
	runtime.Goexit()
}

// fail logs last, because the logger may block.
func (s *Supervisor) fail(err error, stack []byte) {
	s.failing.RLock()
	defer s.failing.RUnlock()
	f := failure{err: err, stack: stack}
	if crash, ok := errors.AsType[*usercode.Crash](err); ok {
		f.stack = crash.Stack
	}
	s.mu.Lock()
	if s.err == nil {
		s.err = err
	}
	first, log := s.err, s.log
	if log == nil {
		s.unlogged = append(s.unlogged, f)
	}
	s.mu.Unlock()

	s.termination.write(first)
	s.seq.Stop(first) // so that it is the cause, however two failures race
	s.seq.Stop(err)
	if log != nil {
		f.logTo(log)
	}
}

// conclude runs before the log's last flush, which must not overtake a failure's record.
func (s *Supervisor) conclude(r fxdrain.Report) {
	if r.Err == nil {
		return
	}
	s.termination.write(r.Err)
	s.failing.Lock()
	defer s.failing.Unlock()
}

func (f failure) logTo(log *zap.Logger) {
	log.Error("fatal error", zap.Error(redact.Error(f.err)), zap.ByteString("stack", f.stack))
}
