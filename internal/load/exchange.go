package load

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
)

// transport carries the requests of one client, or of several over HTTP/2.
type transport interface {
	roundTrip(*http.Request) (*http.Response, *Failure)
	// awaitClose waits until the server has closed the idle connection, or ctx ends.
	awaitClose(ctx context.Context)
	// hangUp closes the connection. The next request opens another.
	hangUp()
}

// caller makes the requests that a Config describes.
type caller struct {
	cfg       Config
	template  *http.Request
	streamURL *url.URL
	router    *Router
}

func newCaller(ctx context.Context, cfg Config) (*caller, error) {
	cfg = cfg.withDefaults()
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	scheme := "http://"
	if cfg.TLS != nil {
		scheme = "https://"
	}
	template, err := http.NewRequestWithContext(ctx, cfg.Method, scheme+cfg.Addr+cfg.Path, nil)
	if err != nil {
		return nil, fmt.Errorf("load: %w", err)
	}
	streamURL, err := url.Parse(scheme + cfg.Addr + cfg.StreamPath)
	if err != nil {
		return nil, fmt.Errorf("load: %w", err)
	}
	if cfg.GRPC {
		template.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}}
	}
	maps.Copy(template.Header, cfg.Header)
	template.Host = cfg.Header.Get("Host")
	return &caller{cfg: cfg, template: template, streamURL: streamURL, router: NewRouter(cfg.Addr, cfg.RoundTrip)}, nil
}

// Once makes one request on a connection of its own, as a probe does, and returns
// the response's body or gRPC message. A request's error is a [*Failure].
func Once(ctx context.Context, cfg Config) (body []byte, err error) {
	cfg.OnResponse = func(r Response) { body = r.Body }
	c, err := newCaller(ctx, cfg)
	if err != nil {
		return nil, err
	}
	t := c.newTransport(func() {}, func() {})
	defer t.hangUp()
	if f := c.exchange(t, 1); f != nil {
		return nil, f
	}
	return body, nil
}

// newTransport returns a transport that calls unsent for each of [Result.Unsent], and
// sentAway for each HTTP/2 connection that the server ends.
func (c *caller) newTransport(unsent, sentAway func()) transport {
	if c.cfg.HTTP2 {
		return newHTTP2(c.router, c.cfg.TLS, unsent, sentAway)
	}
	return &http1{router: c.router, secure: c.cfg.TLS}
}

// exchange sends request n and reads its whole response.
func (c *caller) exchange(t transport, n int) *Failure {
	ctx, cancel := context.WithTimeout(c.template.Context(), c.cfg.Timeout)
	defer cancel()
	resp, f := t.roundTrip(c.request(ctx, n))
	if f != nil {
		return f
	}
	defer resp.Body.Close()

	var buffer bytes.Buffer
	sink, failed := io.Discard, resp.StatusCode >= http.StatusBadRequest
	if c.cfg.OnResponse != nil || c.cfg.GRPC || failed {
		sink = &buffer
	}
	if _, err := io.Copy(sink, resp.Body); err != nil {
		return fail(Truncated, err)
	}
	body := buffer.Bytes()
	if failed {
		f = fail(Status(resp.StatusCode), fmt.Errorf("%#.200q", bytes.TrimSpace(body)))
	} else if c.cfg.GRPC {
		body, f = grpcReply(resp, body)
	}
	if c.cfg.OnResponse != nil {
		c.cfg.OnResponse(Response{N: n, Status: resp.StatusCode, Header: resp.Header, Body: body, Close: resp.Close})
	}
	return f
}

func (c *caller) request(ctx context.Context, n int) *http.Request {
	req, body := c.template.WithContext(ctx), c.cfg.Body(n)
	if c.cfg.GRPC {
		body = grpcFrame(body)
	}
	return withBody(req, body)
}

func withBody(req *http.Request, body []byte) *http.Request {
	if len(body) > 0 {
		req.ContentLength = int64(len(body))
		req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
		req.Body, _ = req.GetBody()
	}
	return req
}
