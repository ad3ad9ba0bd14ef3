package fxqueue

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
	"github.com/fxgrace/fxgrace/internal/event"
)

var errOtherDomain = errors.New("it is of another JetStream domain")

// dropWatcher makes dead letters of the messages that the server gives up on at a
// durable's MaxDeliver, as it does when a crash cuts the last delivery short. The
// server announces each once, and only if someone is listening.
type dropWatcher struct {
	*outcome
	copying      sync.Mutex   // a crash drops a whole buffer, which must not flood the server's API queue
	copies       atomic.Int64 // waiting or in progress
	failedInStop atomic.Int64 // copies that failed after the stop began

	mu   sync.Mutex
	sub  *nats.Subscription // nil until the durable has a limit
	left bool               // the stop has ended the subscription, and none may follow
}

// dropNotice is the server's advisory.
type dropNotice struct {
	Sequence   uint64 `json:"stream_seq"`
	Deliveries int    `json:"deliveries"`
	Domain     string `json:"domain"`
}

// listen subscribes once the durable has a limit, so that no other needs the right to.
func (w *dropWatcher) listen(t *terms) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.sub != nil || w.left || t.maxDeliver <= 0 {
		return
	}
	subject := "$JS.EVENT.ADVISORY.CONSUMER.MAX_DELIVERIES." + w.consumer.Stream + "." + w.consumer.Name
	w.sub, _ = w.conn.conn.QueueSubscribe(subject, "fxgrace", w.receive) // after a failure, the next call tries again
}

// leave has the server tell other replicas. Notices on their way still arrive.
// It returns nil if there was no subscription.
func (w *dropWatcher) leave() *nats.Subscription {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.left = true
	if w.sub != nil && w.conn.conn.IsConnected() {
		_ = w.sub.Drain() // fails only if the subscription has ended
	}
	return w.sub
}

// finish waits for the copies of all that this replica was told of, since no other will be.
func (w *dropWatcher) finish(ctx context.Context) error {
	sub := w.leave()
	if sub == nil {
		return nil
	}
	drained := func() bool {
		pending, _, ended := sub.Pending() // which counts a notice until receive returns
		return ended != nil || pending == 0 && !w.conn.conn.IsConnected()
	}
	finished := until(ctx, func() bool { return drained() && w.copies.Load() == 0 })
	if n := w.copies.Load() + w.failedInStop.Load(); n > 0 {
		return fmt.Errorf("%d messages that the server gave up on at MaxDeliver may have no dead letter; the log has their sequences", n)
	}
	if !finished {
		return errors.New("the server's last notices of messages that it gave up on at MaxDeliver were not read in time, so those may have no dead letter")
	}
	return nil
}

func (w *dropWatcher) receive(msg *nats.Msg) {
	var n dropNotice
	if json.Unmarshal(msg.Data, &n) != nil || n.Sequence == 0 {
		return
	}
	log := w.log.With(zap.Uint64("sequence", n.Sequence), zap.Int("attempt", n.Deliveries))
	w.copies.Add(1)
	w.spawn(func() {
		defer w.copies.Add(-1)
		if err := w.keep(w.conn.ctx, n); err != nil {
			if event.Fired(w.conn.draining) && !errors.Is(err, errOtherDomain) {
				w.failedInStop.Add(1)
			}
			log.Error("could not make a dead letter of a message that the server gave up on", zap.Error(err))
		}
	})
	// At once, since the copy may outlast a stop.
	log.Error("the server gave up on a message at MaxDeliver, and it may not have been handled")
}

func (w *dropWatcher) keep(ctx context.Context, n dropNotice) error {
	w.copying.Lock()
	defer w.copying.Unlock()
	// Advisories cross leaf connections, and another domain may use the same names.
	if ours, err := w.letters.domain(ctx); err == nil && ours != n.Domain {
		return fmt.Errorf("%w: %q, and not %q", errOtherDomain, n.Domain, ours)
	}
	stored, err := w.fetch(ctx, n.Sequence)
	if err != nil {
		return err
	}
	err = w.letters.put(ctx, letters.Message{
		Stream: w.consumer.Stream, Consumer: w.consumer.Name, Subject: stored.Subject,
		Sequence: n.Sequence, Stored: uint64(stored.Time.UnixNano()), Attempts: n.Deliveries,
		Original: letters.AppendOriginal(nil, &nats.Msg{Header: stored.Header, Data: stored.Data}),
		Cause:    fmt.Errorf("%s again: its last delivery under MaxDeliver was cut short, perhaps by a crash that it caused", quarantinedError),
	})
	if err == nil {
		w.deadLettered.Add(1)
	}
	return err
}

// fetch reads a message as it was published.
func (w *dropWatcher) fetch(ctx context.Context, sequence uint64) (stored *jetstream.RawStreamMsg, err error) {
	name := w.consumer.Stream
	subjects := append(getCalls(name), apiSubject("STREAM.INFO", name))
	if err := w.conn.denials.recent(subjects...); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, w.conn.options.PublishTimeout)
	defer cancel()
	err = w.conn.callWithRetry(ctx, func(ctx context.Context) error {
		stream, err := w.conn.js.Stream(ctx, name)
		if err != nil {
			return err
		}
		if stored, err = stream.GetMsg(ctx, sequence); err == nil && stream.CachedInfo().Config.AllowDirect {
			for _, added := range []string{jetstream.StreamHeader, jetstream.SubjectHeader, jetstream.SequenceHeader, jetstream.TimeStampHeaer} {
				stored.Header.Del(added)
			}
		}
		return err
	}, subjects...)
	return stored, err
}
