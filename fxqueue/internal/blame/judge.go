package blame

import (
	"sync"
	"time"
)

const (
	// survivedRuns is how many of its handler's usual runs a process must have lasted
	// before its death during one more is put down to the message.
	survivedRuns = 10
	// maxExcusedBackoff is the fifth delay, which is 16 s by default.
	maxExcusedBackoff = 5
)

// Judge applies the rules to the messages of one consumer in one process. It is
// safe for concurrent use.
//
// A first delivery starts as [First] and a later one with [Judge.Admit]. Each run
// that is to take place ends with [Judge.End], and a failure then goes to [Judge.Count].
type Judge struct {
	process     *Process
	maxAttempts int

	mu      sync.Mutex
	trust   trust
	budget  budget
	putOffs putOffs
	usual   average // of the runs that succeed
	// crashingFor is how long before this process began its oldest suspect did.
	crashingFor time.Duration
}

// NewJudge is for a consumer in the given process. A negative maxAttempts is no limit.
func NewJudge(p *Process, workers, maxAttempts int) *Judge {
	return &Judge{process: p, maxAttempts: maxAttempts, budget: budget{workers: workers}}
}

// Durable is what the server last said of the consumer, over all replicas, and what this one has in hand.
type Durable struct {
	Unacked     int // messages that are delivered and not yet settled
	Redelivered int // those of them that have been delivered more than once
	AckWait     time.Duration
	NewWaiting  bool // messages wait for their first run
	Busy        bool // other handlers of this consumer are running here
}

// Step is what to do with a delivery.
type Step uint8

// The steps, from the most trusting to the least.
const (
	Plain      Step = iota // run it
	Marked                 // store its record, and then run it
	Suspect                // the same, for a message that was running at a crash
	Alone                  // the same, while no other message runs
	PutOff                 // have it delivered again after [Judge.PutOffFor], and store nothing
	Quarantine             // make it a dead letter without running it
)

// Run is one delivery of a message, with its record as it now stands.
type Run struct {
	Record
	Step Step

	sequence uint64
	troubled bool // before this run
	budgeted bool
	charged  time.Duration
	failedAt time.Time
}

// First is a run that no rule holds back: a first delivery, or one whose record is [Assumed].
func First(sequence uint64, r Record) Run {
	return Run{Record: r, sequence: sequence, troubled: r.troubled()}
}

// Suspected says whether the run is that of a suspect, and so has one of the process's turns.
func (r *Run) Suspected() bool { return r.Step == Suspect || r.Step == Alone }

// Admit says what to do with a message that has been delivered before, given its stored record.
func (j *Judge) Admit(sequence uint64, delivery int, stored Record, d Durable, now time.Time) Run {
	r, explained, suspect := stored.redelivered(delivery)
	run := First(sequence, r)
	j.mu.Lock()
	defer j.mu.Unlock()
	switch {
	case r.Crashes >= crashLimit:
		run.Step = Quarantine
		return run
	case suspect:
		return j.admitSuspect(run, d, now)
	case run.troubled || run.Snoozed:
		// Where most messages fail once, a few in a row fail between any two retries that succeed.
		outage := run.troubled && j.outage(d) && now.Sub(j.trust.outageAt) >= j.process.timers.Turn && !j.trust.witnesses(run.sinceOr(now))
		if run.charged, run.budgeted = j.budget.admit(outage, d.NewWaiting, j.process.timers.Turn, now); !run.budgeted {
			run.Step = PutOff
			return run
		}
	}
	if !explained {
		run.Step, run.State = Marked, Running
	}
	return run
}

// admitSuspect needs mu.
func (j *Judge) admitSuspect(run Run, d Durable, now time.Time) Run {
	p := j.process
	probation, ready := min(p.timers.Probation, d.AckWait/2), true
	run.Step, run.State = Suspect, Accused
	run.Since = run.sinceOr(now)
	if run.Crashes > 0 {
		probation = max(probation, survivedRuns*time.Duration(j.usual))
		if !j.trust.witnesses(run.Since) {
			// The longer crashes have gone on, the longer each process gets to find witnesses.
			// All suspects wait alike, or the one that crashes could always come first.
			j.crashingFor = max(j.crashingFor, p.started.Sub(run.Since))
			probation = max(probation, j.crashingFor/4)
		}
		if j.guilty(run.Since, d.Unacked) {
			run.Step = Alone
		} else {
			// Its crash would prove nothing, and would cut short the work that can.
			run.State, ready = Running, !d.Busy && !d.NewWaiting
		}
	}
	if !ready || now.Sub(p.started) < min(probation, p.timers.MaxWait) || !p.enter(run.Step == Alone, now) {
		run.Step = PutOff
	}
	return run
}

