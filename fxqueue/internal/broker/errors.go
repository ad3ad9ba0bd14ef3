package broker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// ErrDisconnected is the error of a call that was not sent because the link is down.
var ErrDisconnected = errors.New("not connected to NATS")

// The server's error codes that nats.go has no name for.
const (
	CodeTooManyStreams   jetstream.ErrorCode = 10027
	CodeMessageTooLarge  jetstream.ErrorCode = 10054
	CodeStoreFailed      jetstream.ErrorCode = 10077
	codeMaxBytesRequired jetstream.ErrorCode = 10113
	codeMaxBytesTooLarge jetstream.ErrorCode = 10122
)

// HasCode says whether err is the server's, with one of these codes.
func HasCode(err error, codes ...jetstream.ErrorCode) bool {
	api, ok := errors.AsType[*jetstream.APIError](err)
	return ok && slices.Contains(codes, api.ErrorCode)
}

// IsConflict says whether a conditional publish was refused because of another write to its subject.
func IsConflict(err error) bool {
	const otherWriteInFlight = 10164 // only on a cluster
	return HasCode(err, jetstream.JSErrCodeStreamWrongLastSequence, otherWriteInFlight)
}

// Transient says whether err is what a reconnect or an election looks like.
func Transient(err error) bool {
	if api, ok := errors.AsType[*jetstream.APIError](err); ok {
		const noPeers, unavailable, streamOffline, consumerOffline, duplicateInProcess = 10005, 10008, 10118, 10119, 10158
		return api.Code == http.StatusTooManyRequests || HasCode(api, noPeers, unavailable, streamOffline, consumerOffline, duplicateInProcess)
	}
	_, socket := errors.AsType[*net.OpError](err)
	return socket || slices.ContainsFunc([]error{
		ErrDisconnected, errStarting, context.DeadlineExceeded, nats.ErrDisconnected, nats.ErrNoResponders, nats.ErrReconnectBufExceeded,
		jetstream.ErrNoStreamResponse, jetstream.ErrAsyncPublishTimeout, jetstream.ErrTooManyStalledMsgs,
	}, func(passing error) bool { return errors.Is(err, passing) })
}

// Explain adds the likely fix to an error of finding or making a stream or a durable.
func Explain(err error) error {
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		return fmt.Errorf("%w: create it, or declare it with fxqueue.AsStream", err)
	case errors.Is(err, jetstream.ErrConsumerNotFound):
		return fmt.Errorf("%w: create it, or unset Consumer.MustExist", err)
	case errors.Is(err, nats.ErrNoResponders):
		return fmt.Errorf("%w: check that JetStream is enabled, and NATS_JS_DOMAIN", err)
	}
	return err
}

// ExplainFull adds the fix to an error that says that the account or the server has no room left.
func ExplainFull(err error) error {
	if isFull(err) {
		return fmt.Errorf("%w: replay or discard dead letters, shrink other streams, or raise the JetStream storage limit of the account or server", err)
	}
	return err
}

func isFull(err error) bool {
	const accountFull, memoryFull, storageFull = 10002, 10028, 10047
	return HasCode(err, accountFull, memoryFull, storageFull)
}

// connectTimeoutError is Config.ConnectTimeout, as the cause of a context's end.
type connectTimeoutError time.Duration

func (e connectTimeoutError) Error() string {
	return fmt.Sprintf("gave up after %v: allow more with NATS_CONNECT_TIMEOUT", time.Duration(e))
}

func (connectTimeoutError) Unwrap() error { return context.DeadlineExceeded }

// whyEnded is ctx.Err, with the name of the setting if LimitStart ended ctx.
func whyEnded(ctx context.Context) error {
	if limit, ok := errors.AsType[connectTimeoutError](context.Cause(ctx)); ok {
		return limit
	}
	return ctx.Err()
}
