package fxfatal

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/stacks"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// group is goroutines that start together and are awaited together.
type group struct {
	ctx    context.Context // theirs
	cancel context.CancelCauseFunc

	mu              sync.Mutex
	started, closed bool
	waiting         []*task // until the start
	running         map[*task]struct{}
}

// task is one goroutine of a group.
type task struct {
	name string
	run  func(context.Context) error
	then func(error) // gets run's result, or its crash, before the task counts as done

	goroutine atomic.Pointer[stacks.ID]
	done      chan struct{}
}

func newGroup() *group {
	g := &group{running: map[*task]struct{}{}}
	g.ctx, g.cancel = context.WithCancelCause(context.Background())
	return g
}

// add returns false, and runs nothing, if the group is closed.
func (g *group) add(name string, run func(context.Context) error, then func(error)) bool {
	t := &task{name: name, run: run, then: then, done: make(chan struct{})}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.closed:
		return false
	case g.started:
		g.launchLocked(t)
	default:
		g.waiting = append(g.waiting, t)
	}
	return true
}

func (g *group) start() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.started = true
	for _, t := range g.waiting {
		g.launchLocked(t)
	}
	g.waiting = nil
}

func (g *group) launchLocked(t *task) {
	g.running[t] = struct{}{}
	go usercode.Call(func() error {
		t.goroutine.Store(new(stacks.Current()))
		return t.run(g.ctx)
	}, func(err error) {
		t.then(err)
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.running, t)
		close(t.done)
	})
}

func (g *group) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
}

// wait returns the tasks that are still running when ctx ends, or that came meanwhile.
func (g *group) wait(ctx context.Context) tasks {
	for _, t := range g.stillRunning() {
		select {
		case <-t.done:
		case <-ctx.Done():
		}
	}
	return g.stillRunning()
}

// finish is wait for a group whose tasks may add more. It closes the group when none is left, or ctx ends.
func (g *group) finish(ctx context.Context) tasks {
	for {
		g.wait(ctx)
		g.mu.Lock()
		left := slices.Collect(maps.Keys(g.running))
		over := len(left) == 0 || ctx.Err() != nil
		g.closed = over
		g.mu.Unlock()
		if over {
			return left
		}
	}
}

func (g *group) stillRunning() tasks {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Keys(g.running))
}

type tasks []*task

func (ts tasks) names() (names []string) {
	for _, t := range ts {
		names = append(names, t.name)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// stacks shows where the tasks are blocked.
func (ts tasks) stacks() zap.Field {
	var ids []stacks.ID
	for _, t := range ts {
		if id := t.goroutine.Load(); id != nil {
			ids = append(ids, *id)
		}
	}
	return stacks.Of(ids...)
}
