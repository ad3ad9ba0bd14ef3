package serve

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/stacks"
)

// WarnInterval is the usual time between two warnings of one condition.
const WarnInterval = 10 * time.Second

// Throttle keeps a condition that recurs from flooding the log. The zero value is ready.
type Throttle struct{ last atomic.Pointer[time.Time] }

// Allow says yes to the first call, and then to at most one in each interval.
func (t *Throttle) Allow(interval time.Duration) bool {
	last := t.last.Load()
	return (last == nil || time.Since(*last) > interval) && t.last.CompareAndSwap(last, new(time.Now()))
}

// LimitLog warns that a limit has refused or ended a client's work, and names the setting
// that changes it, if one does. Clients decide how often that happens, so each limit has at most one
// record for each endpoint in a [WarnInterval].
type LimitLog struct {
	Log    *zap.Logger
	counts sync.Map // from limit to *limitCount
}

type limit struct{ message, setting, endpoint string }

type limitCount struct {
	Throttle
	times atomic.Int64
}

// Warn counts one case, and logs it if the time has come. endpoint is the name of a route
// or a method, or empty: never a client's text, since each is kept.
func (l *LimitLog) Warn(message, setting, endpoint string, fields ...zap.Field) {
	key := limit{message, setting, endpoint}
	stored, ok := l.counts.Load(key)
	if !ok {
		stored, _ = l.counts.LoadOrStore(key, new(limitCount))
	}
	count := stored.(*limitCount)
	if times := count.times.Add(1); count.Allow(WarnInterval) {
		if setting != "" {
			fields = append(fields, zap.String("setting", setting))
		}
		l.Log.Warn(message, append(fields, zap.Int64("timesSinceStart", times))...)
	}
}

// LogStacks warns of the handlers that a stop abandons, with the stacks of the goroutines
// that are inside the function frame. Call it before the handlers are cancelled, while
// their stacks still show where they are blocked.
//
// With thousands of handlers, or a logger that blocks, that can take longer than the stop
// has. fxdrain allows a hook twice its unwind time, so LogStacks returns within a quarter
// of unwind, and await within one and a half times unwind from the call.
func LogStacks(log *zap.Logger, message string, names zap.Field, frame string, unwind time.Duration) (await func()) {
	logging, done := context.WithTimeout(context.Background(), unwind*3/2)
	go func() {
		defer done()
		log.Warn(message, names, stacks.Under(frame))
	}()
	Await(logging, time.After(unwind/4))
	return func() { <-logging.Done() }
}
