package history

import (
	"encoding/json"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/blame"
)

// recordFormat is the version of the stored record, which the package's comment describes.
//
// Replicas of different versions share records, and one that meets another format
// takes every delivery for a failure. So what has been added since the first
// release is in optional headers, and the body is what that release wrote.
const recordFormat = 1

const (
	headerSince    = "Fxgrace-Since"    // blame.Record.Since, unless that is zero
	headerSnoozed  = "Fxgrace-Snoozed"  // "true" or absent
	headerProgress = "Fxgrace-Progress" // the same
)

var errRecordFormat = errors.New("a record is damaged, or has a format that this version does not read")

// record is what is stored of one message. The zero value stands for nothing.
type record struct {
	blame.Record
	version
	hasProgress bool // the message has made a checkpoint, or has begun to
}

// recordBody is the stored form of a blame.Record.
type recordBody struct {
	Format   int         `json:"format"`
	Delivery int         `json:"delivery"`
	State    blame.State `json:"state"`
	Failures int         `json:"failures"`
	Crashes  int         `json:"crashes"`
}

func (r record) encode(subject string) *nats.Msg {
	msg := nats.NewMsg(subject)
	msg.Data, _ = json.Marshal(recordBody{recordFormat, r.Delivery, r.State, r.Failures, r.Crashes}) // strings and numbers always encode
	if !r.Since.IsZero() {
		msg.Header.Set(headerSince, r.Since.UTC().Format(time.RFC3339Nano))
	}
	if r.Snoozed {
		msg.Header.Set(headerSnoozed, "true")
	}
	if r.hasProgress {
		msg.Header.Set(headerProgress, "true")
	}
	return msg
}

// decodeRecord returns the zero record for nil.
func decodeRecord(msg *jetstream.RawStreamMsg) (record, error) {
	if msg == nil {
		return record{}, nil
	}
	var body recordBody
	if json.Unmarshal(msg.Data, &body) != nil || body.Format != recordFormat || body.Failures < 0 || body.Crashes < 0 {
		return record{}, errRecordFormat
	}
	since, _ := time.Parse(time.RFC3339Nano, msg.Header.Get(headerSince)) // without it, the message only needs newer witnesses
	return record{
		Record: blame.Record{
			Delivery: body.Delivery, State: body.State, Failures: body.Failures, Crashes: body.Crashes,
			Since: since, Snoozed: msg.Header.Get(headerSnoozed) == "true",
		},
		version:     version{msg.Sequence, body.Delivery, msg.Time},
		hasProgress: msg.Header.Get(headerProgress) == "true",
	}, nil
}
