// Package ledger records each message that a consumer has in hand, from its
// delivery until the server has confirmed its ack. It is why a message runs once
// however often it is delivered, and why a stop knows what is unfinished.
//
//	Add      Start     LeftWorker       Ack      Confirm
//	─▶ waiting ─▶ running ─▶ settling ──┬─▶ acking ─▶ forgotten
//	      │                             ├─ Release ─▶ forgotten (for a retry)
//	      │                             └─ PutBack ─▶ unwanted
//	      └──────────── TakeBack ─▶ forgotten ◀─ TakeBack ─┘
//
// A running message may also be settled before its worker has moved on.
//
// The ledger does no I/O and reads no clock: its methods return what the server
// must be told, and the caller tells it. That lets a test drive it through every
// order of events. It has one lock, under which it calls nothing, and no goroutine.
package ledger
