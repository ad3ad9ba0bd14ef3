package fxqueue

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/fxgrace/fxgrace/fxqueue/internal/handle"
)

// Message is what a handler gets. It is the handler's to keep or change.
// [OriginOf] says where and when it comes from.
type Message struct {
	Subject string
	Data    []byte
	Header  nats.Header
	// Attempt is 1, plus the message's failures that count towards MaxAttempts.
	// It stays the same through an outage, a deploy or a crash.
	Attempt int
	// Deliveries is the server's count, this one included. Above 1, the handler
	// may have run before, whatever Attempt says. It is zero in a replay.
	Deliveries int
	// Sequence is the message's place in its stream, the same on every attempt.
	// It is zero in a [Subscription].
	Sequence uint64
}

// Origin says where the message that is being handled comes from.
type Origin struct {
	// Stream and Consumer are the Stream and Name of a [Consumer].
	Stream, Consumer string
	// Subscription and Queue are the Subject and Queue of a [Subscription].
	Subscription, Queue string
	// Published is when the stream stored the message. It is zero in a [Subscription].
	Published time.Time
	// Replay is true if the message is a dead letter that is being replayed.
	Replay bool
}

// OriginOf reads the context of a handler or a middleware. For any other
// context it returns the zero Origin.
func OriginOf(ctx context.Context) Origin { return Origin(handle.OriginOf(ctx)) }
