package broker

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// Consumer returns what the server knows of a pull consumer.
func (a API) Consumer(ctx context.Context, stream, name string) (*jetstream.ConsumerInfo, error) {
	return call(ctx, a, func(ctx context.Context) (*jetstream.ConsumerInfo, error) {
		return infoOf(a.link.js.Consumer(ctx, stream, name))
	}, apiSubject("CONSUMER.INFO", stream, name))
}

// WriteConsumer creates a durable, or with update changes one that exists.
func (a API) WriteConsumer(ctx context.Context, stream string, config jetstream.ConsumerConfig, update bool) (*jetstream.ConsumerInfo, error) {
	subject := apiSubject("CONSUMER.CREATE", stream, config.Durable) // a single filter is appended to it
	return call(ctx, a, func(ctx context.Context) (*jetstream.ConsumerInfo, error) {
		if update {
			return infoOf(a.link.js.UpdateConsumer(ctx, stream, config))
		}
		return infoOf(a.link.js.CreateConsumer(ctx, stream, config))
	}, subject, subject+".>")
}

func infoOf(c jetstream.Consumer, err error) (*jetstream.ConsumerInfo, error) {
	if err != nil {
		return nil, err
	}
	return c.CachedInfo(), nil
}

// AckPendingLimit says whether WriteConsumer failed because MaxAckPending exceeds
// a limit of the server, account or stream. The limit is read from the end of the
// error's text. Should that change it is zero, which asks for the server's default.
func AckPendingLimit(err error) (limit int, exceeded bool) {
	const maxAckPendingExceeded = 10121
	api, ok := errors.AsType[*jetstream.APIError](err)
	if !ok || api.ErrorCode != maxAckPendingExceeded {
		return 0, false
	}
	limit, _ = strconv.Atoi(api.Description[strings.LastIndex(api.Description, " ")+1:])
	return limit, true
}

// Unpin takes a priority group's pin from whichever client has it. The jetstream
// package makes this call only on a Stream, which takes one more right.
func (a API) Unpin(ctx context.Context, stream, name, group string) error {
	body, _ := json.Marshal(map[string]string{"group": group}) // strings always encode
	_, err := a.raw(ctx, "CONSUMER.UNPIN."+stream+"."+name, body)
	return err
}

// SetPaused pauses a durable for all its clients, until it is resumed.
func (a API) SetPaused(ctx context.Context, stream, name string, paused bool) error {
	// An older server would leave the call unanswered.
	if strings.HasPrefix(a.link.Conn().ConnectedServerVersion(), "2.10.") {
		return errors.New("nats-server can pause a consumer only from 2.11")
	}
	_, err := call(ctx, a, func(ctx context.Context) (*jetstream.ConsumerPauseResponse, error) {
		if paused {
			return a.link.js.PauseConsumer(ctx, stream, name, time.Now().AddDate(100, 0, 0)) // the server knows no pause without an end
		}
		return a.link.js.ResumeConsumer(ctx, stream, name)
	}, apiSubject("CONSUMER.PAUSE", stream, name))
	return err
}

// PullSubject returns where a durable's pulls are sent, and that subject as a denial names it.
func (l *Link) PullSubject(stream, name string) (subject, right string) {
	next := "CONSUMER.MSG.NEXT." + stream + "." + name
	return l.apiPrefix() + next, apiSubject(next)
}
