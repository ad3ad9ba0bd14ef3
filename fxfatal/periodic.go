package fxfatal

import (
	"context"
	"fmt"
	"math"
	"runtime/debug"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/settings"
	"github.com/fxgrace/fxgrace/internal/stacks"
)

// Every calls run when the app has started, and then every d. Runs never overlap:
// one that takes longer than d is followed by the next at once, and no more are
// made up for.
//
// An error is logged and the next run comes as usual; call [Supervisor.Fail] for one
// that should end the service. A panic fails the app. A run that outlasts three periods,
// and a second, counts as hung: its stack is logged, and it is left to go on. Failures and
// hangs show under name in the metrics and in the ready probe's details, so name should
// be one of a few constants.
//
// No run begins once the app is draining. The current one may go on until the work
// deadline, beside the last requests and messages. Then its context is cancelled
// with fxdrain.ErrDeadline, and the stop fails.
func (s *Supervisor) Every(name string, d time.Duration, run func(context.Context) error) {
	origin := debug.Stack()
	if err := checkPeriod(d); err != nil {
		s.failTask(name, err, origin)
		return
	}
	record := s.records.add(name)
	repeat := func(ctx context.Context) error {
		if s.awaitStart() {
			s.repeat(ctx, job{name, d, run, origin, record})
		}
		return nil
	}
	// Once the group is closed the app is draining, and no run would begin anyway.
	_ = s.periodic.add(name, repeat, func(crash error) { s.failTask(name, crash, origin) })
}

func checkPeriod(d time.Duration) error {
	if d <= 0 {
		return fmt.Errorf("the period given to Every is %v: use a positive duration", d)
	}
	return settings.CheckUnit("the period given to Every", d)
}

// job is one call of Every.
type job struct {
	name   string
	period time.Duration
	run    func(context.Context) error
	origin []byte // the stack of that call, since a returned error has none
	record *record
}

func (s *Supervisor) repeat(ctx context.Context, j job) {
	log := s.logger().With(zap.String("name", j.name))
	goroutine, limit := stacks.Current(), max(3*min(j.period, math.MaxInt64/3), time.Second)
	var dumped time.Time
	hung := func() {
		j.record.hung.Store(true)
		if time.Since(dumped) >= time.Minute { // reading stacks pauses the process
			dumped = time.Now()
			log.Error("a periodic run seems to hang", zap.Duration("runningFor", limit), zap.Duration("period", j.period), stacks.Of(goroutine))
		}
	}

	ticker := time.NewTicker(j.period)
	defer ticker.Stop()
	for !event.Fired(s.seq.Draining()) {
		err := watch(limit, hung, func() error { return j.run(ctx) })
		if err == nil {
			j.record.failedInARow.Store(0)
		} else {
			j.record.failed.Add(1)
			log.Error("a periodic run failed", zap.Int64("failuresInARow", j.record.failedInARow.Add(1)), zap.Error(redact.Error(err)), zap.ByteString("stack", j.origin))
		}
		j.record.hung.Store(false)
		select {
		case <-ticker.C:
		case <-s.seq.Draining():
		}
	}
}

// watch calls run, and beside it late if run outlasts limit. It returns when both have.
func watch(limit time.Duration, late func(), run func() error) error {
	returned := make(chan struct{})
	timer := time.AfterFunc(limit, func() { defer close(returned); late() })
	defer func() {
		if !timer.Stop() {
			<-returned
		}
	}()
	return run()
}

// stopPeriodic is called as the stop begins, with a context that ends at the work deadline.
func (s *Supervisor) stopPeriodic(ctx context.Context) error {
	s.periodic.close()
	defer s.periodic.cancel(nil)
	if len(s.periodic.wait(ctx)) == 0 {
		return nil
	}
	// A hurried stop has no time left, yet those that are between runs must get to return.
	moment, cancel := context.WithTimeout(context.Background(), s.seq.Unwind()/5)
	defer cancel()
	late := s.periodic.wait(moment)
	if len(late) == 0 {
		return nil
	}
	blocked := late.stacks()
	s.periodic.cancel(fxdrain.ErrDeadline)
	unwind, cancel := context.WithTimeout(context.Background(), s.seq.Unwind())
	defer cancel()
	s.periodic.wait(unwind)
	s.logger().Error("periodic runs were cut short", zap.Strings("names", late.names()), blocked)
	return fmt.Errorf("periodic runs were cut short: %q: %w", late.names(), fxdrain.ErrDeadline)
}
