package fxfatal

import (
	"context"
	"fmt"
	"runtime/debug"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// Every calls run when the app has started, and then every d. Runs never overlap:
// one that takes longer than d is followed by the next at once, and no more are
// made up for.
//
// An error is logged and the next run comes as usual; call [Supervisor.Fail] for one
// that should end the service. A panic fails the app.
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
	repeat := func(ctx context.Context) error {
		if s.awaitStart() {
			s.repeat(ctx, name, d, run)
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

func (s *Supervisor) repeat(ctx context.Context, name string, d time.Duration, run func(context.Context) error) {
	ticker := time.NewTicker(d)
	defer ticker.Stop()
	for failures := 0; !event.Fired(s.seq.Draining()); {
		if err := run(ctx); err == nil {
			failures = 0
		} else {
			failures++
			s.logger().Error("a periodic run failed", zap.String("name", name), zap.Int("failuresInARow", failures), zap.Error(redact.Error(err)))
		}
		select {
		case <-ticker.C:
		case <-s.seq.Draining():
		}
	}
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
