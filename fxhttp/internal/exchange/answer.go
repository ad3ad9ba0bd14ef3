package exchange

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// Answer is an error response that the server gives in place of the handler's.
// It has the fields of fxhttp.Error, so that one converts to the other.
type Answer struct {
	Status  int    `json:"-"`
	Code    string `json:"error"`
	Message string `json:"message,omitempty"`
}

// The server's own answers. They are told apart by their addresses.
var (
	TooLarge     = &Answer{Status: http.StatusRequestEntityTooLarge, Code: "payload_too_large"}
	Internal     = &Answer{Status: http.StatusInternalServerError, Code: "internal_server_error"}
	Overloaded   = &Answer{Status: http.StatusServiceUnavailable, Code: "overloaded"}
	ShuttingDown = &Answer{Status: http.StatusServiceUnavailable, Code: "shutting_down"}
	Timeout      = &Answer{Status: http.StatusGatewayTimeout, Code: "request_timeout"}
	// goexit is Internal after runtime.Goexit, which may also end the connection's goroutine.
	goexit = new(*Internal)
)

// The app's writes fail with these, or after a timeout with http.ErrHandlerTimeout.
var (
	errReturned    = errors.New("fxhttp: the response was used after its handler returned")
	errInterrupted = errors.New("fxhttp: the server has already ended this response")
)

func crashAnswer(err error) *Answer {
	if crash, ok := errors.AsType[*usercode.Crash](err); ok && crash.Value == nil {
		return goexit
	}
	return Internal
}

// ErrorBody renders an answer. ctx has the request's values.
type ErrorBody func(ctx context.Context, a Answer) (contentType string, body []byte)

// JSONBody is the default [ErrorBody].
func JSONBody(_ context.Context, a Answer) (string, []byte) {
	body, _ := json.Marshal(a) // it holds only strings
	return "application/json", append(body, '\n')
}

func (a *Answer) write(ctx context.Context, w http.ResponseWriter, render ErrorBody) {
	contentType, body := render(ctx, *a)
	h := w.Header()
	h.Set("Content-Type", contentType)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Cache-Control", "no-store")
	// The length makes a flushed answer whole. Middleware that has announced an encoding will change it.
	if h.Del("Content-Length"); h.Get("Content-Encoding") == "" {
		h.Set("Content-Length", strconv.Itoa(len(body)))
	}
	if a.Status == http.StatusServiceUnavailable && h.Get("Retry-After") == "" {
		h.Set("Retry-After", "1")
	}
	w.WriteHeader(a.Status)
	_, _ = w.Write(body)
}

// Fail answers the error that a handler has returned, and logs it if it is unexpected. meant
// is the answer that the handler chose, or nil. The handler may be anywhere below a route or
// in middleware, or even outside any exchange, as in a unit test.
func Fail(w http.ResponseWriter, r *http.Request, err error, meant *Answer) {
	ctx := r.Context()
	answer, unexpected := meant, false
	if meant == nil {
		answer, unexpected = classify(ctx, err)
	}
	x := from(ctx)
	if x == nil {
		if unexpected {
			fxdrain.Logging{}.Logger("fxhttp").Error("handler failed", zap.Error(redact.Error(err)), fxdrain.LogContext(ctx))
		}
		answer.write(ctx, w, JSONBody)
		return
	}
	if unexpected {
		_, about := x.innermost()
		x.logFailure(ctx, about, "handler failed", err)
	}
	if x.untouched() { // through w, so that a mounted router's middleware sees it
		answer.write(ctx, w, x.guard.config.ErrorBody)
	} else {
		x.interrupt(answer)
	}
}

// classify picks the answer to a handler's error. One that only repeats a limit,
// a stop or the client's leaving is not the handler's failure.
func classify(ctx context.Context, err error) (answer *Answer, unexpected bool) {
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return TooLarge, false
	}
	cause := context.Cause(ctx)
	fromContext := cause != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, cause))
	switch {
	case errors.Is(err, http.ErrHandlerTimeout), fromContext && errors.Is(ctx.Err(), context.DeadlineExceeded):
		return Timeout, false
	case fromContext && errors.Is(cause, fxdrain.ErrDeadline):
		return ShuttingDown, false
	default:
		return Internal, !fromContext && !errors.Is(err, errInterrupted)
	}
}
