package fxqueue

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	// replyTimeout is how long the broker may take to answer before we ask again.
	replyTimeout = 2 * time.Second
	// pause separates a failed call to the broker from the next.
	pause = 100 * time.Millisecond
)

var errDisconnected = errors.New("not connected to NATS")

// sleep says whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// until polls, for state that nats.go keeps and raises no usable event for.
func until(ctx context.Context, holds func() bool) bool {
	for !holds() {
		if !sleep(ctx, 2*time.Millisecond) {
			return false
		}
	}
	return true
}

// callOnce calls the broker once. It sends nothing while the link is down, since
// nats.go would keep the request and send it long after we gave up.
//
// subjects are the patterns that call publishes to. If the server denies one,
// callOnce returns a *deniedError at once.
func (c *connection) callOnce(ctx context.Context, call func(context.Context) error, subjects ...string) error {
	return c.callWithin(ctx, replyTimeout, call, subjects...)
}

// callWithin is callOnce with another limit.
func (c *connection) callWithin(ctx context.Context, limit time.Duration, call func(context.Context) error, subjects ...string) error {
	_ = c.dial() // the start reports it
	if conn := c.conn; conn.IsClosed() {
		return nats.ErrConnectionClosed
	} else if !conn.IsConnected() {
		return errDisconnected
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return c.denials.guard(ctx, subjects, call)
}

// callWithRetry repeats a call that is safe to repeat, until it has a definite
// outcome or ctx ends. A denial is definite.
func (c *connection) callWithRetry(ctx context.Context, call func(context.Context) error, subjects ...string) error {
	var why error // the last failure that was more than a timeout, which the final try often is
	for {
		err := c.callOnce(ctx, call, subjects...)
		if !transient(err) {
			return err
		}
		if !errors.Is(err, context.DeadlineExceeded) {
			why = err
		}
		if sleep(ctx, pause) {
			continue
		}
		if why == nil {
			return fmt.Errorf("no answer from NATS at %s: %w", c.brokers, whyEnded(ctx))
		}
		return fmt.Errorf("no answer from NATS at %s (%w): %w", c.brokers, why, whyEnded(ctx))
	}
}

// connectTimeoutError is Options.ConnectTimeout, as the cause of a context's end.
type connectTimeoutError time.Duration

func (e connectTimeoutError) Error() string {
	return fmt.Sprintf("gave up after %v: allow more with NATS_CONNECT_TIMEOUT", time.Duration(e))
}

func (connectTimeoutError) Unwrap() error { return context.DeadlineExceeded }

// limitStart bounds a start hook's wait for the broker. If fx.StartTimeout ends
// the wait first, fxdrain names that limit, and we name none.
func (c *connection) limitStart(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, c.options.ConnectTimeout, connectTimeoutError(c.options.ConnectTimeout))
}

// whyEnded is ctx.Err, with the name of the limit if limitStart's ended ctx.
func whyEnded(ctx context.Context) error {
	if limit, ok := errors.AsType[connectTimeoutError](context.Cause(ctx)); ok {
		return limit
	}
	return ctx.Err()
}

// ping makes a round trip. nats.go ends one with ErrConnectionClosed also when
// the link only broke and it is about to reconnect.
func (c *connection) ping(ctx context.Context) error {
	err := c.conn.FlushWithContext(ctx)
	if errors.Is(err, nats.ErrConnectionClosed) && !c.conn.IsClosed() {
		return errDisconnected
	}
	return err
}

// transient says whether err is what a reconnect or an election looks like.
func transient(err error) bool {
	if api, ok := errors.AsType[*jetstream.APIError](err); ok {
		const noPeers, unavailable, streamOffline, consumerOffline, duplicateInProcess = 10005, 10008, 10118, 10119, 10158
		switch api.ErrorCode {
		case noPeers, unavailable, streamOffline, consumerOffline, duplicateInProcess:
			return true
		}
		return api.Code == http.StatusTooManyRequests
	}
	for _, passing := range []error{
		errDisconnected, context.DeadlineExceeded, nats.ErrDisconnected, nats.ErrNoResponders, nats.ErrReconnectBufExceeded,
		jetstream.ErrNoStreamResponse, jetstream.ErrAsyncPublishTimeout, jetstream.ErrTooManyStalledMsgs,
	} {
		if errors.Is(err, passing) {
			return true
		}
	}
	_, socket := errors.AsType[*net.OpError](err)
	return socket
}
