package fxqueue

import (
	"context"
	"fmt"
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
	// may have run before, whatever Attempt says. In a replay it is only an estimate, and above 1.
	Deliveries int
	// Sequence is the message's place in its stream, the same on every attempt.
	// It is zero in a [Subscription].
	Sequence uint64
	// Progress is the last checkpoint, or nil. See [Message.Checkpoint].
	Progress []byte
}

// Checkpoint stores a long job's progress, of at most 64 KiB, and restarts the
// handler's timeout. The message's next run finds it in Progress, on any replica,
// after a deploy, a crash or a failure. Pass the handler's context, or one derived from it.
//
// Return any error that Checkpoint gives. Once a stop has begun, it stores the
// progress and returns one that gives the message up at no cost in attempts. It also
// returns one if ctx has ended, if the progress could not be stored, and if the
// message has gone to another replica, whose progress it then leaves alone.
//
// Progress is deleted when the message is acked or becomes a dead letter. So a replay
// starts with none, and its checkpoints store nothing. A [Subscription] cannot make any.
func (m *Message) Checkpoint(ctx context.Context, progress []byte) error {
	if err := handle.Checkpoint(ctx, (*handle.Message)(m), progress); err != nil {
		return fmt.Errorf("fxqueue: checkpoint: %w", err)
	}
	return nil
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
