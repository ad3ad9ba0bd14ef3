package handle

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
	"github.com/fxgrace/fxgrace/internal/stacks"
)

// maxLoggedSequences bounds a record about handlers that hang.
const maxLoggedSequences = 100

// ErrHung is the fault of a pool that can take no message.
var ErrHung = errors.New("every worker is stuck in a handler that ignores its timeout; the log has their stacks")

// PoolConfig describes a Pool.
type PoolConfig struct {
	Handler *Handler
	Workers int
	// Grace is how long a handler has to notice its timeout before it counts as hung.
	Grace time.Duration
	Log   *zap.Logger
}

// Pool owns the goroutines that run the handler of one consumer or subscription.
// It has no queue: each worker fetches its own next message.
type Pool struct {
	config PoolConfig
	born   time.Time

	ctx    context.Context // ends only at the work deadline
	cancel context.CancelCauseFunc

	workers []*Worker
	live    atomic.Int64
	gone    chan struct{} // closed by the last worker to leave
}

// Worker is one place in the pool.
type Worker struct {
	pool      *Pool
	goroutine atomic.Pointer[stacks.ID]
	began     atomic.Int64  // when its handler did or last made a checkpoint, as a time.Duration since the pool was born; zero between handlers
	sequence  atomic.Uint64 // of that handler's message
}

// NewPool returns a pool whose workers have not started.
func NewPool(config PoolConfig) *Pool {
	p := &Pool{config: config, born: time.Now(), gone: make(chan struct{})}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	for range config.Workers {
		p.workers = append(p.workers, &Worker{pool: p})
	}
	return p
}

// hungAfter is how long a handler must have run to count as hung. It is zero for one without a timeout.
func (p *Pool) hungAfter() time.Duration {
	timeout := p.config.Handler.config.Timeout
	if timeout <= 0 {
		return 0
	}
	return max(timeout, timeout+p.config.Grace) // the sum may overflow
}

// Gone is closed once every worker has left.
func (p *Pool) Gone() <-chan struct{} { return p.gone }

// Start has each worker call next until that returns false. ctx ends when Stop is called.
func (p *Pool) Start(next func(ctx context.Context, w *Worker) (more bool)) {
	p.live.Store(int64(len(p.workers)))
	for _, w := range p.workers {
		go w.work(next)
	}
}

func (w *Worker) work(next func(ctx context.Context, w *Worker) (more bool)) {
	w.goroutine.Store(new(stacks.Current()))
	more := true
	defer func() {
		if more {
			go w.work(next) // a handler called runtime.Goexit
		} else if w.pool.live.Add(-1) == 0 {
			close(w.pool.gone)
		}
	}()
	for more {
		more = next(w.pool.ctx, w)
	}
}

// Run is [Handler.Run] with the pool's context, and under its watch.
func (w *Worker) Run(in Input, done func(Result)) {
	began := time.Now()
	w.sequence.Store(in.Message.Sequence)
	w.begin(began)
	w.pool.config.Handler.run(w.pool.ctx, in, began, w, func(result Result) {
		result.Hung = result.Err != nil && w.Hung()
		w.began.Store(0)
		done(result)
	})
}

func (w *Worker) begin(now time.Time) { w.began.Store(int64(max(now.Sub(w.pool.born), 1))) }

// Hung says whether w is in a handler that has ignored its timeout.
func (w *Worker) Hung() bool { return w.overdue() != 0 }

// overdue returns when w's handler began, if it has ignored its timeout, and otherwise zero.
func (w *Worker) overdue() (began int64) {
	p := w.pool
	if began = w.began.Load(); p.hungAfter() == 0 || time.Since(p.born)-time.Duration(began) <= p.hungAfter() {
		return 0
	}
	return began
}

// Fault returns ErrHung if no worker can take a message.
func (p *Pool) Fault() error {
	if slices.ContainsFunc(p.workers, func(w *Worker) bool { return !w.Hung() }) {
		return nil
	}
	return ErrHung
}

// Watch logs, once each, the handlers that ignore their timeout, until ctx ends.
// It calls hung when every worker has such a handler.
func (p *Pool) Watch(ctx context.Context, hung func()) {
	reported := make([]int64, len(p.workers)) // when each worker's last overdue handler began
	for p.hungAfter() > 0 && wait.Sleep(ctx, p.config.Grace/2) {
		var overdue []*Worker
		stuck := 0
		for i, w := range p.workers {
			began := w.overdue()
			if began == 0 {
				continue
			}
			if stuck++; began != reported[i] {
				reported[i] = began
				overdue = append(overdue, w)
			}
		}
		if len(overdue) == 0 {
			continue
		}
		p.config.Log.Error("handlers are ignoring their timeout, and keep their workers until they return", describeWorkers(overdue)...)
		if stuck == len(p.workers) {
			hung()
		}
	}
}

// describeWorkers gives the log their messages and stacks.
func describeWorkers(workers []*Worker) []zap.Field {
	var sequences []uint64
	var ids []stacks.ID
	for _, w := range workers {
		ids = append(ids, *w.goroutine.Load())
		if sequence := w.sequence.Load(); sequence != 0 && len(sequences) < maxLoggedSequences {
			sequences = append(sequences, sequence)
		}
	}
	return []zap.Field{zap.Int("handlers", len(workers)), zap.Uint64s("sequences", sequences), stacks.Of(ids...)}
}

// Stop cancels the handlers that still run, with the cause fxdrain.ErrDeadline,
// and waits for the workers until ctx ends.
func (p *Pool) Stop(ctx context.Context) {
	p.cancel(fxdrain.ErrDeadline)
	wait.For(ctx, p.gone)
}

// LogAbandoned names the handlers that Stop gave up on, with their stacks.
func (p *Pool) LogAbandoned() {
	running := slices.DeleteFunc(slices.Clone(p.workers), func(w *Worker) bool { return w.began.Load() == 0 })
	if len(running) > 0 {
		p.config.Log.Error("abandoned handlers that ignore the stop's deadline", describeWorkers(running)...)
	}
}
