package fxqueue

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
)

// dropWatcher makes dead letters of the messages that the server gives up on at a
// durable's MaxDeliver, as it does when a crash cuts the last delivery short. The
// server announces each once, and only if someone is listening.
type dropWatcher struct {
	*outcome
	listening bool       // only one goroutine at a time calls listen
	copying   sync.Mutex // a crash drops a whole buffer, which must not flood the server's API queue
}

// dropNotice is the server's advisory.
type dropNotice struct {
	Sequence   uint64 `json:"stream_seq"`
	Deliveries int    `json:"deliveries"`
	Domain     string `json:"domain"`
}

// listen subscribes once the durable has a limit, so that no other needs the right to.
func (w *dropWatcher) listen(t *terms) {
	if w.listening || t.maxDeliver <= 0 {
		return
	}
	subject := "$JS.EVENT.ADVISORY.CONSUMER.MAX_DELIVERIES." + w.consumer.Stream + "." + w.consumer.Name
	_, err := w.conn.conn.QueueSubscribe(subject, "fxgrace", w.receive)
	w.listening = err == nil
}

func (w *dropWatcher) receive(msg *nats.Msg) {
	var n dropNotice
	if json.Unmarshal(msg.Data, &n) != nil || n.Sequence == 0 {
		return
	}
	log := w.log.With(zap.Uint64("sequence", n.Sequence), zap.Int("attempt", n.Deliveries))
	w.spawn(func() {
		if err := w.keep(w.conn.ctx, n); err != nil {
			log.Error("could not make a dead letter of a message that the server gave up on", zap.Error(err))
		}
	})
	// At once, since a stop may not wait for the copy.
	log.Error("the server gave up on a message at MaxDeliver, and it may not have been handled")
}

func (w *dropWatcher) keep(ctx context.Context, n dropNotice) error {
	w.copying.Lock()
	defer w.copying.Unlock()
	// Advisories cross leaf connections, and another domain may use the same names.
	if ours, err := w.letters.domain(ctx); err == nil && ours != n.Domain {
		return fmt.Errorf("it is of the JetStream domain %q, and not of %q", n.Domain, ours)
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
