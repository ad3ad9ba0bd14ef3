package conns

import (
	"bufio"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type noWork struct{}

func (noWork) Idle() bool { return true }

// start serves handler, and returns the function that begins the stop.
func start(t *testing.T, handler http.HandlerFunc) (s *Server, beginStop func()) {
	timers, log, draining := DefaultTimers(), zap.NewNop(), make(chan struct{})
	timers.Poll, timers.Settle = time.Millisecond, 10*time.Millisecond
	l := serve.NewListener(serve.ListenConfig{Addr: serve.TestAddr, Log: log, Fail: func(err error) { t.Error(err) }, Timers: timers.Timers})
	if err := l.Open(); err != nil {
		t.Fatal(err)
	}
	s = NewServer(Config{
		Listener: l, Handler: handler, Context: t.Context(), Draining: draining, Streams: serve.NewStreams(t.Context(), timers.Timers),
		Log: log, Limits: &serve.LimitLog{Log: log}, UnencryptedHTTP2: true, IdleGrace: time.Hour, Timers: timers,
	})
	s.Serve()
	return s, func() { close(draining) }
}

func dial(t *testing.T, s *Server) net.Conn {
	c, err := net.Dial("tcp", s.config.Listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	_ = c.SetDeadline(time.Now().Add(testkit.Patience))
	return c
}

func drainLater(t *testing.T, s *Server, delay time.Duration) <-chan bool {
	drained := make(chan bool, 1)
	go func() { drained <- s.Drain(t.Context(), delay, noWork{}) }()
	return drained
}

const request = "GET / HTTP/1.1\r\nHost: test\r\n\r\n"

// http.Server.Shutdown would drop this request.
func TestAnIdleConnectionIsServedAfterTheListenerHasClosed(t *testing.T) {
	t.Parallel()
	s, beginStop := start(t, func(http.ResponseWriter, *http.Request) {})
	c := dial(t, s)
	ask := func() {
		_, _ = io.WriteString(c, request) // the read shows a failure
		resp, err := http.ReadResponse(bufio.NewReader(c), nil)
		if err != nil {
			t.Fatal(err)
		}
		_ = resp.Body.Close()
	}
	ask()
	beginStop()
	drained := drainLater(t, s, time.Second)
	testkit.Receive(t, s.config.Listener.Done())
	ask()
	if _ = c.Close(); !testkit.Receive(t, drained) || s.Len() != 0 {
		t.Errorf("the drain left %d connections", s.Len())
	}
}

func TestAnHTTP2ClientThatHasReadTheAdvisoryEndsTheDrain(t *testing.T) {
	t.Parallel()
	s, beginStop := start(t, func(http.ResponseWriter, *http.Request) {})
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	defer transport.CloseIdleConnections()
	resp, err := (&http.Client{Transport: transport}).Get("http://" + s.config.Listener.Addr().String())
	if err != nil || resp.ProtoMajor != 2 {
		t.Fatalf("got %v, %v", resp, err)
	}
	_ = resp.Body.Close()
	if beginStop(); !testkit.Receive(t, drainLater(t, s, time.Second)) { // it does not sit out the idle grace
		t.Error("the drain gave up")
	}
}

func TestAbortCountsOnlyTheConnectionsThatAreOwedAResponse(t *testing.T) {
	t.Parallel()
	entered := make(chan bool, 1)
	s, beginStop := start(t, func(_ http.ResponseWriter, r *http.Request) { entered <- true; <-r.Context().Done() })
	dial(t, s)
	_, _ = io.WriteString(dial(t, s), request)
	testkit.Receive(t, entered)
	beginStop()
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if s.Drain(ended, 0, noWork{}) {
		t.Error("the drain did not wait for the request")
	}
	if cut := s.Abort(ended, noWork{}); cut != 1 {
		t.Errorf("it counted %d of a silent connection and a busy one", cut)
	}
}

// Go 1.27's ServeTLS sets NextProtos only on a copy of its own.
func TestTLSOffersHTTP2(t *testing.T) {
	config, err := OfferHTTP2(&tls.Config{NextProtos: []string{"acme-tls/1"}})
	if err != nil || !slices.Equal(config.NextProtos, []string{"acme-tls/1", "h2", "http/1.1"}) {
		t.Errorf("got %+v, %v", config, err)
	}
}
