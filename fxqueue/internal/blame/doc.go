// Package blame decides whether a failure or a crash is a message's own fault,
// and when a message that has had one may run again.
//
// # The verdict
//
// A message is bad if it fails where others succeed. Its first failure, and its
// first crash as a suspect, are taken at face value. Any other, and so each one
// that makes a dead letter, counts only if one of these holds:
//
//   - It has witnesses: since it began to fail, this process has handled a message
//     that never failed, and such successes are the rule here (see trust).
//   - Fewer than three of the durable's messages are failing, which is too few to
//     tell bad messages from an outage.
//
// Witnesses are local on purpose. A replica with a bad version or a broken route
// sees none, however well the others do, and one that has just started has none
// yet. Both err towards keeping the message. The durable's own counts cannot stand
// in for them, since the server counts no acks: its positions also move over dead
// letters and over messages that the filter skips.
//
// # The budget
//
// The server sends every retry that is due before any new message, so the only
// way to reach new messages is to put retries off, unrun and uncounted. That
// happens to a retry when new messages wait and retries have had half of the
// workers' time, and in an outage to all but one a second. One that was snoozed has
// only the first limit. Any other that has neither failed nor met a crash is never put off.
//
// # Crashes
//
// A dead process reports nothing, so a crash is judged beforehand: the [Record]
// that is written before a run says what it will mean if the run never ends.
//
//	delivery   finds                runs
//	1          -                    plainly, with no look at the history
//	2          no record            marked as running
//	3          running              as a suspect: beside ordinary work, and a Turn after the last suspect
//	4          a suspect's crash    alone, once the verdict is that a crash would count
//	5          a second one         not at all: it is quarantined
//
// A suspect waits until the process has shown that it can stay up without it. A
// process that is killed again and again for other reasons never gets that far.
//
// That probation is 15 s, or half of AckWait if that is less, and grows to at most 5 minutes
// while crashes go on. To run alone, a suspect waits up to 10 s for the running handlers, and
// keeps new ones out for up to 30 s. They are then left in peace for nine times as long. A
// SIGKILL that comes after a stop has begun does not count as a crash.
//
// # What it does not do
//
// The package does no I/O, reads no clock and starts no goroutine. Callers pass
// the time, store the records and talk to the server. Each [Judge] has a lock, and
// so has the [Process] that they share, which is taken second.
package blame
