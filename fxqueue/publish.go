package fxqueue

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// Outgoing is a message to publish to a stream.
type Outgoing struct {
	Subject string
	Data    []byte
	Header  nats.Header
	// ID makes the stream store one copy of all the messages that carry it
	// within its duplicate window. If it is empty, one is made, which covers the
	// retries of this call but not a second call.
	ID string
}

func (m Outgoing) encode() (*nats.Msg, error) {
	if err := subject.Check(m.Subject, false); err != nil {
		return nil, err
	}
	// Headers copied from a received message hold its ID, and the stream would
	// drop the new message as a duplicate.
	if m.ID == "" && m.Header.Get(jetstream.MsgIDHeader) != "" {
		return nil, errors.New("the header has a Nats-Msg-Id, which may be another message's: set Outgoing.ID")
	}
	header := make(nats.Header, len(m.Header)+1)
	for name, values := range m.Header {
		header[name] = slices.Clone(values)
	}
	header.Set(jetstream.MsgIDHeader, cmp.Or(m.ID, nuid.Next()))
	return &nats.Msg{Subject: m.Subject, Data: m.Data, Header: header}, nil
}

// Publish returns once a stream has stored m. It retries through reconnects and
// elections until ctx or Options.PublishTimeout ends. After such a timeout the
// message may still have been stored: publish it again with the same ID.
func (c *Client) Publish(ctx context.Context, m Outgoing) (*jetstream.PubAck, error) {
	msg, err := m.encode()
	if err != nil {
		return nil, fmt.Errorf("fxqueue: publishing: %w", err)
	}
	return c.link.Publish(ctx, msg)
}

// PublishAsync is [Client.Publish] without the wait for the stream. It blocks
// only while Options.MaxPendingPublishes messages are unconfirmed, and ctx bounds
// only that wait. m is copied.
//
// The channel gets the outcome, and may be ignored: a failure is also logged and
// counted, and one during a stop makes the exit non-zero. A message that has to
// be sent again may be stored after later ones. Once the Client is closing, both
// methods refuse with an error that matches nats.ErrConnectionClosed.
func (c *Client) PublishAsync(ctx context.Context, m Outgoing) (<-chan error, error) {
	m.Data = bytes.Clone(m.Data)
	msg, err := m.encode()
	if err != nil {
		return nil, fmt.Errorf("fxqueue: publishing: %w", err)
	}
	return c.link.PublishAsync(ctx, msg)
}
