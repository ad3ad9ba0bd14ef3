package fxhttp_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"mime/multipart"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/http/httputil"
	"net/textproto"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// scenario is a handler and a request, on which net/http and fxhttp must agree.
// What the handler prints to saw must agree too.
type scenario struct {
	name    string
	path    string // default "/"
	request func(r *http.Request)
	handler func(w http.ResponseWriter, r *http.Request, saw io.Writer)
}

func withBody(text string, sized bool, more ...func(*http.Request)) func(*http.Request) {
	return func(r *http.Request) {
		r.Method, r.Body, r.ContentLength = http.MethodPost, io.NopCloser(strings.NewReader(text)), -1
		if sized {
			r.ContentLength = int64(len(text))
		}
		for _, f := range more {
			f(r)
		}
	}
}

func withHeader(name, value string) func(*http.Request) {
	return func(r *http.Request) { r.Header.Set(name, value) }
}

func head(r *http.Request) { r.Method = http.MethodHead }

func scenarios(t *testing.T) []scenario {
	type (
		W = http.ResponseWriter
		R = *http.Request
		S = io.Writer
	)
	big := strings.Repeat("0123456789", 10_000)
	file := filepath.Join(t.TempDir(), "file.txt")
	if err := os.WriteFile(file, []byte(big), 0o600); err != nil {
		t.Fatal(err)
	}
	write := func(w W, saw S, text string) {
		n, err := w.Write([]byte(text))
		fmt.Fprintln(saw, n, err)
	}
	html := func(w W, _ R, saw S) { write(w, saw, "<html>hi</html>") }
	echo := func(w W, r R, saw S) {
		body, err := io.ReadAll(r.Body)
		fmt.Fprintln(saw, r.ContentLength, r.TransferEncoding, r.Trailer, err, r.Body.Close())
		write(w, saw, string(body))
	}
	serveFile := func(w W, r R, _ S) { http.ServeFile(w, r, file) }

	upstream := httptest.NewServer(http.HandlerFunc(func(w W, r R) {
		w.Header().Set("Trailer", "Sum")
		w.WriteHeader(http.StatusEarlyHints)
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body)
		w.Header().Set("Sum", "42")
	}))
	t.Cleanup(upstream.Close)
	target, _ := url.Parse(upstream.URL)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = upstream.Client().Transport

	var form bytes.Buffer
	parts := multipart.NewWriter(&form)
	part, _ := parts.CreateFormFile("upload", "upload.txt")
	_, _ = io.WriteString(part, big)
	_ = parts.Close()

	return []scenario{
		{name: "nothing", handler: func(W, R, S) {}},
		{name: "sniffed type", handler: html},
		{name: "HEAD", request: head, handler: html},
		{name: "client closes", request: func(r R) { r.Close = true }, handler: html},
		{name: "headers alone", handler: func(w W, _ R, _ S) { w.Header().Add("A", "1"); w.Header().Add("A", "2") }},
		{name: "status alone", handler: func(w W, _ R, _ S) { w.WriteHeader(http.StatusAccepted) }},
		{name: "two statuses", handler: func(w W, _ R, _ S) { w.WriteHeader(201); w.WriteHeader(500); w.WriteHeader(103) }},
		{name: "status after body", handler: func(w W, r R, saw S) { html(w, r, saw); w.WriteHeader(500) }},
		{name: "suppressed headers", handler: func(w W, r R, saw S) {
			w.Header()["Date"], w.Header()["Content-Type"], w.Header()["odd-Case"] = nil, nil, []string{"x"}
			html(w, r, saw)
		}},
		{name: "header after status", handler: func(w W, r R, saw S) {
			h := w.Header()
			h.Set("Early", "1")
			w.WriteHeader(http.StatusCreated)
			h.Set("Late", "1")
			h.Del("Early")
			html(w, r, saw)
		}},
		{name: "first header after status", handler: func(w W, _ R, _ S) { w.WriteHeader(201); w.Header().Set("Late", "1") }},
		{name: "body with 204", handler: func(w W, r R, saw S) { w.WriteHeader(204); html(w, r, saw) }},
		{name: "empty write", handler: func(w W, _ R, saw S) { write(w, saw, ""); w.WriteHeader(500) }},
		{name: "large body", handler: func(w W, _ R, saw S) { write(w, saw, big) }},
		{name: "large string", handler: func(w W, _ R, saw S) { n, err := io.WriteString(w, big); fmt.Fprint(saw, n, err) }},
		{name: "short body", handler: func(w W, r R, saw S) { w.Header().Set("Content-Length", "99"); html(w, r, saw) }},
		{name: "handler closes", handler: func(w W, _ R, _ S) { w.Header().Set("Connection", "close") }},
		{name: "flush", handler: func(w W, r R, saw S) { w.(http.Flusher).Flush(); html(w, r, saw) }},
		{name: "trailers", handler: func(w W, r R, saw S) {
			h := w.Header()
			h.Set("Trailer", "sum, Unset")
			html(w, r, saw)
			h.Set("Sum", "1")
			h.Set(http.TrailerPrefix+"Extra", "2")
			h.Set("Undeclared", "3")
		}},
		{name: "undeclared trailer alone", handler: func(w W, _ R, _ S) {
			w.(http.Flusher).Flush()
			w.Header().Set(http.TrailerPrefix+"Extra", "2")
		}},
		{name: "1xx", handler: func(w W, r R, saw S) {
			w.Header().Set("Link", "</a.css>")
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Del("Link")
			w.WriteHeader(http.StatusProcessing)
			html(w, r, saw)
		}},
		{name: "post", request: withBody(big, true), handler: echo},
		{name: "chunked post", request: withBody(big, false), handler: echo},
		{name: "request trailers", request: withBody("x", false, func(r R) { r.Trailer = http.Header{"Sum": {"1"}} }), handler: echo},
		{name: "unread body", request: withBody("x", true), handler: html},
		{name: "100-continue", request: withBody("x", true, withHeader("Expect", "100-continue")), handler: echo},
		{name: "100-continue refused", request: withBody("x", true, withHeader("Expect", "100-continue")),
			handler: func(w W, _ R, _ S) { w.WriteHeader(http.StatusUnauthorized) }},
		{name: "read after close", request: withBody("x", true), handler: func(_ W, r R, saw S) {
			_ = r.Body.Close()
			_, err := r.Body.Read(make([]byte, 1))
			fmt.Fprint(saw, err)
		}},
		{name: "full duplex", request: withBody(big, false), handler: func(w W, r R, saw S) {
			rc := http.NewResponseController(w)
			fmt.Fprint(saw, rc.EnableFullDuplex(), rc.Flush())
			echo(w, r, saw)
		}},
		{name: "uploads are removed", request: withBody(form.String(), true, withHeader("Content-Type", parts.FormDataContentType())),
			handler: func(w W, r R, saw S) {
				fmt.Fprint(saw, r.ParseMultipartForm(1))
				upload, _, _ := r.FormFile("upload")
				defer upload.Close()
				saw.(*witness).temporary = upload.(*os.File).Name()
				w.WriteHeader(http.StatusCreated)
			}},
		{name: "file", handler: serveFile},
		{name: "file HEAD", request: head, handler: serveFile},
		{name: "file range", request: withHeader("Range", "bytes=1005-90000"), handler: serveFile},
		{name: "file unchanged", request: withHeader("If-Modified-Since", "Fri, 01 Jan 2100 00:00:00 GMT"), handler: serveFile},
		{name: "copy", handler: func(w W, _ R, saw S) { n, err := io.Copy(w, unsized(big)); fmt.Fprint(saw, n, err) }},
		{name: "abort", handler: func(W, R, S) { panic(http.ErrAbortHandler) }},
		{name: "abort halfway", handler: func(w W, r R, saw S) {
			html(w, r, saw)
			w.(http.Flusher).Flush()
			panic(http.ErrAbortHandler)
		}},
		{name: "invalid status", handler: func(w W, _ R, saw S) {
			defer func() { fmt.Fprint(saw, recover()) }()
			w.WriteHeader(0)
		}},
		{name: "interfaces", handler: func(w W, _ R, saw S) {
			_, flusher := w.(http.Flusher)
			_, hijacker := w.(http.Hijacker)
			_, pusher := w.(http.Pusher)
			_, readerFrom := w.(io.ReaderFrom)
			_, stringWriter := w.(io.StringWriter)
			_, notifier := w.(interface{ CloseNotify() <-chan bool })
			fmt.Fprint(saw, flusher, hijacker, pusher, readerFrom, stringWriter, notifier)
			if pusher {
				fmt.Fprint(saw, w.(http.Pusher).Push("/a.css", nil))
			}
		}},
		{name: "request", path: "/a%2Fb?c=d;e", handler: func(_ W, r R, saw S) {
			ctx := r.Context()
			fmt.Fprint(saw, r.Proto, r.RequestURI, r.URL, r.Header, r.TLS != nil, r.Body == http.NoBody, r.RemoteAddr != "",
				ctx.Err(), ctx.Value(http.ServerContextKey) != nil, ctx.Value(http.LocalAddrContextKey) != nil)
			saw.(*witness).ctx = ctx
		}},
		{name: "write deadline", handler: func(w W, _ R, saw S) {
			rc := http.NewResponseController(w)
			fmt.Fprint(saw, rc.SetReadDeadline(time.Now().Add(time.Hour)), rc.SetWriteDeadline(time.Unix(1, 0)))
			_, err := io.WriteString(w, big)
			fmt.Fprint(saw, err != nil)
		}},
		{name: "hijack", handler: func(w W, _ R, saw S) {
			conn, buf, err := http.NewResponseController(w).Hijack()
			if fmt.Fprint(saw, errors.Is(err, http.ErrNotSupported)); err == nil {
				write(w, saw, "lost")
				go func() { // after the handler, as a WebSocket's pumps are
					_, _ = buf.WriteString("HTTP/1.1 299 Raw\r\nConnection: close\r\n\r\nraw")
					_, _, _ = buf.Flush(), conn.(interface{ CloseWrite() error }).CloseWrite(), conn.Close()
				}()
			}
		}},
		{name: "unclean path", path: "/orders/7//a/../b", handler: func(_ W, r R, saw S) { fmt.Fprint(saw, r.URL.Path) }},
		// With a sized body net/http races with itself: its server may close the body before its client has read the EOF.
		{name: "reverse proxy", request: withBody(big, false), handler: func(w W, r R, _ S) { proxy.ServeHTTP(w, r) }},
	}
}

