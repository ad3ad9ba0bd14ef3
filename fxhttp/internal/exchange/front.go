package exchange

import (
	"context"
	"net/http"
	"sync/atomic"

	"github.com/fxgrace/fxgrace/fxhttp/internal/headers"
)

// front is the part of an exchange that only middleware needs: a copy of the
// request whose context leads back to the exchange, so that the route can join it.
type front struct {
	subject
	ctx       frontContext
	request   http.Request
	admission Admission
	// crashed is the context that the innermost middleware to crash was given.
	crashed atomic.Pointer[context.Context]
}

func newFront(x *exchange, p *Policy, a Admission) *front {
	f := &front{subject: subject{p, x.request.URL.Path}, ctx: frontContext{x.request.Context(), x}, admission: a}
	f.request = *x.request.WithContext(&f.ctx)
	if x.upload = newBody(x.request, &f.request, -1, nil); x.upload != nil {
		f.request.Body = x.upload
		x.upload.watch(x)
	}
	return f
}

func (f *front) release() {
	removeUploads(&f.request, f.ctx.x.request.MultipartForm)
	f.ctx.x.releaseAfterHijack(f.admission, nil)
}

// join makes a route the call of this exchange. It returns false if there has been a call
// already, or if w is not for this response. Middleware's writer cannot be looked into, but
// one that wraps ours has our header map, and one that records or buffers has its own.
func (x *exchange) join(w http.ResponseWriter, r *http.Request, p *Policy, a Admission) bool {
	wrapped := w != x.response.forHandler()
	var header http.Header
	if wrapped {
		header = w.Header()
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.call.policy != nil || x.response.err != nil || wrapped && !headers.Same(header, x.response.header) {
		return false
	}
	x.response.keepHeaderLocked()
	x.call.bind(w, r, p, a)
	return true
}

// Layer wraps one middleware. If that crashes, the crash is logged with the context
// that the outer ones made, which holds the trace and the request ID.
func (g *Guard) Layer(middleware http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		returned := false
		defer func() {
			if returned {
				return
			}
			if x := g.frontOf(r); x != nil {
				x.front.crashed.CompareAndSwap(nil, new(r.Context()))
			}
		}()
		middleware.ServeHTTP(w, r)
		returned = true
	})
}

// crashContext returns the context for the record of a crash outside the handler.
func (x *exchange) crashContext() context.Context {
	if x.front != nil {
		if ctx := x.front.crashed.Load(); ctx != nil {
			return *ctx
		}
	}
	return x.request.Context()
}