// PutOffFor returns the delay for a message that is put off. Callers add up to half
// a Turn at random, so that suspects do not always come back in the same order.
func (j *Judge) PutOffFor(d Durable, now time.Time) time.Duration {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.putOffs.next(d, j.process.timers, now)
}

// Advance takes the news that a long run has made progress. That clears the message of
// its crashes, since one that gets further each time comes to an end by itself.
func (j *Judge) Advance(run *Run) {
	if run.Suspected() {
		j.process.leave()
	}
	run.Step, run.State, run.Crashes = Plain, Ended, 0
}

// Result is how a run ended.
type Result uint8

// The results.
const (
	Succeeded Result = iota
	Failed
	// Void says nothing of the handler's health: the run did not start, a stop cut
	// it short, or the handler itself snoozed the message or ruled that it is bad.
	Void
)

// End takes the result of a run, as soon as the handler has returned.
func (j *Judge) End(run *Run, result Result, took time.Duration, now time.Time) {
	if run.Suspected() {
		j.process.leave()
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.putOffs.last = time.Time{}
	if run.budgeted {
		j.budget.charge(took - run.charged)
	} else {
		j.budget.served = now
	}
	switch result {
	case Succeeded:
		j.usual.add(took)
		j.trust.succeeded(run, now.Add(-took))
	case Failed:
		j.budget.usual.add(took)
		run.failedAt = now
		j.trust.failed(run, now.Add(-took), now)
	}
}

// Last says whether the run's failure, if it counts, makes a dead letter.
func (j *Judge) Last(run *Run) bool { return j.maxAttempts > 0 && run.Failures+1 >= j.maxAttempts }

// Unsure says whether Count's answer turns on how many messages are failing, and so deserves a fresh look at the durable.
func (j *Judge) Unsure(run *Run, d Durable) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return (run.Failures > 0 || j.Last(run)) && !j.trust.witnesses(run.sinceOr(run.failedAt)) && !j.outage(d)
}

// Count enters a run that Failed in its record, and says whether the failure counts towards MaxAttempts.
func (j *Judge) Count(run *Run, d Durable) bool {
	run.Since, run.Crashes = run.sinceOr(run.failedAt), 0 // the process has outlived it
	j.mu.Lock()
	defer j.mu.Unlock()
	// The server knows of the messages that fail on other replicas, but only from their
	// second delivery. This process may know of some that have since been settled.
	failing := min(max(d.Redelivered, len(j.trust.failing)), d.Unacked)
	if j.Last(run) && run.troubled {
		failing = d.Unacked // any of them may be failing, and a dead letter cannot be taken back
	}
	counts := run.Failures == 0 && !j.Last(run) || j.guilty(run.Since, failing)
	if counts {
		run.Failures++
	}
	return counts
}

// Backoff returns which of the consumer's growing retry delays follows a failure, from 1.
// After one that did not count it stays short, so that a backlog flows soon after an outage.
func (r *Run) Backoff(counted bool) int {
	if counted {
		return r.Failures
	}
	return min(r.Delivery, maxExcusedBackoff)
}

// guilty is the verdict on a message that has been failing since the given time, as one of so many. It needs mu.
func (j *Judge) guilty(since time.Time, failing int) bool {
	return failing < several || j.trust.witnesses(since)
}

// outage needs mu.
func (j *Judge) outage(d Durable) bool { return j.trust.outage() && d.Unacked >= several }

// Outage says whether several messages have failed and none has succeeded, for
// longer than a few bad ones in a row would explain.
func (j *Judge) Outage(d Durable, now time.Time) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.outage(d) && now.Sub(j.trust.outageAt) >= 2*j.process.timers.Turn
}
