package pull

import (
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/fxgrace/fxgrace/fxqueue/internal/ledger"
)

// Message is a message of a stream as the server handed it to us.
type Message struct {
	Msg        *nats.Msg
	Sequence   uint64 // in the stream
	Stored     uint64 // when the stream stored it, in Unix nanoseconds
	Deliveries int    // the server's count, this one included

	turn uint64 // counts the deliveries of all messages, to all replicas
}

// Delivery is a message that a worker has taken. It gets heartbeats until it is settled
// by exactly one call of Ack, Terminate, Retry, HandBack or Drop, from any goroutine.
// None of them waits for the server.
type Delivery struct {
	Message
	entry *ledger.Entry[Message]
	acks  *acker
}

// Ack settles a message that was handled. The ack is repeated until the server confirms it.
func (d Delivery) Ack() { d.acks.settle(d.entry, ledger.Done) }

// Terminate is Ack for a message that has become a dead letter.
func (d Delivery) Terminate() { d.acks.settle(d.entry, ledger.Terminated) }

// Retry has the server deliver the message again after delay.
func (d Delivery) Retry(delay time.Duration) { d.acks.retry(d.entry, delay) }

// HandBack returns the message for any replica to take at once. It keeps its place
// in line, and a stop counts it as unfinished only if the work deadline has passed.
func (d Delivery) HandBack() { d.acks.handBack(d.entry) }

// Drop settles a message that the server has since given to another replica. It says
// nothing, since a NAK would take the message from that replica too.
func (d Delivery) Drop() { d.acks.count(d.acks.ledger.Release(d.entry)) }

// LeftWorker says that the worker has moved on, whether or not the message is settled yet.
func (d Delivery) LeftWorker() { d.acks.ledger.LeftWorker(d.entry) }

// parseMessage reads a reply subject, in under half the time that msg.Metadata takes:
//
//	$JS.ACK.[domain.account.]stream.consumer.deliveries.sequence.turn.stored.pending[.more]
//
// It returns false if the subject is not of that form.
func parseMessage(msg *nats.Msg) (Message, bool) {
	rest, ok := strings.CutPrefix(msg.Reply, "$JS.ACK.")
	var at int // the token that we are in; the numbers start at zero
	switch tokens := strings.Count(rest, ".") + 1; {
	case ok && tokens == 7:
		at = -2
	case ok && tokens >= 9:
		at = -4
	default:
		return Message{}, false
	}
	var numbers [4]uint64
	for i, start := 0, 0; at < len(numbers); i++ {
		if rest[i] != '.' {
			continue
		}
		if at >= 0 {
			if numbers[at], ok = parseDecimal(rest[start:i]); !ok {
				return Message{}, false
			}
		}
		at, start = at+1, i+1
	}
	if numbers[1] == 0 {
		return Message{}, false
	}
	return Message{Msg: msg, Deliveries: int(numbers[0]), Sequence: numbers[1], Stored: numbers[3], turn: numbers[2]}, true
}

// parseDecimal reads up to 19 digits, which always fit.
func parseDecimal(token string) (n uint64, ok bool) {
	for _, c := range []byte(token) {
		if c < '0' || c > '9' {
			return 0, false
		}
		n = n*10 + uint64(c-'0')
	}
	return n, len(token) > 0 && len(token) <= 19
}
