package blame_test

import (
	"cmp"
	"os"
	"strconv"
	"testing"
	"time"
)

// schedule is the longest that ten attempts take with the default delays.
const schedule = 511 * time.Second

// simulate runs a scenario on a few seeds, or on as many as BLAME_SEEDS says. A
// seed also picks the number of workers and the length of a round trip.
func simulate(t *testing.T, scenario func(t *testing.T, w *world)) {
	t.Parallel()
	seeds, err := strconv.ParseUint(cmp.Or(os.Getenv("BLAME_SEEDS"), "3"), 10, 64)
	if err != nil {
		t.Fatal(err)
	}
	for seed := range seeds {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			w := newWorld(seed)
			w.workers, w.roundTrip = w.oneOf(1, 2, 8, 32), w.between(200*time.Microsecond, 1500*time.Microsecond)
			scenario(t, w)
			if t.Failed() {
				t.Logf("%d replicas of %d workers, MaxAttempts %d, %d deaths", len(w.replicas), w.workers, w.maxAttempts, w.deaths)
			}
		})
	}
}

// wantJustice checks that every message is settled, and that exactly the bad ones are letters.
func (w *world) wantJustice(t *testing.T) {
	t.Helper()
	var unsettled, blamed int
	for _, m := range w.messages {
		if m.settled == 0 {
			unsettled++
		} else if m.letter != (m.kind == bad || m.kind == poison) {
			blamed++
		}
	}
	if unsettled+blamed > 0 {
		t.Errorf("of %d messages, %d are not settled and %d good ones are dead letters", len(w.messages), unsettled, blamed)
	}
}

// wantPrompt checks how long the good messages that were published since the given time waited for their first run.
func (w *world) wantPrompt(t *testing.T, since, limit time.Duration) {
	t.Helper()
	for _, m := range w.messages {
		if m.kind == good && m.published >= since && (m.runs == 0 || m.firstRun-m.published > limit) {
			t.Errorf("message %d was published at %v and first ran at %v", m.sequence, m.published, m.firstRun)
			return
		}
	}
}

// down has the dependency refuse every call for the given time, and runs until that is over.
func (w *world) down(d time.Duration) {
	end := w.now + d
	w.refuses = func(*replica) bool { return w.now < end }
	w.run(d)
}

// restarts kills each replica about once in the given interval, for the given time.
func (w *world) restarts(every, lasting time.Duration) {
	for _, r := range w.replicas {
		for at := w.between(0, every); at < lasting; at += w.between(every/2, every*3/2) {
			w.after(at, r.die)
		}
	}
}

func TestAnOutageUnderTrafficMakesNoLetterAndSparesTheDependency(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.maxAttempts = w.oneOf(3, 10)
		w.start(w.oneOf(1, 3))
		const length = 10 * time.Minute
		w.traffic(500*time.Millisecond, length+time.Minute)
		w.run(w.between(10*time.Second, 20*time.Second))
		w.down(length)
		if limit := len(w.replicas) * int(length/time.Second+5); w.retries > limit {
			t.Errorf("%d retries, want at most %d", w.retries, limit)
		}
		for _, r := range w.replicas {
			if !r.judge.Outage(r.durable(true), r.clock()) {
				t.Error("a replica does not report the outage")
			}
		}
		w.run(20*time.Second + time.Duration(w.unacked)*w.takes*2/time.Duration(w.workers))
		if w.redelivered > 0 {
			t.Errorf("%d messages still wait for a retry", w.redelivered)
		}
		w.run(time.Minute)
		w.wantPrompt(t, 0, 5*time.Second)
		w.wantJustice(t)
	})
}

func TestAnOutageOfHoursAtLowTrafficMakesNoLetterAcrossRestarts(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.failsAfter = w.between(time.Millisecond, 5*time.Second)
		w.start(w.oneOf(1, 2, 5))
		w.traffic(time.Minute, 20*time.Minute)
		w.run(10 * time.Minute)
		w.restarts(20*time.Minute, 2*time.Hour)
		w.down(2 * time.Hour)
		w.run(time.Minute)
		w.wantJustice(t)
	})
}

// Handlers that passed their call before the outage succeed after others have begun to fail, and then nothing more arrives.
func TestAnOutageInTheMiddleOfABatchMakesNoLetter(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.takes, w.maxAttempts = w.between(time.Millisecond, 5*time.Second), w.oneOf(2, 3, 10)
		w.start(w.oneOf(1, 3))
		w.publish(500, good)
		w.run(w.between(0, 3*w.takes))
		w.down(2 * schedule)
		w.run(time.Hour)
		w.wantJustice(t)
	})
}

