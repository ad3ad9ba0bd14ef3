package fxhttp_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// sendfileListener reports what its connections are asked to send from.
type sendfileListener struct {
	net.Listener
	sources chan io.Reader
}

type sendfileSpy struct {
	*net.TCPConn
	sources chan io.Reader
}

func (l sendfileListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return sendfileSpy{c.(*net.TCPConn), l.sources}, nil
}

func (c sendfileSpy) ReadFrom(src io.Reader) (int64, error) {
	if len(c.sources) == 0 {
		c.sources <- src
	}
	return c.TCPConn.ReadFrom(src)
}

func TestAFileReachesTheSocketAsAFile(t *testing.T) {
	each(t, []mode{http1, {name: "beside h2c"}}, func(t *testing.T, m mode) {
		path, l := filepath.Join(t.TempDir(), "large"), sendfileListener{listen(t), make(chan io.Reader, 1)}
		if err := os.WriteFile(path, []byte(large), 0o600); err != nil {
			t.Fatal(err)
		}
		s := start(t, m, func(o *fxhttp.Options) { o.Listener, o.UnencryptedHTTP2 = l, m != http1 },
			handle("/", func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, path) }))
		s.get("/").want(t, 200, large)
		if src := testkit.Receive(t, l.sources).(*io.LimitedReader).R; src.(*os.File).Name() != path {
			t.Errorf("the socket was given %v", src)
		}
	})
}

func TestAUnixSocketIsServedAndDrained(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("", "") // a socket's path must be short
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	l, err := net.Listen("unix", filepath.Join(dir, "s"))
	if err != nil {
		t.Fatal(err)
	}
	s := start(t, cleartext, func(o *fxhttp.Options) { waits(0, forever)(o); o.Listener = l }, delay(soon), handle("/", hello))
	s.client.Transport.(*http.Transport).DialContext = func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", l.Addr().String())
	}
	read(s.client.Get("http://service/")).want(t, 200, "hello")
	s.wantClean(s.beginStop())
}
