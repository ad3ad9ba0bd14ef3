package fxdrain

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/fxgrace/fxgrace/internal/event"
)

// progress is how far the app has come. It settles each race between the start
// and the stop, and runs no code of the app's.
type progress struct {
	// These are closed in this order. An app that is stopped early skips the first.
	started, draining, done chan struct{}

	budget *budget

	mu        sync.Mutex
	hooks     []*hook         // in start order, once the start has begun
	launched  int             // how many of them have had their turn to start
	succeeded int             // and how many of those have started
	opts      Options         // set with startCtx
	startCtx  context.Context // app.Start's; nil until the start begins
	deferred  *cause          // a stop that waits for the start to finish
	cause     *cause          // nil until the stop begins
}

// cause is why a stop began.
type cause struct {
	name      string
	failed    bool            // it was an error, which the outcome has
	ctx       context.Context // app.Stop's; nil if the stop is our own
	skipDelay bool
	// interrupted says that some hooks had yet to start. beginStop sets it.
	interrupted bool
}

func newProgress(b *budget) *progress {
	return &progress{budget: b, started: make(chan struct{}), draining: make(chan struct{}), done: make(chan struct{})}
}

// add returns false if the hook comes too late to be run. One with only an OnStop is
// taken until the stop begins, and counts as the latest to have started.
func (p *progress) add(h *hook) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.startCtx == nil:
		p.hooks = append(p.hooks, h)
	case h.onStart == nil && p.cause == nil:
		close(h.start.returned)
		p.hooks = slices.Insert(p.hooks, p.launched, h)
		p.launched++
		p.succeeded++
	default:
		return false
	}
	return true
}

// beginStart returns false if the app has been started before.
func (p *progress) beginStart(ctx context.Context, o Options) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.startCtx != nil {
		return false
	}
	p.startCtx, p.opts = ctx, o
	slices.SortStableFunc(p.hooks, func(a, b *hook) int { return cmp.Compare(b.owner.phase, a.owner.phase) })
	if p.cause != nil {
		p.planLocked()
	}
	return true
}

// launchNext returns the hook to start now. It returns nil if all have started, or
// if the start was interrupted.
func (p *progress) launchNext() (next *hook, interrupted bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cause != nil {
		return nil, p.cause.interrupted
	}
	if p.launched == len(p.hooks) {
		close(p.started)
		if p.deferred != nil {
			p.beginStopLocked(*p.deferred)
		}
		return nil, false
	}
	p.launched++
	return p.hooks[p.launched-1], false
}

func (p *progress) hookSucceeded() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.succeeded++
}

// launchedHooks is final once the stop has begun.
func (p *progress) launchedHooks() []*hook {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.hooks[:p.launched]) // add may shift them
}

// beginStop is the one way into a stop. It says whether this call began it.
func (p *progress) beginStop(c cause) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.beginStopLocked(c)
}

// stopOnceStarted begins a stop now if the app has started, and else when it has.
func (p *progress) stopOnceStarted(c cause) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if event.Fired(p.started) {
		p.beginStopLocked(c)
	} else {
		p.deferred = &c
	}
}

func (p *progress) beginStopLocked(c cause) bool {
	if p.cause != nil {
		return false
	}
	c.interrupted = p.startCtx == nil || p.succeeded < len(p.hooks)
	p.cause = &c
	if p.startCtx != nil {
		p.planLocked()
	}
	close(p.draining)
	return true
}

// planLocked starts the stop's clock.
func (p *progress) planLocked() {
	o, started := p.opts, event.Fired(p.started)
	serves := slices.ContainsFunc(p.hooks, func(h *hook) bool { return h.owner.phase == Servers })
	if p.cause.skipDelay || !started || !serves {
		o.Delay = 0
	} else if p.cause.failed {
		// A platform that sends a signal is already changing its routes. Of a failure it
		// learns only from several failed probes, and its routing lag comes after those.
		o.Delay += min(o.Delay, (o.Timeout-o.Reserve-o.Delay)/3)
	}
	p.budget.set(o)
	if p.cause.interrupted {
		p.budget.obey(p.startCtx)
	}
	if p.cause.ctx != nil {
		p.budget.obey(p.cause.ctx)
	}
}

// awaitStop returns the cause of the stop, once there is one.
func (p *progress) awaitStop() cause {
	<-p.draining
	return *p.cause // it never changes once draining is closed
}

// running says whether the start has begun and the stop has not ended.
func (p *progress) running() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.startCtx != nil && !event.Fired(p.done)
}
