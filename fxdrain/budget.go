package fxdrain

import (
	"context"
	"sync"
	"time"

	"github.com/fxgrace/fxgrace/internal/event"
)

// plan is the clock of a stop.
//
//	begin ── delay ──┬── servers drain ──┬─ unwind ─┬─ later hooks ─┬─ exit ─┐
//	      ── consumers drain ───────────work                       last     end
//	                                     └────────────── reserve ────────────┘
type plan struct {
	delay, reserve time.Duration
	work           time.Time
}

func (p plan) end() time.Time { return p.work.Add(p.reserve) }

// last leaves a little time in which to return to fx and exit.
func (p plan) last() time.Time { return p.end().Add(-p.reserve / 20) }

func (p plan) unwind() time.Duration { return min(p.reserve/10, time.Second) }

// An allowance says when the context of a hook that began at the given time ends, and
// when the hook is abandoned. None gives a hook more than half of what is left of
// the reserve, so every later hook has its turn.
type allowance func(p plan, began time.Time) (cancel, abandon time.Time)

// forReadiness leaves time for the delay and the drain, which are still to come.
func forReadiness(p plan, began time.Time) (cancel, abandon time.Time) {
	return p.cancelBefore(began, later(halfway(began, p.work.Add(-p.delay)), began.Add(min(p.unwind(), p.last().Sub(began)/2))))
}

// forDraining lasts until the work deadline, and then while cancelled handlers return.
func forDraining(p plan, began time.Time) (cancel, abandon time.Time) {
	from := later(began, p.work)
	return p.work, from.Add(min(2*p.unwind(), p.last().Sub(from)/2))
}

// forClosing includes whatever time the drain has left before the work deadline.
func forClosing(p plan, began time.Time) (cancel, abandon time.Time) {
	return p.cancelBefore(began, later(p.work, halfway(began, p.last())))
}

// telemetryTime is short because an exporter whose collector is down uses all that it gets.
const telemetryTime = 5 * time.Second

// forTelemetry gives each hook half of what is left of telemetryTime, counted from first.
func forTelemetry(first time.Time) allowance {
	return func(p plan, began time.Time) (cancel, abandon time.Time) {
		return p.cancelBefore(began, halfway(began, earlier(first.Add(telemetryTime), p.last())))
	}
}

// cancelBefore ends a hook's context a moment before it is abandoned, so that a hook
// that honours its context gets to say what it was waiting for.
func (p plan) cancelBefore(began, abandon time.Time) (time.Time, time.Time) {
	return abandon.Add(-min(p.unwind(), abandon.Sub(began)/4)), abandon
}

func halfway(from, to time.Time) time.Time { return from.Add(to.Sub(from) / 2) }

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}

// budget holds a plan that may shrink while hooks wait on it.
type budget struct {
	mu      sync.Mutex
	plan    plan
	changed chan struct{} // closed and replaced by each change
}

func newBudget() *budget { return &budget{changed: make(chan struct{})} }

func (b *budget) current() (plan, <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.plan, b.changed
}

func (b *budget) change(edit func(p *plan, now time.Time)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	edit(&b.plan, time.Now())
	close(b.changed)
	b.changed = make(chan struct{})
}

func (b *budget) set(o Options) {
	b.change(func(p *plan, now time.Time) {
		*p = plan{delay: o.Delay, reserve: o.Reserve, work: now.Add(o.Timeout - o.Reserve)}
	})
}

// obey fits the plan to the context of app.Start or app.Stop, at whose end that call returns.
func (b *budget) obey(ctx context.Context) {
	if deadline, ok := ctx.Deadline(); ok {
		b.fit(deadline)
	}
	context.AfterFunc(ctx, b.hurry)
}

func (b *budget) skipDelay() { b.change(func(p *plan, _ time.Time) { p.delay = 0 }) }

// fit shrinks every part of the plan in proportion, to end by deadline.
func (b *budget) fit(deadline time.Time) {
	b.change(func(p *plan, now time.Time) {
		if deadline = later(deadline, now); !deadline.Before(p.end()) {
			return
		}
		scale := func(d time.Duration) time.Duration {
			return time.Duration(float64(d) * float64(deadline.Sub(now)) / float64(p.end().Sub(now)))
		}
		*p = plan{delay: scale(p.delay), reserve: scale(p.reserve), work: now.Add(scale(p.work.Sub(now)))}
	})
}

// hurry moves the work deadline to now.
func (b *budget) hurry() {
	b.change(func(p *plan, now time.Time) {
		p.delay = 0
		if now.Before(p.work) {
			p.work = now
		}
	})
}

func (b *budget) delay() time.Duration {
	p, _ := b.current()
	return p.delay
}

func (b *budget) unwind() time.Duration {
	p, _ := b.current()
	return p.unwind()
}

// wait says whether done was closed in time. It calls until again whenever the plan changes.
func (b *budget) wait(done <-chan struct{}, until func(plan) time.Time) bool {
	for {
		p, changed := b.current()
		select {
		case <-done:
			return true
		case <-time.After(time.Until(until(p))):
			return event.Fired(done)
		case <-changed:
		}
	}
}