// witness holds what one call of a handler saw.
type witness struct {
	bytes.Buffer
	temporary string          // a file that must be removed after the request
	ctx       context.Context // a context that must end after the request
}

func TestHandlersWorkAsUnderNetHTTP(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		all := scenarios(t)
		witnesses := make(chan *witness, 1)
		handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			saw := new(witness)
			defer func() { witnesses <- saw }()
			for _, sc := range all {
				if sc.name == r.Header.Get("Scenario") {
					sc.handler(w, r, saw)
				}
			}
		})
		wantRemoved := func(upload string) {
			testkit.Until(t, "the upload is removed", func() bool { _, err := os.Stat(upload); return err != nil })
		}
		bare := serveBare(t, m, handler)
		ours := map[string]*service{
			"alone":      start(t, m, nil, handle("/", handler)),
			"among many": start(t, m, nil, handle("/", handler), handle("GET /other", hello)),
			"stream":     start(t, m, nil, route(fxhttp.Route{Pattern: "/", Handler: handler, Stream: true})),
		}
		for _, sc := range all {
			want := observe(t, m, bare, sc, witnesses, func(upload string) { _ = os.Remove(upload) }) // Go 1.27 leaves it, on HTTP/2
			for name, s := range ours {
				if got := observe(t, m, s.Addr(), sc, witnesses, wantRemoved); got != want {
					t.Errorf("%s, as a route %s:\n net/http: %s\n   fxhttp: %s", sc.name, name, want, got)
				}
			}
		}
		for _, s := range ours {
			s.wantNoErrorLogged()
		}
	})
}

