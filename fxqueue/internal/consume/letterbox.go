package consume

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
)

// letterbox stores one consumer's dead letters, and keeps a stream that does not
// answer from tying up more and more messages. After a letter has failed, others
// fail at once for as long as that one took.
type letterbox struct {
	store   *letters.Store
	stored  atomic.Int64
	failure atomic.Pointer[letterFailure] // nil unless the latest letter failed
}

type letterFailure struct {
	err       error
	restUntil time.Time
}

func (b *letterbox) put(ctx context.Context, m letters.Message) error {
	began := time.Now()
	if last := b.failure.Load(); last != nil && began.Before(last.restUntil) {
		return last.err
	}
	if err := b.store.Put(ctx, m); err != nil {
		b.failure.Store(&letterFailure{err, time.Now().Add(time.Since(began))})
		return err
	}
	b.failure.Store(nil)
	b.stored.Add(1)
	return nil
}

// fault returns why the latest letter was not stored, or nil.
func (b *letterbox) fault() error {
	if last := b.failure.Load(); last != nil {
		return last.err
	}
	return nil
}
