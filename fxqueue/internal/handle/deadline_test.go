package handle

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func runJob(ctx context.Context, job func(ctx context.Context, checkpoint func() error)) {
	New(Config{Timeout: time.Minute, Origin: Origin{Consumer: "billing"}, Func: func(ctx context.Context, m *Message) error {
		job(ctx, func() error { return Checkpoint(ctx, m, nil) })
		return nil
	}}).Run(ctx, Input{Message: new(Message)}, func(result Result) {
		if result.Err != nil {
			panic(result.Err)
		}
	})
}

func TestACheckpointMovesTheDeadlineOfTheContextAndItsChildren(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		runJob(t.Context(), func(ctx context.Context, checkpoint func() error) {
			began := time.Now()
			child, cancel := context.WithCancel(ctx)
			defer cancel()
			step, cancel := context.WithTimeout(ctx, 55*time.Second)
			defer cancel()
			for range 10 {
				time.Sleep(50 * time.Second)
				if err := checkpoint(); err != nil {
					t.Error(err)
				}
			}
			deadline, _ := child.Deadline()
			<-child.Done()
			if time.Since(began) != 560*time.Second || !deadline.Equal(time.Now()) {
				t.Errorf("it ended after %v, and had said %v", time.Since(began), deadline.Sub(began))
			}
			for i, err := range []error{ctx.Err(), child.Err(), context.Cause(child), step.Err(), checkpoint()} {
				if !errors.Is(err, context.DeadlineExceeded) {
					t.Errorf("error %d is %v", i, err)
				}
			}
		})
	})
}

func TestAStepThatOutlastsTheTimeoutIsNotForgivenForNotLooking(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		runJob(t.Context(), func(_ context.Context, checkpoint func() error) {
			time.Sleep(time.Minute)
			if err := checkpoint(); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("got %v", err)
			}
		})
	})
}

func TestAWorkerIsHungOnlyOnceItsCheckpointsHaveStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pool *Pool
		pool = NewPool(PoolConfig{Workers: 1, Grace: time.Second, Handler: New(Config{
			Timeout: time.Minute, Origin: Origin{Consumer: "billing"}, Func: func(ctx context.Context, m *Message) error {
				for range 10 {
					time.Sleep(50 * time.Second)
					if err := errors.Join(pool.Fault(), Checkpoint(ctx, m, nil)); err != nil {
						t.Error(err)
					}
				}
				time.Sleep(62 * time.Second)
				return pool.Fault()
			},
		})})
		pool.Start(func(_ context.Context, w *Worker) bool {
			w.Run(Input{Message: new(Message)}, func(result Result) {
				if !errors.Is(result.Err, ErrHung) || !result.Hung {
					t.Errorf("the run ended with %+v", result)
				}
			})
			return false
		})
		<-pool.Gone()
	})
}

func TestTheContextEndsWithItsParentsCause(t *testing.T) {
	for _, lookedBefore := range []bool{false, true} {
		parent, cancel := context.WithCancelCause(t.Context())
		cause := errors.New("the stop's deadline")
		runJob(parent, func(ctx context.Context, _ func() error) {
			if lookedBefore && ctx.Err() != nil {
				t.Error(ctx.Err())
			}
			cancel(cause)
			if <-ctx.Done(); !errors.Is(ctx.Err(), context.Canceled) || !errors.Is(context.Cause(ctx), cause) {
				t.Errorf("it ended with %v, because of %v", ctx.Err(), context.Cause(ctx))
			}
		})
	}
}