func serveBare(t *testing.T, m mode, h http.Handler) net.Addr {
	if m.middleware {
		h = wrapWriter(h)
	}
	s := httptest.NewUnstartedServer(h)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	if cert, _ := certificate(); m.secure {
		s.TLS, s.EnableHTTP2 = &tls.Config{Certificates: []tls.Certificate{cert}}, m.http2
		s.StartTLS()
	} else {
		s.Config.Protocols = new(http.Protocols)
		s.Config.Protocols.SetHTTP1(true)
		s.Config.Protocols.SetUnencryptedHTTP2(true)
		s.Start()
	}
	t.Cleanup(s.Close)
	return s.Listener.Addr()
}

// observe describes one request as its client and its handler saw it.
func observe(t *testing.T, m mode, addr net.Addr, sc scenario, witnesses <-chan *witness, afterUpload func(file string)) string {
	var early []string
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(code int, h textproto.MIMEHeader) error {
		early = append(early, fmt.Sprint(code, h))
		return nil
	}})
	r, _ := http.NewRequestWithContext(ctx, http.MethodGet, m.url(addr)+sc.path, nil)
	if r.Header.Set("Scenario", sc.name); sc.request != nil {
		sc.request(r)
	}
	client := m.client(t)
	defer client.CloseIdleConnections()
	got := read(client.Do(r))
	if got.header["Date"] != nil {
		got.header.Set("Date", "set")
	}
	saw := testkit.Receive(t, witnesses)
	if saw.ctx != nil {
		testkit.Receive(t, saw.ctx.Done())
	}
	if saw.temporary != "" {
		afterUpload(saw.temporary)
	}
	if sc.name == "interfaces" && m.middleware {
		saw.Reset() // the middleware's writer has fewer than ours
	}
	return fmt.Sprintf("%v %d %v close=%t failed=%t body=%.40q %x trailer=%v saw=%q",
		early, got.status, got.header, got.close, got.err != nil, got.body, sha256.Sum256([]byte(got.body)), got.trailer, saw)
}

func TestUndeclaredRequestTrailersArrive(t *testing.T) {
	each(t, http1Modes, func(t *testing.T, m mode) {
		s := start(t, m, nil, handle("/", func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			fmt.Fprint(w, r.Trailer)
		}))
		s.dial().send("POST /", "Transfer-Encoding: chunked").write("1\r\nx\r\n0\r\nSum: 1\r\n\r\n").reply().want(t, 200, "Sum:[1]")
	})
}

func TestResponsesAreNotBuffered(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		gone := make(chan error, 1)
		s := start(t, m, nil, handle("/", func(w http.ResponseWriter, r *http.Request) {
			hello(w, r)
			w.(http.Flusher).Flush()
			<-w.(interface{ CloseNotify() <-chan bool }).CloseNotify()
			gone <- r.Context().Err()
		}))
		resp, err := s.client.Get(s.url("/"))
		if err != nil {
			t.Fatal(err)
		}
		if _, err := io.ReadFull(resp.Body, make([]byte, len("hello"))); err != nil {
			t.Error(err)
		}
		_ = resp.Body.Close()
		if err := testkit.Receive(t, gone); !errors.Is(err, context.Canceled) {
			t.Errorf("after the client left, the context says %v", err)
		}
	})
}
