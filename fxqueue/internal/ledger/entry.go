package ledger

import "time"

// stage is how far a message has come. The package's comment draws the steps.
type stage uint8

const (
	stageWaiting  stage = iota // for a worker
	stageRunning               // with a worker
	stageSettling              // its worker has moved on, and its outcome is being stored
	stageUnwanted              // to be handed back
	stageAcking                // until the server confirms
	stageDone
)

// Kind is what the server is to be told about a message that stays in the ledger.
type Kind uint8

// The kinds of notice.
const (
	InProgress Kind = iota // a heartbeat
	Done                   // an ack
	Terminated             // an ack of a message that has become a dead letter
)

// Arrival is one delivery of a message, as the ledger needs to know it.
type Arrival struct {
	// Sequence is the message's place in its stream. Stored, the time in Unix nanoseconds
	// at which it got there, tells it from a message of an earlier stream with the same name.
	Sequence, Stored uint64
	// Reply is the subject on which the server hears about this delivery.
	Reply string
	// Size is in bytes.
	Size int
}

// Entry is the ledger's record of one message. To callers it is only a handle,
// which they get from Start and settle once. The ledger's lock guards it.
type Entry[T any] struct {
	arrival Arrival       // with the Reply of the latest delivery
	payload T             // zero once it has started, so that an unconfirmed ack keeps no data
	arrived time.Duration // on the ledger's clock
	told    time.Duration // when the server last heard of it

	stage stage
	kind  Kind // what reminders tell the server
	held  bool // it is among the ledger's heldEntries
}

// Notice is something to tell the server about a message.
type Notice struct {
	Reply    string
	Sequence uint64
	Kind     Kind
}

func (e *Entry[T]) notice() Notice { return Notice{e.arrival.Reply, e.arrival.Sequence, e.kind} }

// Settlement is the ledger's answer to a message's result.
type Settlement struct {
	Notice
	Due       bool // the server must be told, which it must not after Disown
	Abandoned bool // Sweep has already counted the message as unfinished
}

// Backlog is a snapshot of the messages in hand.
type Backlog struct {
	Waiting, Running, Settling, Unwanted int

	Held    int           // all that the server must hear of, unconfirmed acks included
	Bytes   int           // of the messages that are waiting, settling or unwanted
	Longest time.Duration // that the first waiting message has waited
}

// Busy counts the messages that are not yet settled.
func (b Backlog) Busy() int { return b.Active() + b.Settling }

// Active is Busy without the settling messages, which need no worker and so leave room for new ones.
func (b Backlog) Active() int { return b.Waiting + b.Running + b.Unwanted }
