package history

import (
	"context"
	"errors"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
)

// ErrLost is the error of a write by a delivery that a later one has overtaken.
var ErrLost = errors.New("the server has since given the message to another replica, as this one was silent for its AckWait")

// maxConflicts bounds replace. Each conflict is a write by another holder of the same message.
const maxConflicts = 10

// replace stores msg if its subject still holds the message at the sequence held, or
// none if that is zero. Otherwise it reads what is there, and asks check whether to replace
// that. check gets nil if the subject is empty, and may change msg.
//
// This is what keeps a replica that has lost a message from undoing its successor's writes.
func replace(ctx context.Context, api broker.API, stream jetstream.Stream, msg *nats.Msg, held uint64, check func(*jetstream.RawStreamMsg) error) (sequence uint64, err error) {
	for conflicts := 0; ; conflicts++ {
		msg.Header.Set(jetstream.ExpectedLastSubjSeqHeader, strconv.FormatUint(held, 10))
		ack, err := api.Store(ctx, msg)
		if err == nil {
			return ack.Sequence, nil
		}
		if conflicts == maxConflicts || !broker.IsConflict(err) {
			return 0, err
		}
		found, err := last(ctx, api, stream, msg.Subject)
		if err == nil {
			err = check(found)
		}
		if err != nil {
			return 0, err
		}
		if held = 0; found != nil {
			held = found.Sequence
		}
	}
}

// last returns the message on a subject, or nil if there is none.
func last(ctx context.Context, api broker.API, stream jetstream.Stream, subject string) (*jetstream.RawStreamMsg, error) {
	msg, err := api.LastMsg(ctx, stream, subject)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return nil, nil
	}
	return msg, err
}
