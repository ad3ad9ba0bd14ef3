package fxdrain

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/settings"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// starter runs the OnStart hooks, one at a time, for fx's goroutine.
type starter struct {
	seq *Sequence
	ctx context.Context // the hooks'
}

// beginStart starts the goroutines that live as long as the app: the one that
// will carry out the stop, and those that it waits for.
func beginStart(outer context.Context, s *Sequence) (*starter, error) {
	if !s.progress.beginStart(outer, s.opts) {
		return nil, errors.New("fxdrain: an app starts only once; make another with fx.New")
	}
	ctx, cancel := keepTimeForRollback(outer, s.opts.Reserve)
	st := &starter{seq: s, ctx: ctx}
	context.AfterFunc(ctx, st.expired)

	stopListening := s.signals.listen(s)
	stopNotifying := notifySystemd(s)
	go func() {
		carryOutStop(outer, s, cancel)
		cancel()
		stopNotifying()
		stopListening()
		close(s.progress.done)
		s.exit.afterStop()
	}()

	o := s.opts
	s.log.Info("starting", zap.Duration("timeout", o.Timeout), zap.Duration("delay", o.Delay), zap.Duration("reserve", o.Reserve), zap.String("signals", o.Signals))
	settings.Warn(s.log, o)
	s.wiring.Warn(s.log)
	return st, nil
}

// keepTimeForRollback ends the hooks' context early, since app.Run exits at outer's deadline.
func keepTimeForRollback(outer context.Context, reserve time.Duration) (context.Context, context.CancelFunc) {
	deadline, ok := outer.Deadline()
	if !ok {
		return context.WithCancel(outer)
	}
	return context.WithDeadline(outer, deadline.Add(-min(reserve, time.Until(deadline)/5)))
}

// run starts every hook. It returns false as soon as a stop has interrupted it.
func (st *starter) run() bool {
	p := st.seq.progress
	for {
		h, interrupted := p.launchNext()
		if h == nil {
			return !interrupted
		}
		st.startHook(h)
	}
}

// startHook returns when the hook has started or a stop has begun.
func (st *starter) startHook(h *hook) {
	p := st.seq.progress
	if h.onStart == nil {
		p.hookSucceeded()
		close(h.start.returned)
		return
	}
	st.seq.log.Debug("running an OnStart hook", zap.String("hook", h.startName), zap.String("appendedBy", h.caller))
	h.start.launch(func() error { return h.onStart(st.ctx) }, func(err error) {
		if err == nil {
			p.hookSucceeded()
			return
		}
		ended := st.ctx.Err()
		if ended != nil {
			st.expired() // first, since it is the cause
		}
		// A hook that only gave way to a stop has not failed. After a timeout, though,
		// its error may say what it was waiting for.
		gaveWay := errors.Is(ended, context.Canceled) && errors.Is(err, ended) && !usercode.IsCrash(err)
		if !gaveWay && (ended == nil || err.Error() != ended.Error()) {
			st.seq.Stop(fmt.Errorf("OnStart hook %s (appended by %s): %w", h.startName, h.caller, err))
		}
	})
	select {
	case <-h.start.returned:
	case <-p.draining:
	}
}

// expired fails the start because its context ended, unless it is over anyway.
func (st *starter) expired() {
	p := st.seq.progress
	if event.Fired(p.started) || event.Fired(p.draining) {
		return
	}
	if err := st.ctx.Err(); errors.Is(err, context.DeadlineExceeded) {
		st.seq.Stop(fmt.Errorf("the start timed out %s; raise fx.StartTimeout, of which up to a fifth is kept for the rollback: %w", placeInStart(p), err))
	} else {
		st.seq.Stop(fmt.Errorf("the start was cancelled %s: %w", placeInStart(p), err))
	}
}

func placeInStart(p *progress) string {
	for _, h := range slices.Backward(p.launchedHooks()) {
		if h.onStart != nil {
			return fmt.Sprintf("in OnStart hook %s (appended by %s)", h.startName, h.caller)
		}
	}
	return "before any hook"
}
