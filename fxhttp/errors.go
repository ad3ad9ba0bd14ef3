package fxhttp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// Error is a failure that the client is meant to see. A [HandlerFunc] returns
// it as a pointer, wrapped or not, and it is not logged.
type Error struct {
	// Status is from 400 to 599. With any other, the error counts as unexpected.
	Status int `json:"-"`
	// Code is for programs, such as "order_not_found".
	Code string `json:"error"`
	// Message is for people, and may be empty.
	Message string `json:"message,omitempty"`
}

// Error returns the status, the code and the message.
func (e *Error) Error() string {
	return strings.TrimSpace(fmt.Sprintf("%d %s %s", e.Status, e.Code, e.Message))
}

var (
	errTooLarge     = &Error{Status: http.StatusRequestEntityTooLarge, Code: "payload_too_large"}
	errInternal     = &Error{Status: http.StatusInternalServerError, Code: "internal_server_error"}
	errOverloaded   = &Error{Status: http.StatusServiceUnavailable, Code: "overloaded"}
	errShuttingDown = &Error{Status: http.StatusServiceUnavailable, Code: "shutting_down"}
	errTimeout      = &Error{Status: http.StatusGatewayTimeout, Code: "request_timeout"}
	// errAdaptiveLimit is errOverloaded from the adaptive limit, which does its own logging.
	errAdaptiveLimit = new(*errOverloaded)
	// errGoexit is errInternal after runtime.Goexit, which may also end the connection's goroutine.
	errGoexit = new(*errInternal)
)

// A handler's writes fail with these.
var (
	errReturned    = errors.New("fxhttp: the response was used after its handler returned")
	errInterrupted = errors.New("fxhttp: the server has already ended this response")
)

func crashAnswer(err error) *Error {
	if crash, ok := errors.AsType[*usercode.Crash](err); ok && crash.Value == nil {
		return errGoexit
	}
	return errInternal
}

// HandlerFunc is a handler that returns its failure. An [*Error] is sent to the
// client. Any other error is logged once and answered with a 500 that has no
// detail. If the response had begun, it is cut so that the client can tell.
//
// It works anywhere below a [Route], a mounted router included.
type HandlerFunc func(http.ResponseWriter, *http.Request) error

// ServeHTTP calls f and answers its error.
func (f HandlerFunc) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := f(w, r)
	if err == nil {
		return
	}
	ctx := r.Context()
	answer, unexpected := classify(ctx, err)
	x := exchangeOf(ctx)
	if x == nil { // called by a unit test, or by another server
		if unexpected {
			fxdrain.Logging{}.Logger("fxhttp").Error("handler failed", zap.Error(redact.Error(err)), fxdrain.LogContext(ctx))
		}
		writeError(ctx, w, *answer, jsonBody)
		return
	}
	if unexpected {
		logFailure(ctx, &x.in, "handler failed", err)
	}
	if x.response.untouched() { // through w, so that a mounted router's middleware sees it
		writeError(ctx, w, *answer, x.in.route.dispatcher.opts.ErrorBody)
	} else {
		x.response.interrupt(answer)
	}
}

// classify picks the answer to a handler's error. One that only repeats a limit,
// a stop or the client's leaving is not the handler's failure.
func classify(ctx context.Context, err error) (answer *Error, unexpected bool) {
	if e, ok := errors.AsType[*Error](err); ok && e.Status >= 400 && e.Status <= 599 {
		return e, false
	}
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return errTooLarge, false
	}
	cause := context.Cause(ctx)
	fromContext := cause != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, cause))
	switch {
	case errors.Is(err, http.ErrHandlerTimeout), fromContext && errors.Is(ctx.Err(), context.DeadlineExceeded):
		return errTimeout, false
	case fromContext && errors.Is(cause, fxdrain.ErrDeadline):
		return errShuttingDown, false
	default:
		return errInternal, !fromContext && !errors.Is(err, errInterrupted)
	}
}

func jsonBody(_ context.Context, e Error) (string, []byte) {
	body, _ := json.Marshal(e) // it holds only strings
	return "application/json", append(body, '\n')
}

func writeError(ctx context.Context, w http.ResponseWriter, e Error, render func(context.Context, Error) (string, []byte)) {
	contentType, body := render(ctx, e)
	h := w.Header()
	h.Set("Content-Type", contentType)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Cache-Control", "no-store")
	// The length makes a flushed answer whole. Middleware that has announced an encoding will change it.
	if h.Del("Content-Length"); h.Get("Content-Encoding") == "" {
		h.Set("Content-Length", strconv.Itoa(len(body)))
	}
	if e.Status == http.StatusServiceUnavailable && h.Get("Retry-After") == "" {
		h.Set("Retry-After", "1")
	}
	w.WriteHeader(e.Status)
	_, _ = w.Write(body)
}
