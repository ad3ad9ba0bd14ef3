// Package wait has the few ways in which the queue's packages wait and wake each
// other. Every wait ends with its context, because a stop must keep its deadline.
package wait

import (
	"context"
	"sync/atomic"
	"time"
)

// Sleep says whether d passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// For says whether event fired before ctx ended.
func For(ctx context.Context, event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	case <-ctx.Done():
		return false
	}
}

// Until says whether a condition came to hold before ctx ended. It polls, so it
// is for starts and stops, and for state that nats.go raises no usable event for.
func Until(ctx context.Context, holds func() bool) bool {
	for !holds() {
		if !Sleep(ctx, 2*time.Millisecond) {
			return false
		}
	}
	return true
}

// Signal wakes the receiver of a channel with room for one value, now or when
// it next waits. It never blocks, and signals that are not yet taken count as one.
func Signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// Group is a sync.WaitGroup whose Wait can be given up on, and to which
// goroutines may be added during that wait. The zero value is ready.
type Group struct{ running atomic.Int64 }

// Go runs task in a new goroutine.
func (g *Group) Go(task func()) {
	g.running.Add(1)
	go func() {
		defer g.running.Add(-1)
		task()
	}()
}

// Wait says whether every task had returned before ctx ended.
func (g *Group) Wait(ctx context.Context) bool {
	return Until(ctx, func() bool { return g.running.Load() == 0 })
}
