package fxhttp_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"testing"
)

// The race detector judges this: net/http may still be encoding a 1xx when its client leaves.
func TestAClientMayLeaveDuringEarlyHints(t *testing.T) {
	link := "</" + strings.Repeat("a", 8000) + ">; rel=preload" // slow to encode
	each(t, http2Modes, func(t *testing.T, m mode) {
		s := start(t, m, nil, handle("/", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Link", link)
			for r.Context().Err() == nil {
				w.WriteHeader(http.StatusEarlyHints)
			}
		}))
		for range 50 {
			s.client.CloseIdleConnections()
			ctx, leave := context.WithCancel(t.Context())
			ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{Got1xxResponse: func(_ int, h textproto.MIMEHeader) error {
				if h.Get("Link") != link || h["Transfer-Encoding"] != nil {
					t.Errorf("the hints have %d headers, and not only the link", len(h))
				}
				leave()
				return nil
			}})
			request, _ := http.NewRequestWithContext(ctx, http.MethodGet, s.url("/"), nil)
			if got := read(s.client.Do(request)); !errors.Is(got.err, context.Canceled) {
				t.Fatalf("got %+v, want the request cancelled at its first hints", got)
			}
			s.awaitRest()
		}
	})
}
