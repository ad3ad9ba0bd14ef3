package main

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
)

const (
	// placedSubject carries orders to the consumer. Other services may publish there too.
	placedSubject = "orders.placed"
	// storedSubject carries an event for each stored order, to other services and to every replica's feed.
	storedSubject = "orders.stored"
)

// newOrderStream is made if it is missing. On a cluster, make it beforehand with three replicas.
func newOrderStream() fxqueue.Stream {
	return fxqueue.Stream{Config: jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{placedSubject}, Retention: jetstream.WorkQueuePolicy}}
}

// newEventStream keeps the events for a week, for any number of consumers.
func newEventStream() fxqueue.Stream {
	return fxqueue.Stream{Config: jetstream.StreamConfig{Name: "ORDER_EVENTS", Subjects: []string{storedSubject}, MaxAge: 7 * 24 * time.Hour}}
}

func newOrderConsumer(s *store) fxqueue.Consumer {
	handle := func(ctx context.Context, m *fxqueue.Message) error {
		o, err := readOrderWithID(m.Data)
		if err != nil {
			return fxqueue.Permanent(err) // no retry can mend it: it becomes a dead letter
		}
		return s.save(ctx, o) // an error is retried, with growing delays
	}
	// While the database is down, orders wait in the stream and use up no attempts.
	return fxqueue.Consumer{Stream: "ORDERS", Name: "store", Workers: 8, Needs: []string{databaseCheck}, Handle: handle}
}
