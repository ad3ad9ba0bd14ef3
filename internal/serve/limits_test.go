package serve

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

func TestALimitIsLoggedOnceInAnIntervalWithItsCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.WarnLevel)
		limits := LimitLog{Log: zap.New(core)}
		for range 12 {
			limits.Warn("too large", "MAX", "/a")
			time.Sleep(time.Second)
		}
		limits.Warn("too large", "MAX", "/b")
		var got []any
		for _, record := range logs.FilterField(zap.String("setting", "MAX")).All() {
			got = append(got, record.ContextMap()["timesSinceStart"])
		}
		if fmt.Sprint(got) != "[1 12 1]" {
			t.Errorf("logged %v", logs.All())
		}
	})
}

func TestAMovedRequestFreesItsSharedSlotAndKeepsItsOwn(t *testing.T) {
	requests, streams := &Slots{Limit: 1}, &Slots{Limit: 1}
	e := &Endpoint{Own: Slots{Limit: 2}, Shared: requests}
	got := fmt.Sprint(e.Take(), e.Take(), e.Move(streams), e.Take(), e.Move(streams))
	e.Free()
	e.FreeMoved(streams)
	if held := e.Own.Used() | requests.Used() | streams.Used(); got != "true false true true false" || held != 0 {
		t.Errorf("got %s, and slots are held: %t", got, held != 0)
	}
}

type fakeConn struct {
	set   *Conns[*fakeConn]
	since time.Time
	busy  bool
	gone  bool
}

func (c *fakeConn) IdleSince() (time.Time, bool) { return c.since, !c.busy }

func (c *fakeConn) Evict() bool {
	c.gone = true
	c.set.Remove(c)
	return true
}

func TestTheOldestIdleConnectionIsEvictedAndABusyOneIsWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		set := NewConns[*fakeConn](CapConfig{Limit: 3, Log: zap.NewNop(), Timers: DefaultTimers()})
		add := func(busy bool) *fakeConn {
			set.MakeRoom(nil)
			c := &fakeConn{set: set, since: time.Now(), busy: busy}
			set.Add(c)
			time.Sleep(time.Second)
			return c
		}
		busy, older, newer := add(true), add(false), add(false)
		if add(true); busy.gone || !older.gone || newer.gone {
			t.Errorf("gone are the busy one: %t, the older: %t, the newer: %t", busy.gone, older.gone, newer.gone)
		}
		add(true)
		time.AfterFunc(time.Minute, func() {
			if !set.Crowded() {
				t.Error("it does not say that a client is waiting")
			}
			set.Remove(busy)
		})
		began := time.Now()
		if set.MakeRoom(nil); time.Since(began) != time.Minute {
			t.Errorf("there was room after %v", time.Since(began))
		}
	})
}
