package history

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestASuspectNeverRunsBesideAnotherHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := newIsolation(DefaultTimers())
		var inside atomic.Int64
		var workers sync.WaitGroup
		for seed := range uint64(16) {
			workers.Go(func() {
				random := rand.New(rand.NewPCG(seed, 0))
				for range 200 {
					leave, suspect := gate.leave, random.IntN(10) == 0
					if suspect {
						leave, _ = gate.enterAlone(nil)
					} else {
						gate.enter(t.Context())
					}
					before := inside.Add(1)
					time.Sleep(time.Duration(random.IntN(3)) * time.Millisecond)
					if after := inside.Add(-1); suspect && (before != 1 || after != 0) {
						t.Errorf("a suspect began beside %d handlers and ended beside %d", before-1, after)
					}
					leave()
				}
			})
		}
		workers.Wait()
	})
}

func TestSlowHandlersHoldOthersUpForALimitedTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, began := newIsolation(DefaultTimers()), time.Now()
		gate.enter(t.Context()) // never returns
		leave, ok := gate.enterAlone(nil)
		if waited := time.Since(began); !ok || waited != gate.timers.IsolationWait {
			t.Errorf("the suspect waited %v, and entered: %v", waited, ok)
		}
		gate.enter(t.Context())
		if waited := time.Since(began); waited != gate.timers.IsolationWait+gate.timers.IsolationLimit {
			t.Errorf("the next handler waited until %v", waited)
		}

		gate.leave()
		gate.leave()
		if _, ok := gate.enterAlone(nil); ok {
			t.Error("two suspects ran at once")
		}
		leave()
	})
}

func TestWaitsForIsolationCanBeCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, began := newIsolation(DefaultTimers()), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		gate.enter(ctx)
		if _, ok := gate.enterAlone(ctx.Done()); ok || time.Since(began) != time.Second {
			t.Errorf("after %v, a cancelled suspect entered: %v", time.Since(began), ok)
		}
		if !gate.enter(ctx) {
			t.Error("a cancelled suspect keeps others out")
		}
		gate.leave()
		gate.leave()

		leave, _ := gate.enterAlone(nil)
		defer leave()
		if gate.enter(ctx) {
			t.Error("a cancelled handler entered beside a suspect")
		}
	})
}

func TestSuspectsThatMakeProgressAllGetTheirTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := newIsolation(DefaultTimers())
		var suspects sync.WaitGroup
		for range 64 {
			suspects.Go(func() {
				leave, ok := gate.enterAlone(nil)
				if !ok {
					t.Error("a suspect gave up")
					return
				}
				time.Sleep(gate.timers.IsolationWait / 3)
				leave()
			})
		}
		suspects.Wait()
	})
}
