package fxhttp_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxhttp/internal/conns"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// hijacking greets its client, and then gives the connection to use.
func hijacking(use func(net.Conn, *bufio.ReadWriter)) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		c, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return // the server has answered
		}
		_, _ = io.WriteString(c, "hi\n")
		use(c, buffered)
	}
}

const leftOpen = "a hijacked connection is still open though its client has hung up"

func halfClosed(d time.Duration) fx.Option { return timers(func(t *conns.Timers) { t.HalfClosed = d }) }

func (c *socket) wantLine(want string) *socket {
	c.t.Helper()
	if got, err := c.r.ReadString('\n'); got != want+"\n" {
		c.t.Fatalf("read %q (error: %v), want %q", got, err, want)
	}
	return c
}

func (c *socket) closeWrite() {
	c.t.Helper()
	if err := c.Conn.(interface{ CloseWrite() error }).CloseWrite(); err != nil {
		c.t.Fatal(err)
	}
}

func TestAHijackedConnectionThatIsNeverClosedFreesItsSlotWhenItsClientLeaves(t *testing.T) {
	each(t, http1Modes, func(t *testing.T, m mode) {
		for name, tc := range map[string]struct {
			use    func(net.Conn, *bufio.ReadWriter)
			unread bool
		}{
			"reads to EOF":            {use: func(c net.Conn, _ *bufio.ReadWriter) { _, _ = io.Copy(io.Discard, c) }},
			"reads its buffer to EOF": {use: func(_ net.Conn, b *bufio.ReadWriter) { _, _ = io.Copy(io.Discard, b) }},
			"reads in the background": {use: func(c net.Conn, _ *bufio.ReadWriter) { go func() { _, _ = io.Copy(io.Discard, c) }() }},
			"returns at a goodbye":    {use: func(_ net.Conn, b *bufio.ReadWriter) { _, _ = b.ReadString('\n') }, unread: true},
			"never reads":             {use: func(net.Conn, *bufio.ReadWriter) {}, unread: true},
		} {
			t.Run(name, func(t *testing.T) {
				if t.Parallel(); tc.unread && runtime.GOOS != "linux" {
					t.Skip("only Linux tells of a hang-up that nobody has read")
				}
				s := start(t, m, func(o *fxhttp.Options) { o.MaxStreams = 1 }, delay(0), halfClosed(soon), handle("/", hijacking(tc.use)))
				for range 3 {
					_ = s.dial().send("GET /").wantLine("hi").write("bye\n").Close()
					s.awaitRest()
				}
				s.wantClean(s.beginStop())
				if records := s.logs.FilterMessageSnippet(leftOpen).All(); len(records) != 1 {
					t.Errorf("logged %v", records)
				}
			})
		}
	})
}

func TestAHijackedConnectionThatIsNeverClosedIsLeftToTheApp(t *testing.T) {
	each(t, http1Modes, func(t *testing.T, m mode) {
		kept := make(chan net.Conn, 1)
		s := start(t, m, nil, halfClosed(soon), handle("/", hijacking(func(c net.Conn, _ *bufio.ReadWriter) { _, _ = io.Copy(io.Discard, c); kept <- c })))
		c := s.dial().send("GET /").wantLine("hi")
		c.closeWrite()
		testkit.Until(t, "the server has let it go", func() bool { return s.Connections() == 0 })
		theirs := testkit.Receive(t, kept)
		_, _ = io.WriteString(theirs, "late\n")
		_ = theirs.Close()
		c.wantLine("late").wantClosed()
	})
}

func TestAHijackedConnectionMayBeClosedThroughItsOriginal(t *testing.T) {
	needKernelQueues(t)
	each(t, http1Modes, func(t *testing.T, m mode) {
		s := start(t, m, nil, delay(0), handle("/", hijacking(func(c net.Conn, _ *bufio.ReadWriter) {
			original := c.(interface{ NetConn() net.Conn }).NetConn()
			go func() { _, _ = io.Copy(io.Discard, original); _ = original.Close() }()
		})))
		c := s.dial().send("GET /").wantLine("hi")
		c.closeWrite()
		c.wantClosed()
		testkit.Until(t, "the server has let it go", func() bool { return s.Connections() == 0 })
		s.wantClean(s.beginStop())
		if records := s.logs.FilterMessageSnippet(leftOpen).All(); len(records) > 0 {
			t.Errorf("logged %v", records)
		}
	})
}

