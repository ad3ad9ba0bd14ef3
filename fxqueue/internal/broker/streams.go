package broker

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// Stream is a stream that the app has declared. See fxqueue.Stream.
type Stream struct {
	Config jetstream.StreamConfig
	Update bool
}

// Stream looks a stream up. Pass the result to the API's methods, and call none of its own but CachedInfo.
func (a API) Stream(ctx context.Context, name string) (jetstream.Stream, error) {
	return call(ctx, a, func(ctx context.Context) (jetstream.Stream, error) { return a.link.js.Stream(ctx, name) }, apiSubject("STREAM.INFO", name))
}

// EnsureDeclared makes a stream that the app has declared, if it is missing. It does nothing for any other.
func (a API) EnsureDeclared(ctx context.Context, name string) (err error) {
	if config, ok := a.link.declared(name); ok {
		_, err = a.ensure(ctx, config)
	}
	return err
}

// ensure makes a stream if it is missing, and never changes one.
func (a API) ensure(ctx context.Context, config jetstream.StreamConfig) (jetstream.Stream, error) {
	if stream, err := a.Stream(ctx, config.Name); !errors.Is(err, jetstream.ErrStreamNotFound) {
		return stream, err
	}
	return a.create(ctx, config)
}

func (a API) create(ctx context.Context, config jetstream.StreamConfig) (jetstream.Stream, error) {
	stream, err := call(ctx, a, func(ctx context.Context) (jetstream.Stream, error) {
		return a.link.js.CreateStream(ctx, config)
	}, apiSubject("STREAM.CREATE", config.Name))
	if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
		return a.Stream(ctx, config.Name) // another replica was faster
	}
	if err == nil {
		a.link.log.Info("made a missing stream", zap.String("stream", config.Name))
	}
	return stream, err
}

func (a API) createOrUpdate(ctx context.Context, config jetstream.StreamConfig) (jetstream.Stream, error) {
	return call(ctx, a, func(ctx context.Context) (jetstream.Stream, error) {
		return a.link.js.CreateOrUpdateStream(ctx, config)
	}, apiSubject("STREAM.CREATE", config.Name), apiSubject("STREAM.UPDATE", config.Name))
}

// StreamDomain returns the JetStream domain of a stream, which is empty if it has
// no name. It need not be the connected server's, which can forward an account's calls.
func (a API) StreamDomain(ctx context.Context, name string) (string, error) {
	answer, err := a.raw(ctx, "STREAM.INFO."+name, nil) // nats.go leaves the field out of its StreamInfo
	return answer.Domain, err
}

// Contents looks a stream up, with the number of messages on each subject that matches
// filter, and if asked for, the sequences that were deleted between its first and last.
func (a API) Contents(ctx context.Context, name, filter string, deleted bool) (jetstream.Stream, *jetstream.StreamInfo, error) {
	stream, err := a.Stream(ctx, name)
	if err != nil {
		return nil, nil, err
	}
	info, err := call(ctx, a, func(ctx context.Context) (*jetstream.StreamInfo, error) {
		return stream.Info(ctx, jetstream.WithSubjectFilter(filter), jetstream.WithDeletedDetails(deleted))
	}, apiSubject("STREAM.INFO", name))
	return stream, info, err
}

// GetMsg reads the message at a sequence, or with a subject in the options the first from there on.
func (a API) GetMsg(ctx context.Context, stream jetstream.Stream, sequence uint64, options ...jetstream.GetMsgOpt) (*jetstream.RawStreamMsg, error) {
	return call(ctx, a, func(ctx context.Context) (*jetstream.RawStreamMsg, error) {
		return stream.GetMsg(ctx, sequence, options...)
	}, getSubjects(stream)...)
}

// LastMsg reads the newest message on a subject.
func (a API) LastMsg(ctx context.Context, stream jetstream.Stream, subject string) (*jetstream.RawStreamMsg, error) {
	return call(ctx, a, func(ctx context.Context) (*jetstream.RawStreamMsg, error) {
		return stream.GetLastMsgForSubject(ctx, subject)
	}, getSubjects(stream)...)
}

// getSubjects are the subjects of a read. nats.go chooses among them by the stream's AllowDirect.
func getSubjects(stream jetstream.Stream) []string {
	name := stream.CachedInfo().Config.Name
	return []string{apiSubject("STREAM.MSG.GET", name), apiSubject("DIRECT.GET", name), apiSubject("DIRECT.GET", name, ">")}
}

// DeleteMsg removes the message at a sequence.
func (a API) DeleteMsg(ctx context.Context, stream jetstream.Stream, sequence uint64) error {
	_, err := call(ctx, a, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, stream.DeleteMsg(ctx, sequence)
	}, apiSubject("STREAM.MSG.DELETE", stream.CachedInfo().Config.Name))
	return err
}

func (l *Link) declared(name string) (jetstream.StreamConfig, bool) {
	for _, s := range l.config.Streams {
		if s.Config.Name == name {
			return s.Config, true
		}
	}
	return jetstream.StreamConfig{}, false
}

// openStreams makes or updates the declared streams, at the start.
func (l *Link) openStreams(ctx context.Context) error {
	for _, s := range l.config.Streams {
		open := l.StartAPI().ensure
		if s.Update {
			open = l.StartAPI().createOrUpdate
		}
		stream, err := open(ctx, s.Config)
		if err != nil {
			return fmt.Errorf("stream %q: %w", s.Config.Name, Explain(err))
		}
		if has, wants := subject.Filter(stream.CachedInfo().Config.Subjects), s.Config.Subjects; len(wants) > 0 && (len(has) == 0 || !has.Covers(wants)) {
			return fmt.Errorf("stream %q has the subjects %q, and would not store all of the code's %q: set Stream.Update to change the stream, or declare what it has",
				s.Config.Name, has, wants)
		}
		// No error: an operator may have lowered it to get through the loss of a node, and replicas must still start then.
		if has := stream.CachedInfo().Config.Replicas; has < s.Config.Replicas {
			l.log.Warn("the stream has fewer replicas than the code declares: raise them on the server, or set Stream.Update",
				zap.String("stream", s.Config.Name), zap.Int("has", has), zap.Int("declared", s.Config.Replicas))
		}
	}
	return nil
}

// watchStreams makes a declared stream again if it has vanished, until ctx ends.
// While it cannot, Check fails.
func (l *Link) watchStreams(ctx context.Context) {
	for wait.Sleep(ctx, l.config.Timers.WatchStreams) {
		var errs []error
		for _, s := range l.config.Streams {
			if _, err := l.API(Policy{}).ensure(ctx, s.Config); err != nil {
				errs = append(errs, fmt.Errorf("stream %q: %w", s.Config.Name, err))
			}
		}
		err := errors.Join(errs...)
		// An outage has its own line in the log and its own way into the check.
		if errors.Is(err, ErrDisconnected) || ctx.Err() != nil {
			err = nil
		}
		if was := load(&l.streamErr); err != nil && was == nil {
			l.log.Error("a declared stream is unavailable", zap.Error(err))
		}
		l.streamErr.Store(&err)
	}
}
