package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
	"github.com/fxgrace/fxgrace/internal/event"
)

var errStarting = errors.New("the start still waits for JetStream: if that lasts, check that it is enabled, and NATS_JS_DOMAIN")

// Open waits for a server, makes the declared streams, and calls prepare for whatever
// else must exist before the app publishes. It is the first [Step]. After an error the link is closed.
// consumed names the streams that the side streams serve.
func (l *Link) Open(ctx context.Context, consumed []string, prepare func(context.Context) error) error {
	if err := l.dial(); err != nil {
		return fmt.Errorf("fxqueue: %w", err)
	}
	l.sides.sources = consumed
	l.unprepared.Store(l.config.Optional)
	_, err := l.Step(ctx, func(ctx context.Context) error {
		if err := l.reachStreams(ctx); err != nil {
			return fmt.Errorf("fxqueue: %w", err)
		}
		l.Go(l.watchStreams)
		l.Go(l.watchReplicas)
		l.Go(l.moveOffLameDucks)
		err := prepare(ctx)
		l.unprepared.Store(err != nil)
		return err
	})
	if err != nil {
		l.Disconnect()
	}
	return err
}

// WasOpened says whether Open has reached a server. Until then, a call could dial too early.
func (l *Link) WasOpened() bool { return l.serverVersion.Load() != nil }

func (l *Link) reachStreams(ctx context.Context) error {
	ctx, cancel := l.LimitStart(ctx)
	defer cancel()
	wait.Until(ctx, func() bool { return l.conn.IsConnected() || l.refused() })
	switch hosts := l.config.Hosts; {
	case l.conn.IsConnected():
		if l.checkVersion(l.conn); l.late.Load() {
			l.log.Info("connected to NATS", zap.String("server", l.conn.ConnectedAddr()))
		}
		return l.openStreams(ctx)
	case errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	case l.refused():
		return fmt.Errorf("NATS at %s refused our credentials: check NATS_CREDS, NATS_TOKEN or the user in NATS_URL: %w", hosts, nats.ErrAuthorization)
	default:
		return fmt.Errorf("could not connect to NATS at %s: check NATS_URL: %w (%s)", hosts, cmp.Or(load(&l.dialErr), ctx.Err()), whyEnded(ctx).Error())
	}
}

func (l *Link) refused() bool { return errors.Is(load(&l.dialErr), nats.ErrAuthorization) }

// LimitStart bounds a part of the start by ConnectTimeout, unless the broker is optional. An
// error then names that setting, unless ctx ended first: fxdrain names fx.StartTimeout itself.
func (l *Link) LimitStart(ctx context.Context) (context.Context, context.CancelFunc) {
	if l.config.Optional {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, l.config.ConnectTimeout, connectTimeoutError(l.config.ConnectTimeout))
}

// StartAPI returns calls that are retried until their context ends. See [Link.LimitStart].
func (l *Link) StartAPI() API { return l.API(Policy{RetryFor: math.MaxInt64}) }

// Step is a part of the start that needs the broker. With Config.Optional it can
// outlast the hook that began it: it then waits for the broker in the background, after
// the steps before it, and an error that would have failed the start stops the app.
type Step struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error // set before done is closed
}

// Step runs a step, from a start hook. It returns when the step does, or with
// Config.Optional as soon as the broker is down, and at the latest after ConnectTimeout.
func (l *Link) Step(ctx context.Context, run func(context.Context) error) (*Step, error) {
	s := &Step{cancel: func() {}, done: make(chan struct{})}
	if !l.config.Optional {
		s.err = run(ctx)
		close(s.done)
		return s, s.err
	}
	var own context.Context
	own, s.cancel = context.WithCancel(l.ctx)
	previous := l.lastStep.Swap(s)
	l.Go(func(context.Context) {
		defer close(s.done)
		if previous != nil && (!wait.For(own, previous.done) || previous.err != nil) {
			s.cancel() // the earlier step reports its own failure
		}
		if s.err = own.Err(); s.err == nil {
			s.err = run(own)
		}
	})

	if !l.late.Load() {
		patience, cancel := context.WithTimeout(ctx, l.config.ConnectTimeout)
		defer cancel()
		wait.Until(patience, func() bool {
			return event.Fired(s.done) || !l.conn.IsConnected() && load(&l.dialErr) != nil && !l.refused()
		})
		if ctx.Err() != nil || event.Fired(s.done) {
			s.End()
			return s, s.err
		}
		l.late.Store(true)
		l.log.Warn("NATS is not available, so the app starts without it, and joins it when it can", zap.String("brokers", l.config.Hosts), zap.Error(load(&l.dialErr)))
	}
	l.Go(func(context.Context) {
		if <-s.done; s.err != nil && own.Err() == nil && !event.Fired(l.config.Stopping) {
			l.config.Fail(s.err)
		}
	})
	return s, nil
}

// End gives up on a step that is still waiting, and says whether it had succeeded.
func (s *Step) End() (succeeded bool) {
	s.cancel()
	<-s.done
	return s.err == nil
}

// starting returns an error while a step waits in the background.
func (l *Link) starting() error {
	if s := l.lastStep.Load(); s != nil && !event.Fired(s.done) {
		return errStarting
	}
	return nil
}
