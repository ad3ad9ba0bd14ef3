package history

import (
	"encoding/json"
	"errors"
)

// recordFormat is the version of the stored record, which docs/retries.md
// describes. Replicas of different versions share records: add fields if need
// be, and change nothing else.
const recordFormat = 1

// crashLimit is how often a message may take the process down while it runs alone.
const crashLimit = 2

// record is what the history knows of one message.
type record struct {
	Format   int      `json:"format"`
	Delivery int      `json:"delivery"` // the server's count when the record was written
	State    runState `json:"state"`    // of that delivery
	Failures int      `json:"failures"` // those that count towards MaxAttempts
	Crashes  int      `json:"crashes"`  // those that happened while it ran alone
}

var errRecordFormat = errors.New("a record is damaged, or has a format that this version does not read")

func decodeRecord(data []byte) (record, error) {
	var r record
	if json.Unmarshal(data, &r) != nil || r.Format != recordFormat || r.Failures < 0 || r.Crashes < 0 {
		return record{}, errRecordFormat
	}
	return r, nil
}

// runState says how far a delivery got. Running and alone are written before the
// handler starts, so a later delivery that finds either knows that the process died.
type runState string

const (
	stateEnded   runState = "ended"   // the handler returned, or a stop interrupted it
	stateRunning runState = "running" // beside other messages
	stateAlone   runState = "alone"
)

// Verdict is how a delivery is run.
type Verdict uint8

// The verdicts, from the most trusting to the least.
const (
	RunPlainly Verdict = iota // with no write to the history
	RunMarked                 // after a record that says it is running
	RunAlone                  // the same, while no other message runs
	Quarantine                // not at all
)

// redelivered brings the record up to a new delivery, and says how to run that.
// The zero record stands for none.
//
// A message that always kills the process goes through these steps:
//
//	delivery   finds     is
//	1          -         run plainly, with no look at the history
//	2          nothing   marked, and run
//	3          running   run alone
//	4          alone     run alone again, with one crash counted
//	5          alone     quarantined, with two
func (r record) redelivered(delivery int) (record, Verdict) {
	if r.Delivery > delivery {
		r = record{} // of a durable that has since been made again
	}
	if r.State == stateAlone {
		r.Crashes++
	}
	explained := r.State == stateEnded && r.Delivery == delivery-1
	suspect := r.Crashes > 0 || r.State == stateRunning
	r.Format, r.Delivery = recordFormat, delivery

	switch {
	case r.Crashes >= crashLimit:
		return r, Quarantine
	case suspect:
		r.State = stateAlone
		return r, RunAlone
	case !explained:
		r.State = stateRunning
		return r, RunMarked
	}
	return r, RunPlainly
}

// withoutHistory is the record of a delivery about which nothing is known. Each
// earlier delivery is taken for a failure, so that a bad message still comes to an end.
func withoutHistory(delivery int) record {
	return record{Format: recordFormat, Delivery: delivery, Failures: delivery - 1}
}
