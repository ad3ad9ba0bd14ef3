package letters

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
)

// roomWarnings is what checkRoom remembers, so that it warns once and does not ask in vain.
type roomWarnings struct {
	skipUntil atomic.Int64 // in Unix nanoseconds, while the account has no limit
	unbounded atomic.Bool  // was warned of
	crowded   atomic.Bool  // was warned of
}

// checkRoom warns before dead letters use up the account's storage, after which
// every publish fails. A stream with MaxBytes has its share set aside already.
func (s *Store) checkRoom(ctx context.Context, stream *jetstream.StreamInfo) {
	if stream.Config.MaxBytes > 0 || time.Now().UnixNano() < s.room.skipUntil.Load() {
		return
	}
	used, limit := s.link.AccountStorage(ctx, stream.Config)
	if limit <= 0 {
		s.room.skipUntil.Store(time.Now().Add(time.Minute).UnixNano())
		return
	}
	fields := []zap.Field{
		zap.String("stream", s.config.Stream), zap.Uint64("letterBytes", stream.State.Bytes), zap.Int64("accountBytes", used), zap.Int64("accountLimit", limit),
	}
	if !s.room.unbounded.Swap(true) {
		s.config.Log.Warn("the account's storage is limited and the dead-letter stream's is not: give the stream MaxBytes", fields...)
	}
	crowded := stream.State.Bytes > 0 && used >= limit/4*3
	if warned := s.room.crowded.Swap(crowded); crowded && !warned {
		s.config.Log.Warn("dead letters are filling the account, and publishes will fail once it is full: replay or discard them, or raise its limit", fields...)
	}
}
