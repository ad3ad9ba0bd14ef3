package fxhttp_test

import (
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

var (
	overTLS    = mode{name: "h2", http2: true, secure: true}
	cleartext  = mode{name: "h2c", http2: true}
	http2Modes = []mode{overTLS, cleartext}
)

const (
	dataFrame, headersFrame, settingsFrame, pingFrame, goAwayFrame, windowFrame = 0, 1, 4, 6, 7, 8

	endStream, ack, endHeaders = 1, 1, 4
	anyStream                  = 1<<31 - 1
)

type frame struct {
	kind, flags byte
	stream      uint32
	payload     []byte
}

// framer is an HTTP/2 client that does only what it is told.
type framer struct {
	net.Conn
	t *testing.T
}

func dialTCP(t *testing.T, addr net.Addr) *net.TCPConn {
	t.Helper()
	c, err := net.DialTCP("tcp", nil, addr.(*net.TCPAddr))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	_ = c.SetDeadline(time.Now().Add(testkit.Patience))
	return c
}

func clientTLS(protocols ...string) *tls.Config {
	_, roots := certificate()
	return &tls.Config{RootCAs: roots, ServerName: "127.0.0.1", NextProtos: protocols}
}

// dialHTTP2 opens windows so wide that only TCP holds the server back.
func (s *service) dialHTTP2() *framer {
	s.t.Helper()
	f := &framer{s.connect(), s.t}
	if s.mode.secure {
		f.Conn = tls.Client(f.Conn, clientTLS("h2"))
	}
	if _, err := io.WriteString(f, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"); err != nil {
		s.t.Fatal(err)
	}
	f.send(frame{kind: settingsFrame, payload: []byte{0, 4, 1, 0, 0, 0}})
	f.send(frame{kind: windowFrame, payload: []byte{1, 0, 0, 0}})
	f.await(settingsFrame)
	return f
}

func (f *framer) send(fr frame) {
	f.t.Helper()
	header := binary.BigEndian.AppendUint32([]byte{0, 0, byte(len(fr.payload)), fr.kind, fr.flags}, fr.stream)
	if _, err := f.Write(append(header, fr.payload...)); err != nil {
		f.t.Fatal(err)
	}
}

// get asks for "/", in HPACK's static table.
func (f *framer) get(stream uint32) *framer {
	f.t.Helper()
	f.send(frame{headersFrame, endStream | endHeaders, stream, []byte{0x82, 0x86, 0x84, 0x01, 1, 'x'}})
	return f
}

func (f *framer) next() (frame, error) {
	var h [9]byte
	if _, err := io.ReadFull(f, h[:]); err != nil {
		return frame{}, err
	}
	fr := frame{h[3], h[4], binary.BigEndian.Uint32(h[5:]), make([]byte, binary.BigEndian.Uint32(h[:])>>8)}
	_, err := io.ReadFull(f, fr.payload)
	return fr, err
}

// await returns the next frame of a kind. It passes over any other but GOAWAY.
func (f *framer) await(kind byte) frame {
	f.t.Helper()
	for {
		fr, err := f.next()
		if err == nil && fr.kind == kind {
			return fr
		}
		if err != nil || fr.kind == goAwayFrame {
			f.t.Fatalf("got %+v (error: %v) while waiting for a frame of type %d", fr, err, kind)
		}
	}
}

func (f *framer) wantHello() {
	f.t.Helper()
	wantText(f.t, string(f.await(dataFrame).payload), "hello")
}

func (f *framer) wantGoAway(lastStream, code uint32) {
	f.t.Helper()
	p := f.await(goAwayFrame).payload
	if last, got := binary.BigEndian.Uint32(p), binary.BigEndian.Uint32(p[4:]); last != lastStream || got != code {
		f.t.Errorf("the GOAWAY has last stream %d and code %d, want %d and %d", last, got, lastStream, code)
	}
}

func TestStreamsThatCrossTheAdvisoryAreServed(t *testing.T) {
	each(t, http2Modes, func(t *testing.T, m mode) {
		s := start(t, m, waits(0, forever), delay(soon), handle("/", hello))
		c := s.dialHTTP2()
		c.get(1).wantHello()
		stopped := s.beginStop()
		c.wantGoAway(anyStream, 0)
		c.get(3).wantHello()
		testkit.Receive(t, s.ListenerClosed())
		c.get(5).wantHello()
		_ = c.Close()
		s.wantClean(stopped)
	})
}

func TestANewConnectionIsNotAdvisedAlongWithItsSettings(t *testing.T) {
	each(t, http2Modes, func(t *testing.T, m mode) {
		s := start(t, m, nil, delay(0), handle("/", hello))
		began := time.Now()
		c := s.dialHTTP2()
		stopped := s.beginStop()
		if c.wantGoAway(anyStream, 0); time.Since(began) < 400*time.Millisecond {
			t.Error("the client had no time for its first request")
		}
		_ = c.Close()
		s.wantClean(stopped)
	})
}

func TestTheFinalGoAwayFollowsTheGrace(t *testing.T) {
	each(t, http2Modes, inVirtualTime(func(t *testing.T, m mode) {
		s := start(t, m, nil, handle("/", hello))
		c := s.dialHTTP2()
		c.get(1).wantHello()
		stopped := s.beginStop()
		c.wantGoAway(anyStream, 0)
		c.wantGoAway(1, 0)
		s.wantClean(stopped) // though the client never closes
	}))
}

func TestAClientThatHasReadTheAdvisoryIsNotWaitedFor(t *testing.T) {
	each(t, http2Modes, func(t *testing.T, m mode) {
		s := start(t, m, waits(0, forever), delay(soon), handle("/", hello))
		s.get("/").want(t, 200, "hello") // Go's client keeps an idle connection after a GOAWAY
		s.wantClean(s.beginStop())
	})
}

func TestHTTP2WithoutTLSIsOffByDefault(t *testing.T) {
	t.Parallel()
	s := start(t, http1, nil, handle("/", hello))
	if got := read(cleartext.client(t).Get(s.url("/"))); got.err == nil {
		t.Errorf("got %+v", got)
	}
}

func TestHTTP1SharesAPortWithHTTP2(t *testing.T) {
	t.Parallel()
	s := start(t, cleartext, nil, handle("/", hello))
	// The first is shorter than HTTP/2's preface, and the second begins like it.
	s.dial().write("GET / HTTP/1.0\r\n\r\n").reply().want(t, 200, "hello")
	s.dial().write("P").send("UT /").reply().want(t, 200, "hello")
}

func TestASilentClientIsDroppedAtTheHeaderTimeout(t *testing.T) {
	each(t, http2Modes, func(t *testing.T, m mode) {
		s := start(t, m, func(o *fxhttp.Options) { o.ReadHeaderTimeout, o.ReadTimeout = soon, -1 })
		if _, err := io.ReadAll(dialTCP(t, s.Addr())); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Error("the connection is still open")
		}
	})
}

