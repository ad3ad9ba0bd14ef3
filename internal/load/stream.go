package load

import (
	"context"
	"errors"
	"io"
	"net/http"
)

// Departure says that the server has sent a client away.
type Departure struct {
	// Stream tells the end of a stream from the end of an HTTP/2 connection, which a
	// client notices at its next request, whether a GOAWAY or a close brought it.
	Stream bool
	// Client numbers the streams from 0, and likewise the groups of clients that share a connection.
	Client int
}

func (r *Run) startStreams(running context.Context) {
	for i := range r.cfg.Streams {
		r.clients.Go(func() {
			ctx, cancel := context.WithDeadline(running, r.deadline)
			defer cancel()
			for r.follow(ctx, i) {
			}
		})
	}
}

// follow opens a stream on a connection of its own and reads it until it ends. It says
// whether the client goes on. Opening counts as a request. No way of ending is a
// failure, since a stream's client has to expect them all.
func (r *Run) follow(ctx context.Context, client int) bool {
	if _, ok := r.next(); !ok {
		return false
	}
	t := r.newTransport(r.countUnsent, func() {})
	defer t.hangUp()
	// Config.Timeout does not apply: many servers send no headers until they have an event.
	resp, f := t.roundTrip(r.streamRequest(ctx))
	if f == nil {
		defer resp.Body.Close()
		f = r.refusal(resp)
	}
	if ctx.Err() != nil {
		return false
	}
	if f != nil {
		f.Stream = true
		return r.countFailure(f)
	}

	r.update(func(res *Result) { res.OK, res.Streams = res.OK+1, res.Streams+1 })
	_, _ = io.Copy(io.Discard, resp.Body)
	r.update(func(res *Result) { res.Streams-- })
	if ctx.Err() != nil {
		return false
	}
	r.cfg.OnDeparture(Departure{Stream: true, Client: client})
	return true
}

func (c *caller) streamRequest(ctx context.Context) *http.Request {
	req := c.template.Clone(ctx)
	req.URL = c.streamURL
	if c.cfg.GRPC {
		return withBody(req, grpcFrame(nil))
	}
	req.Method = http.MethodGet
	req.Header.Del("Content-Type")
	req.Header.Set("Accept", "text/event-stream")
	return req
}

// refusal returns the failure, if a response's headers turn a stream down.
func (c *caller) refusal(resp *http.Response) *Failure {
	if resp.StatusCode >= http.StatusBadRequest {
		return fail(Status(resp.StatusCode), errors.New(http.StatusText(resp.StatusCode)))
	}
	// A gRPC stream that had nothing to say before a stop ended it has UNAVAILABLE among its headers.
	if status := resp.Header.Get("Grpc-Status"); c.cfg.GRPC && status != "" && status != grpcOK && status != grpcUnavailable {
		_, f := grpcReply(resp, nil)
		return f
	}
	return nil
}