func TestAnOutageThatComesAndGoesMakesNoLetter(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.start(w.oneOf(1, 3))
		w.publish(300, good)
		w.traffic(time.Duration(w.oneOf(2, 20))*time.Second, 15*time.Minute)
		for range 20 {
			w.down(w.between(10*time.Second, 70*time.Second))
			w.run(w.between(0, 2*time.Second))
		}
		w.run(10 * time.Minute)
		w.wantJustice(t)
	})
}

func TestARateLimitMakesNoLetter(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.start(w.oneOf(1, 3))
		window, calls := time.Duration(w.oneOf(1, 10, 60))*time.Second, map[time.Duration]int{}
		w.refuses = func(*replica) bool { // two calls a second, in fixed windows
			calls[w.now/window]++
			return calls[w.now/window] > int(2*window/time.Second)
		}
		w.publish(w.oneOf(0, 200), good)
		w.traffic(250*time.Millisecond, 5*time.Minute)
		w.run(30 * time.Minute)
		w.wantJustice(t)
	})
}

func TestThrottlingWithAShortRetryAfterMakesNoLetter(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.retryAfter = time.Second
		w.start(w.oneOf(1, 3))
		w.publish(w.oneOf(0, 50), good)
		w.run(5 * time.Second)
		w.after(0, func() { w.publish(20, good) })
		w.down(15 * time.Second)
		w.run(5 * time.Second)
		w.wantJustice(t)
	})
}

func TestOneBrokenReplicaMakesNoLetter(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.maxAttempts = 3
		w.start(3)
		w.refuses = func(r *replica) bool { return r != w.replicas[0] }
		w.publish(100, good)
		w.traffic(100*time.Millisecond, time.Minute)
		w.run(50 * time.Second)
		w.refuses = func(*replica) bool { return false }
		w.run(time.Minute)
		w.wantJustice(t)
	})
}

func TestALoneBadMessageGetsItsAttemptsAndNoMore(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.maxAttempts = w.oneOf(1, 3, 10)
		w.start(w.oneOf(1, 3))
		if every := w.oneOf(0, 100, 60_000); every > 0 {
			w.traffic(time.Duration(every)*time.Millisecond, schedule)
		}
		w.run(5 * time.Second)
		lone := w.publish(w.oneOf(1, 2), bad)
		w.run(schedule + 5*time.Second)
		w.wantJustice(t)
		for _, m := range lone {
			if m.runs != w.maxAttempts || m.deliveries != m.runs {
				t.Errorf("%d runs in %d deliveries", m.runs, m.deliveries)
			}
		}
	})
}

func TestAThousandBadMessagesInARowHoldUpNoGoodOneAndBecomeLetters(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.start(w.oneOf(1, 3))
		w.publish(1000, bad)
		w.run(time.Duration(w.oneOf(0, 60)) * time.Second)
		w.publish(200, good) // and then no more
		w.run(2 * schedule)
		w.wantPrompt(t, 0, 30*time.Second)
		w.wantJustice(t)
	})
}

func TestBadMessagesThatEndAfterTheGoodOnesDoNotShieldTheRest(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.failsAfter, w.takes = time.Second, time.Millisecond
		w.start(1)
		w.publish(100, bad)
		w.publish(20, good)
		if w.run(3 * schedule); w.unacked >= w.workers {
			t.Errorf("%d messages are left", w.unacked)
		}
		w.publish(1, good)
		w.run(2 * schedule)
		w.wantJustice(t)
	})
}

func TestBadMessagesAmongFlakyOnesBecomeLettersAcrossRestarts(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.start(w.oneOf(1, 3))
		share := w.oneOf(2, 10, 50)
		for range 500 {
			switch n := w.random.IntN(100); {
			case n < share:
				w.publish(1, bad)
			case n < share+10:
				w.publish(1, flaky)
			default:
				w.publish(1, good)
			}
			w.run(200 * time.Millisecond)
		}
		w.traffic(5*time.Second, 3*schedule)
		w.restarts(5*time.Minute, schedule)
		w.run(3*schedule + time.Minute)
		w.wantJustice(t)
	})
}

func TestSlowFailuresLeaveNewMessagesHalfOfTheTime(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		failing := 200
		if w.workers, w.failsAfter = w.oneOf(1, 8), 200*time.Millisecond; w.workers == 8 {
			failing, w.failsAfter = 500, time.Second
		}
		w.start(1)
		last := w.publish(failing, bad)[failing-1]
		for last.failures == 0 {
			w.run(time.Second)
		}
		tried := w.now
		w.traffic(100*time.Millisecond, 5*time.Minute)
		w.run(time.Hour)
		w.wantPrompt(t, tried, 5*time.Second)
		w.wantJustice(t)
	})
}

