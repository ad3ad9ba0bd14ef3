package fxhttp_test

import (
	"bufio"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func withTLSListener(t *testing.T, config *tls.Config) func(*fxhttp.Options) {
	return func(o *fxhttp.Options) {
		cert, _ := certificate()
		config.Certificates, config.NextProtos = []tls.Certificate{cert}, []string{"h2", "http/1.1"}
		o.TLSConfig, o.Listener = nil, tls.NewListener(listen(t), config)
	}
}

func TestAPipelinedRequestDoesNotCutTheResponseBeforeIt(t *testing.T) {
	const supplied = "a supplied TLS listener"
	each(t, []mode{http1, {name: "tls", secure: true}, {name: supplied, secure: true}}, func(t *testing.T, m mode) {
		var configure func(*fxhttp.Options)
		if m.name == supplied {
			configure = withTLSListener(t, new(tls.Config))
		}
		s := start(t, m, configure, delay(forever), handle("/", sendLarge))
		defer s.beginStopUntilHurried()()
		c := s.dial().send("GET /")
		resp, err := http.ReadResponse(c.r, nil)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		s.awaitRest()
		c.send("GET /")
		for got := int64(0); err == nil; {
			var n int64
			n, err = io.CopyN(io.Discard, resp.Body, 64<<10)
			if got += n; err != nil && (!errors.Is(err, io.EOF) || got != int64(len(large))) {
				t.Fatalf("%d of %d bytes arrived: %v", got, len(large), err)
			}
			slowly(int(n) / 4)
		}
	})
}

func needKernelQueues(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux tells what a client has yet to receive")
	}
}

func TestAResponseThatIsNeverReceivedFailsTheStop(t *testing.T) {
	needKernelQueues(t)
	each(t, []mode{http1, {name: "tls", secure: true}, cleartext, overTLS}, func(t *testing.T, m mode) {
		s := start(t, m, nil, budget(fxdrain.Options{Timeout: 12 * time.Second, Reserve: 10 * time.Second}), handle("/", sendLarge))
		if m.http2 {
			s.dialHTTP2().get(1).await(headersFrame)
		} else if _, err := s.dial().send("GET /").r.Peek(1); err != nil {
			t.Fatal(err)
		}
		s.awaitRest()
		wantText(t, testkit.Receive(t, s.beginStop()), "still sending or receiving were closed (1)")
	})
}

func TestAnEarlierStreamDoesNotExcuseCuttingAResponse(t *testing.T) {
	needKernelQueues(t)
	each(t, []mode{http1, cleartext}, func(t *testing.T, m mode) {
		var polled atomic.Bool
		pollFirst := use(func(next http.Handler) http.Handler { // the framer asks only for "/"
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if !polled.Swap(true) {
					r.URL.Path = "/poll"
					next.ServeHTTP(httptest.NewRecorder(), r) // an attempt that is retried must not count twice
				}
				next.ServeHTTP(w, r)
			})
		})
		s := start(t, m, nil, pollFirst, budget(fxdrain.Options{Timeout: 12 * time.Second, Reserve: 10 * time.Second}),
			stream("/poll", hello), handle("/", sendLarge))
		if m.http2 {
			f := s.dialHTTP2().get(1)
			f.wantHello()
			f.get(3).await(headersFrame)
		} else {
			c := s.dial()
			c.send("GET /").reply().want(t, 200, "hello")
			if _, err := c.send("GET /").r.Peek(1); err != nil {
				t.Fatal(err)
			}
		}
		s.awaitRest()
		wantText(t, testkit.Receive(t, s.beginStop()), "still sending or receiving were closed (1)")
	})
}

func TestAStreamPipelinedBehindAResponseDoesNotExcuseCuttingIt(t *testing.T) {
	needKernelQueues(t)
	t.Parallel()
	polled := make(chan struct{}, 1)
	s := start(t, http1, nil, budget(fxdrain.Options{Timeout: 12 * time.Second, Reserve: 5 * time.Second}),
		handle("/", sendLarge), stream("/poll", func(http.ResponseWriter, *http.Request) { polled <- struct{}{} }))
	s.dial().send("GET /").send("GET /poll")
	testkit.Receive(t, polled)
	s.awaitRest()
	wantText(t, testkit.Receive(t, s.beginStop()), "still sending or receiving were closed (1)")
}

func TestAStreamThatIsNeverReceivedDoesNotFailTheStop(t *testing.T) {
	needKernelQueues(t)
	t.Parallel()
	s := start(t, http1, nil, delay(0), handle("/hello", hello), stream("/", sendLarge))
	fresh, used := s.dial(), s.dial()
	used.send("GET /hello").reply().want(t, 200, "hello")
	fresh.send("GET /")
	used.send("GET /")
	for _, r := range []*bufio.Reader{fresh.r, used.r} {
		if _, err := r.Peek(1); err != nil {
			t.Fatal(err)
		}
	}
	s.awaitRest()
	s.wantClean(s.beginStop())
}

func TestAStreamPipelinedBehindAResponseThatWasReadDoesNotFailTheStop(t *testing.T) {
	needKernelQueues(t)
	t.Parallel()
	began := make(chan bool, 1)
	s := start(t, http1, nil, budget(fxdrain.Options{Timeout: testkit.Patience, Reserve: 10 * time.Second}), handle("/", sendLarge),
		stream("/feed", func(w http.ResponseWriter, r *http.Request) { began <- true; sendLarge(w, r) }))
	c := s.dial().send("GET /").send("GET /feed")
	testkit.Receive(t, began)
	c.reply().want(t, 200, large)
	s.awaitRest()
	s.wantClean(s.beginStop())
}

func TestAClientThatPipelinesAndNeverReadsIsDropped(t *testing.T) {
	t.Parallel()
	s := start(t, http1, func(o *fxhttp.Options) { o.WriteStallTimeout = 10 * soon }, delay(0),
		handle("/", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, large[:1500]) }))
	c := s.dial()
	go func() { _, _ = io.WriteString(c, strings.Repeat("GET / HTTP/1.1\r\nHost: test\r\n\r\n", 10_000)) }()
	s.awaitLimit("HTTP_WRITE_STALL_TIMEOUT")
	s.wantClean(s.beginStop())
}