func TestAHalfClosedConnectionCanStillBeAnswered(t *testing.T) {
	each(t, http1Modes, func(t *testing.T, m mode) {
		answer := make(chan func(), 1)
		s := start(t, m, nil, handle("/", hijacking(func(c net.Conn, b *bufio.ReadWriter) {
			question, _ := io.ReadAll(b)
			answer <- func() { _, _ = fmt.Fprintf(b, "%s!\n", question); _, _ = b.Flush(), c.Close() }
		})))
		c := s.dial().write("GET / HTTP/1.1\r\nHost: test\r\n\r\nearly, ").wantLine("hi").write("late")
		c.closeWrite()
		send := testkit.Receive(t, answer)
		s.awaitRest()
		send()
		c.wantLine("early, late!").wantClosed()
	})
}

func TestAStopWaitsForASilentHalfClosedTunnel(t *testing.T) {
	each(t, http1Modes, func(t *testing.T, m mode) {
		// Each returns all that the app keeps of the connection.
		ways := map[string]func(net.Conn, *bufio.ReadWriter) io.Writer{
			"/wrapper":  func(c net.Conn, _ *bufio.ReadWriter) io.Writer { return c },
			"/buffer":   func(_ net.Conn, b *bufio.ReadWriter) io.Writer { return b.Writer },
			"/original": func(c net.Conn, _ *bufio.ReadWriter) io.Writer { return c.(interface{ NetConn() net.Conn }).NetConn() },
		}
		kept := make(chan io.Writer, 1)
		s := start(t, m, func(o *fxhttp.Options) { o.WriteStallTimeout, o.StreamGrace = soon, forever }, delay(0), halfClosed(forever),
			handle("/", func(w http.ResponseWriter, r *http.Request) {
				hijacking(func(c net.Conn, b *bufio.ReadWriter) {
					_, _ = io.Copy(io.Discard, c)
					kept <- ways[r.URL.Path](c, b)
				})(w, r)
			}))
		tunnels := map[*socket]io.Writer{}
		for path := range ways {
			c := s.dial().send("GET " + path).wantLine("hi")
			c.closeWrite()
			tunnels[c] = testkit.Receive(t, kept)
		}
		s.awaitRest()
		hurry := s.beginStopUntilHurried()
		testkit.Receive(t, s.ListenerClosed())

		for c, w := range tunnels {
			_, _ = io.WriteString(w, "answer\n")
			if b, ok := w.(*bufio.Writer); ok {
				_ = b.Flush()
			}
			c.wantLine("answer")
		}
		if report, ended := s.seq.Report(); ended {
			t.Errorf("the stop did not wait: %+v", report)
		}
		hurry()
		if report, _ := s.seq.Report(); !strings.Contains(fmt.Sprint(report.Err), "still sending or receiving were closed") {
			t.Errorf("tunnels were cut, and the report says %v", report.Err)
		}
	})
}

func TestAHijackedConnectionKeepsItsSlotWhileItsClientStays(t *testing.T) {
	each(t, http1Modes, func(t *testing.T, m mode) {
		s := start(t, m, func(o *fxhttp.Options) { o.MaxStreams, o.WriteStallTimeout = 1, soon },
			handle("/", hijacking(func(c net.Conn, _ *bufio.ReadWriter) {
				go func() {
					defer c.Close()
					_ = c.SetReadDeadline(time.Now().Add(soon)) // a read that times out is no hang-up
					_, _ = c.Read(make([]byte, 1))
					_ = c.SetReadDeadline(time.Now().Add(forever))
					_, _ = io.WriteString(c, "still here\n")
					_, _ = io.Copy(c, c)
				}()
			})))
		c := s.dial().send("GET /").wantLine("hi").wantLine("still here")
		for range 3 {
			c.write("ping\n").wantLine("ping")
			s.get("/").want(t, 503, overloadedBody)
		}
		_ = c.Close()
	})
}
