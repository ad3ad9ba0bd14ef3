package consume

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
		turn := make(chan struct{}, 1) // as blame.Process gives it
		for seed := range uint64(16) {
			workers.Go(func() {
				random := rand.New(rand.NewPCG(seed, 0))
				for range 200 {
					leave, suspect := gate.leave, random.IntN(10) == 0
					if suspect {
						turn <- struct{}{}
						reopen := gate.enterAlone(nil)
						leave = func() { reopen(); <-turn }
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
		reopen := gate.enterAlone(nil)
		if waited := time.Since(began); waited != gate.wait {
			t.Errorf("the suspect waited %v", waited)
		}
		time.Sleep(time.Second)
		gate.enter(t.Context())
		if waited := time.Since(began); waited != gate.wait+gate.limit {
			t.Errorf("the next handler waited until %v", waited)
		}
		if time.Sleep(time.Hour); reopen() != gate.limit-time.Second {
			t.Errorf("it held others up for %v", reopen())
		}
	})
}

func TestWaitsForIsolationCanBeCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, began := newIsolation(DefaultTimers()), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		gate.enter(ctx)
		if heldUp := gate.enterAlone(ctx.Done())(); heldUp != 0 || time.Since(began) != time.Second {
			t.Errorf("a cancelled suspect waited %v, and held others up for %v", time.Since(began), heldUp)
		}
		if !gate.enter(ctx) {
			t.Error("a cancelled suspect keeps others out")
		}
		gate.leave()
		gate.leave()

		defer gate.enterAlone(nil)()
		if gate.enter(ctx) {
			t.Error("a cancelled handler entered beside a suspect")
		}
	})
}