// large is a response that is small enough for the kernel to hold, so that its handler returns at once.
var large = strings.Repeat("0123456789", 150_000)

func sendLarge(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, large) }

// slowly paces a reader at about 500 KB/s.
func slowly(bytes int) { time.Sleep(time.Duration(bytes) * 2 * time.Microsecond) }

func TestASlowHTTP2DownloadIsWhole(t *testing.T) {
	each(t, http2Modes, func(t *testing.T, m mode) {
		for name, before := range map[string]bool{"asked before the stop": true, "asked during it": false} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				s := start(t, m, waits(0, soon), delay(enough/2), handle("/", sendLarge))
				c := s.dialHTTP2()
				if before {
					c.get(1).await(headersFrame)
				}
				stopped := s.beginStop()
				if !before {
					c.get(1)
				}
				for got := 0; got < len(large); {
					fr, err := c.next()
					if err != nil {
						t.Fatalf("%d of %d bytes arrived: %v", got, len(large), err)
					}
					if n := len(fr.payload); fr.kind == dataFrame && n > 0 {
						got += n
						slowly(n)
						// On a loaded machine the server may rightly have closed, with everything delivered.
						_, _ = c.Write(binary.BigEndian.AppendUint32([]byte{0, 0, 4, windowFrame, 0, 0, 0, 0, 0}, uint32(n)))
					}
				}
				s.wantClean(stopped)
			})
		}
	})
}
