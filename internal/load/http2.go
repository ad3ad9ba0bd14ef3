package load

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// streamsPerConn is above one so that some streams cross the GOAWAY that
// another's response brings.
const streamsPerConn = 4

// http2 is one HTTP/2 connection at a time. It uses http.ClientConn because
// http.Transport hides a refused stream by sending it again, which a proxy that
// has passed on a request's body cannot do.
type http2 struct {
	router    *Router
	transport *http.Transport // only dials
	unsent    func()
	sentAway  func()

	mu      sync.Mutex // held during a dial, so that the clients share its connection
	current *http2Conn
	retired []*http2Conn // those that may still carry streams
}

type http2Conn struct {
	*http.ClientConn
	used atomic.Bool // a request has been written to it
}

func newHTTP2(r *Router, secure *tls.Config, unsent, sentAway func()) *http2 {
	h := &http2{router: r, unsent: unsent, sentAway: sentAway}
	h.transport = &http.Transport{
		Protocols:          new(http.Protocols),
		HTTP2:              &http.HTTP2Config{StrictMaxConcurrentRequests: true},
		DisableCompression: true,
		DialContext:        func(ctx context.Context, _, _ string) (net.Conn, error) { return r.Dial(ctx) },
	}
	if secure == nil {
		h.transport.Protocols.SetUnencryptedHTTP2(true)
		return h
	}
	h.transport.Protocols.SetHTTP2(true)
	h.transport.TLSClientConfig = secure.Clone()
	h.transport.TLSClientConfig.VerifyConnection = func(state tls.ConnectionState) error {
		if state.NegotiatedProtocol != "h2" { // net/http would go on with HTTP/1.1
			return errors.New("the server does not offer HTTP/2")
		}
		return nil
	}
	return h
}

func (h *http2) roundTrip(req *http.Request) (*http.Response, *Failure) {
	for {
		conn, err := h.connect(req)
		if err != nil {
			return nil, fail(Dropped, err)
		}
		var written atomic.Pointer[time.Time]
		attempt := req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
			WroteHeaders: func() {
				written.Store(new(time.Now()))
				conn.used.Store(true)
			},
		}))
		if req.GetBody != nil {
			attempt.Body, _ = req.GetBody()
		}
		seemedUsable := conn.Available() > 0
		resp, err := conn.RoundTrip(attempt)
		switch at := written.Load(); {
		case err == nil:
			return resp, nil
		case at != nil && isRefusal(err):
			return nil, fail(RefusedStream, err)
		case at != nil:
			f := fail(Dropped, err)
			f.interrupted = wasInHandler(*at, h.router)
			return nil, f
		case req.Context().Err() != nil || conn.Available() > 0:
			return nil, fail(Dropped, err)
		}

		// The connection takes no more requests, and nothing of this one has left.
		h.retire(conn)
		if !conn.used.Load() && conn.Err() != nil {
			return nil, fail(Dropped, err) // closed as soon as it was made
		}
		if seemedUsable {
			h.unsent()
		}
	}
}

// isRefusal says whether the server turned a stream away unread. net/http exports
// neither error.
func isRefusal(err error) bool {
	return strings.Contains(err.Error(), "graceful shutdown GOAWAY") || strings.Contains(err.Error(), "REFUSED_STREAM")
}

func (h *http2) connect(req *http.Request) (*http2Conn, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.current == nil {
		conn, err := h.transport.NewClientConn(req.Context(), req.URL.Scheme, req.URL.Host)
		if err != nil {
			return nil, err
		}
		h.current = &http2Conn{ClientConn: conn}
	}
	return h.current, nil
}

// retire makes the next request open a connection. After a GOAWAY net/http closes
// the old one when its last stream ends, but not if it has none.
func (h *http2) retire(conn *http2Conn) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.current != conn {
		return
	}
	if conn.InFlight() == 0 {
		defer conn.Close()
	}
	h.sentAway()
	h.current = nil
	h.retired = append(slices.DeleteFunc(h.retired, func(c *http2Conn) bool { return c.Err() != nil }), conn)
}

func (h *http2) awaitClose(ctx context.Context) {
	ctx, closed := context.WithCancel(ctx)
	defer closed()
	h.mu.Lock()
	conn := h.current
	h.mu.Unlock()
	if conn == nil {
		return
	}
	conn.SetStateHook(func(c *http.ClientConn) {
		if c.Err() != nil {
			closed()
		}
	})
	if conn.Err() == nil {
		<-ctx.Done()
	}
}

func (h *http2) hangUp() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, conn := range append(h.retired, h.current) {
		if conn != nil {
			_ = conn.Close()
		}
	}
	h.current, h.retired = nil, nil
}