// Putting a retry off costs a round trip, and enough of those could fill all of a worker's time.
func TestPutOffsOnASlowLinkDoNotStarveNewMessages(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.workers, w.maxAttempts, w.failsAfter, w.roundTrip = 1, -1, 200*time.Millisecond, w.between(8*time.Millisecond, 30*time.Millisecond)
		w.start(1)
		w.publish(200, bad)
		w.traffic(time.Second, 10*time.Minute)
		w.run(5 * time.Minute)
		tried := w.now
		w.run(6 * time.Minute)
		w.wantPrompt(t, tried, 10*time.Second)
	})
}

// Retries that fail at once use little of a worker's time in the handler, and all of it in round trips.
func TestQuickRetriesOnASlowLinkDoNotStarveNewMessages(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.workers, w.maxAttempts, w.retryAfter, w.roundTrip = 1, -1, time.Second, w.between(8*time.Millisecond, 30*time.Millisecond)
		w.failsAfter = time.Millisecond
		w.start(1)
		w.publish(200, bad)
		w.traffic(time.Second, 4*time.Minute)
		w.run(2 * time.Minute)
		tried := w.now
		w.run(3 * time.Minute)
		w.wantPrompt(t, tried, 10*time.Second)
	})
}

func TestWithOneMessageOutAtATimeEveryFailureCounts(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.maxAckPending = 1
		w.start(w.oneOf(1, 3))
		w.publish(5, bad)
		w.publish(5, good)
		w.run(5*schedule + time.Minute)
		if w.wantJustice(t); w.retries != 5*9 || w.putOffs > 0 {
			t.Errorf("%d retries, and %d were put off", w.retries, w.putOffs)
		}
	})
}

func TestAVersionThatCrashesOnEveryMessageQuarantinesNone(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.restartAfter = time.Duration(w.oneOf(1, 10, 60)) * time.Second
		w.start(w.oneOf(1, 3))
		length := time.Duration(w.oneOf(5, 60)) * time.Minute
		w.publish(20, good)
		w.run(10 * time.Second)
		rollback := w.now + length
		w.crashes = func() bool { return w.now < rollback }
		w.publish(w.oneOf(3, 20, 200), good)
		if w.oneOf(0, 1) == 1 {
			w.traffic(10*time.Second, length)
		}
		w.run(length + 8*time.Minute)
		w.wantJustice(t)
	})
}

func TestUnrelatedKillsQuarantineNone(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.takes = 6 * time.Second
		w.start(1)
		w.publish(40, good)
		every := w.between(2*time.Second, 12*time.Second)
		w.restarts(every, 46*every)
		w.run(46*every + 10*time.Minute)
		w.wantJustice(t)
	})
}

func TestALonePoisonIsQuarantinedAfterFourCrashes(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.start(w.oneOf(1, 3))
		if w.oneOf(0, 1) == 1 {
			w.traffic(100*time.Millisecond, 3*time.Minute)
		}
		w.run(time.Second)
		m := w.publish(1, poison)[0]
		w.run(5 * time.Minute)
		if w.wantJustice(t); w.deaths != 4 || m.settled-m.published > 4*ackWait+3*time.Second {
			t.Errorf("it was quarantined after %v", m.settled-m.published)
		}
	})
}

func TestSlowBystandersAreClearedSideBySide(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.workers, w.takes = 32, 5*time.Second
		w.start(1)
		before := w.random.IntN(32)
		w.publish(before, good)
		w.publish(1, poison)
		w.publish(31-before, good)
		w.run(2*ackWait + 65*time.Second)
		if w.unacked > 8 { // the poison, and those that its crash as a suspect caught beside it
			t.Errorf("%d messages are left", w.unacked)
		}
		w.run(3 * time.Hour) // with no witnesses, the order among those is left to chance
		w.wantJustice(t)
	})
}

func TestSeveralPoisonsAreQuarantinedAtLowTraffic(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.restartAfter, w.takes = time.Duration(w.oneOf(1, 60))*time.Second, time.Duration(w.oneOf(20, 20_000))*time.Millisecond
		w.start(w.oneOf(1, 3))
		w.publish(5, poison)
		w.traffic(30*time.Second, 3*time.Hour)
		w.run(3*time.Hour + 10*time.Minute)
		w.wantJustice(t)
	})
}

// New messages that all fail once look like an outage between any two of their retries.
func TestRetriesThatSucceedKeepUpWithNewMessagesThatAllFail(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.workers, w.retryAfter = 32, time.Duration(w.oneOf(0, 5))*time.Second
		w.start(w.oneOf(1, 3))
		for range 10_000 {
			w.publish(1, flaky)
			w.run(w.between(0, 4*time.Millisecond))
		}
		if w.run(7 * time.Second); w.unacked > 0 {
			t.Errorf("%d messages are left, after %d put-offs", w.unacked, w.putOffs)
		}
	})
}
