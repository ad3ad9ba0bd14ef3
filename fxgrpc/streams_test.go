package fxgrpc_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// StreamingInputCall takes an upload. Its headers say that it has begun.
func (handlers) StreamingInputCall(s pb.TestService_StreamingInputCallServer) error {
	err := s.SendHeader(nil)
	for err == nil {
		_, err = s.Recv()
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	return s.SendAndClose(&pb.StreamingInputCallResponse{})
}

// upload begins one that keeps sending until end is closed, and gives its status.
func (c client) upload(t *testing.T, end <-chan struct{}) <-chan error {
	s, err := c.StreamingInputCall(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	_, _ = s.Header()
	return background(t.Context(), func(context.Context) error {
		for !event.Fired(end) && s.Send(&pb.StreamingInputCallRequest{}) == nil {
			time.Sleep(20 * time.Millisecond)
		}
		_, err := s.CloseAndRecv()
		return err
	})
}

func TestTheGraceSparesAnUploadThatMovesAndAStreamWhoseDeadlineIsNear(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	a := start(t, g.handlers(), delay(0), configured(func(o *fxgrpc.Options) { o.StreamGrace = 0 }))
	c := a.dial()
	within := func(timeout time.Duration) <-chan error {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		t.Cleanup(cancel)
		result := background(ctx, c.stream)
		testkit.Receive(t, g.entered)
		return result
	}
	near, far, moving := within(testkit.Patience), within(time.Hour), c.upload(t, g.opened)
	silent, err := c.StreamingInputCall(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	_, _ = silent.Header()

	stopped := a.beginStop()
	wantCode(t, testkit.Receive(t, far), codes.Unavailable)
	wantCode(t, silent.RecvMsg(new(pb.StreamingInputCallResponse)), codes.Unavailable)
	g.open()
	wantCode(t, testkit.Receive(t, moving), codes.OK)
	if err := testkit.Receive(t, near); !errors.Is(err, io.EOF) {
		t.Errorf("the stream with a near deadline ended with %v", err)
	}
	a.wantClean(stopped)
}

func TestAnUploadThatIsCutFailsTheStop(t *testing.T) {
	t.Parallel()
	a := start(t, handlers{}, budget(fxdrain.Options{Timeout: 31 * time.Second, Reserve: 30 * time.Second}))
	result := a.dial().upload(t, t.Context().Done())
	wantError(t, testkit.Receive(t, a.beginStop()), pb.TestService_StreamingInputCall_FullMethodName+" (1)")
	wantCode(t, testkit.Receive(t, result), codes.Unavailable)
}
