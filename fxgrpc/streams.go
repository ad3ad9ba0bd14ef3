package fxgrpc

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/fxgrace/fxgrace/internal/serve"
)

// interceptStream puts the guard around each stream. It is the first of the chain.
//
// The end of a stream's grace cancels it, unless it is known to have an end of its own. An upload
// has, and is work like a unary call for as long as its client keeps sending. So has a stream whose
// deadline comes before the work deadline. Nothing else tells a long result from an endless feed.
func (b *backend) interceptStream(impl any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
	if info.FullMethod == watchMethod {
		return b.health.serveWatch(stream)
	}
	b.noteCall()
	m := b.calls.method(info.FullMethod)
	guarded := &guardedStream{ServerStream: stream, backend: b, method: m, began: time.Now()}
	handler := func(ctx context.Context) error {
		guarded.ctx = ctx
		return next(impl, guarded)
	}
	// Tools keep a reflection stream open for good. It holds no work, so it gets no grace.
	if strings.HasPrefix(info.FullMethod, "/grpc.reflection.") {
		return b.calls.run(stream.Context(), m, dismissal{at: b.told}, handler)
	}
	turn := b.streams.Turn()
	turn.Join()
	defer turn.Part()
	b.streaming.Add(1)
	defer b.streaming.Add(-1)
	isUpload := !info.IsServerStream
	willEnd := func() bool {
		deadline, ok := stream.Context().Deadline()
		return ok && deadline.Before(b.deadline) || isUpload && guarded.waited() < b.timers.Upload
	}
	err := b.calls.run(withDraining(stream.Context(), turn.Leave), m, dismissal{at: turn.Over.Done(), unless: willEnd}, handler)
	switch {
	case !errors.Is(err, errDismissed):
	case isUpload:
		b.warnOfSilentClient(m)
	default:
		b.limits.Warn("cancelled a stream that outlasted its grace: it can watch fxgrpc.Draining to say goodbye", "GRPC_STREAM_GRACE", m.Name, zap.String("method", m.Name))
	}
	return err
}

type drainingKey struct{}

func withDraining(ctx context.Context, leave <-chan struct{}) context.Context {
	return context.WithValue(ctx, drainingKey{}, leave)
}

// Draining returns a channel that is closed when it is this call's turn to leave: after the
// stop's delay, and for many streams spread over half of StreamGrace. ctx is a call's context,
// or derives from one. A stream that would otherwise go on should then return, so that its
// client reconnects elsewhere. For any other context the channel is nil, and so never ready.
func Draining(ctx context.Context) <-chan struct{} {
	leave, _ := ctx.Value(drainingKey{}).(<-chan struct{})
	return leave
}

// guardedStream is a stream as its handler sees it. It has the guard's context, and times its reads.
type guardedStream struct {
	grpc.ServerStream
	ctx     context.Context
	backend *backend
	method  *serve.Endpoint

	began   time.Time
	reading atomic.Int64 // the time from began to the read that is under way, or zero
}

func (s *guardedStream) Context() context.Context { return s.ctx }

func (s *guardedStream) RecvMsg(m any) error {
	s.reading.Store(int64(max(time.Since(s.began), 1)))
	defer s.reading.Store(0)
	return s.backend.warnIfTooLarge(s.method, s.ServerStream.RecvMsg(m))
}

// waited returns how long the handler has been waiting for the client's next message.
func (s *guardedStream) waited() time.Duration {
	if since := s.reading.Load(); since > 0 {
		return time.Since(s.began) - time.Duration(since)
	}
	return 0
}
