package httpcompat

import (
	"bufio"
	"cmp"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// oldRouter is a service's router from before it knew of fxhttp. Its streams are silent until
// speak is closed, and its download moves until finish is.
func oldRouter(t *testing.T, speak, finish <-chan struct{}) http.Handler {
	streams := chi.NewRouter()
	streams.Get("/ws", func(w http.ResponseWriter, r *http.Request) {
		c, err := websocket.Accept(w, r, nil)
		if err != nil {
			t.Error(err)
			return
		}
		defer c.CloseNow() //nolint:errcheck // its client has gone
		for {
			kind, message, err := c.Read(r.Context())
			if err != nil || c.Write(r.Context(), kind, message) != nil {
				return
			}
		}
	})
	streams.Get("/events", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		w.(http.Flusher).Flush()
		select {
		case <-speak:
			_, _ = io.WriteString(w, "data: still here\n\n")
			w.(http.Flusher).Flush()
		case <-r.Context().Done():
		}
		<-r.Context().Done()
	})
	upstream := httptest.NewServer(streams)
	t.Cleanup(upstream.Close)
	target, _ := url.Parse(upstream.URL)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = upstream.Client().Transport

	router := chi.NewRouter()
	router.Use(middleware.RequestID, middleware.Recoverer)
	router.Mount("/own", streams)
	router.Handle("/*", proxy)
	router.Get("/hangs", func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	router.Get("/download", func(w http.ResponseWriter, r *http.Request) {
		for r.Context().Err() == nil {
			_, _ = w.Write(make([]byte, 8<<10))
			select {
			case <-time.After(100 * time.Millisecond):
			case <-finish:
				_, _ = io.WriteString(w, "the end")
				return
			}
		}
	})
	return router
}

// Under SOAK it sets no option, and so takes over half a minute.
func TestAMountedChiRouterWorksPastTheTimeoutAndThroughAStop(t *testing.T) {
	t.Parallel()
	configure := func(o *fxhttp.Options) { o.RequestTimeout, o.StreamGrace = 3*time.Second, time.Second }
	if testkit.Soak() {
		configure = nil
	}
	for _, m := range http1Modes {
		t.Run(m.name, func(t *testing.T) {
			t.Parallel()
			speak, finish := make(chan struct{}), make(chan struct{})
			s := start(t, m, configure, route(fxhttp.Route{Pattern: "/", Handler: oldRouter(t, speak, finish)}))
			download := make(chan reply, 1)
			go func() { download <- s.get("/download") }()
			sockets, feeds := map[string]*websocket.Conn{}, map[string]*bufio.Reader{}
			for name, prefix := range map[string]string{"its own": "/own", "a proxied": ""} {
				c, _, dialErr := websocket.Dial(t.Context(), s.url(prefix+"/ws"), &websocket.DialOptions{HTTPClient: s.client}) //nolint:bodyclose // the connection owns it
				resp, err := s.client.Get(s.url(prefix + "/events"))
				if err := cmp.Or(dialErr, err); err != nil {
					t.Fatal(err)
				}
				defer c.CloseNow() //nolint:errcheck // it is closed already
				defer resp.Body.Close()
				sockets[name], feeds[name] = c, bufio.NewReader(resp.Body)
			}

			s.get("/hangs").want(t, 504, "request_timeout") // so the timeout has passed for the others too
			time.Sleep(10 * soon)
			close(speak)
			for name, c := range sockets {
				_ = c.Write(t.Context(), websocket.MessageText, []byte("ping")) // the read shows a failure
				if _, echo, err := c.Read(t.Context()); string(echo) != "ping" {
					t.Errorf("%s WebSocket gave %q (error: %v)", name, echo, err)
				}
				if event, err := feeds[name].ReadString('\n'); !strings.Contains(event, "still here") {
					t.Errorf("%s event stream gave %q (error: %v)", name, event, err)
				}
			}

			stopped := s.beginStop()
			for name, c := range sockets {
				if _, _, err := c.Read(t.Context()); err == nil {
					t.Errorf("%s WebSocket has more", name)
				}
				if _, err := io.ReadAll(feeds[name]); !errors.Is(err, io.ErrUnexpectedEOF) {
					t.Errorf("%s event stream was stopped short, and its client read %v", name, err)
				}
			}
			close(finish)
			testkit.Receive(t, download).want(t, 200, "the end")
			s.wantClean(stopped)
		})
	}
}
