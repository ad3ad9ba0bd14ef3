package fxdrain

import (
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
)

// Tally counts the work that ran to its end, the work that the deadline cut short, and
// the work that is safely stored and waits for another process.
type Tally struct{ Finished, Abandoned, Waiting int }

func (t Tally) field(key string) zap.Field {
	fields := []zap.Field{zap.Int("finished", t.Finished), zap.Int("abandoned", t.Abandoned)}
	if t.Waiting > 0 {
		fields = append(fields, zap.Int("waiting", t.Waiting))
	}
	return zap.Dict(key, fields...)
}

// Counter is how a module fills one [Tally] of the [Report]. Get it from
// [Sequence.Counter]. It is safe for concurrent use.
type Counter struct {
	draining                     <-chan struct{}
	finished, abandoned, waiting atomic.Int64
}

// AddFinished counts work that ran to its end. It does nothing until the stop
// has begun, so a module can call it for all its work.
func (c *Counter) AddFinished(n int) {
	if event.Fired(c.draining) {
		c.finished.Add(int64(n))
	}
}

// AddAbandoned counts work that the stop cut short. Any such work fails the stop.
func (c *Counter) AddAbandoned(n int) { c.abandoned.Add(int64(n)) }

// AddWaiting counts stored work that the stop leaves to another process, such as the
// rows of an outbox. Nothing is lost, so the stop stays clean.
func (c *Counter) AddWaiting(n int) { c.waiting.Add(int64(n)) }

// counters holds an app's counters by name.
type counters struct {
	mu     sync.Mutex
	byName map[string]*Counter
}

func (cs *counters) get(name string, draining <-chan struct{}) *Counter {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.byName == nil {
		cs.byName = map[string]*Counter{}
	}
	if cs.byName[name] == nil {
		cs.byName[name] = &Counter{draining: draining}
	}
	return cs.byName[name]
}

func (cs *counters) tallies() map[string]Tally {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	tallies := make(map[string]Tally, len(cs.byName))
	for name, c := range cs.byName {
		tallies[name] = Tally{Finished: int(c.finished.Load()), Abandoned: int(c.abandoned.Load()), Waiting: int(c.waiting.Load())}
	}
	return tallies
}
