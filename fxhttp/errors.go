package fxhttp

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/fxgrace/fxgrace/fxhttp/internal/exchange"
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
	var meant *exchange.Answer
	if e, ok := errors.AsType[*Error](err); ok && e.Status >= 400 && e.Status <= 599 {
		meant = (*exchange.Answer)(e)
	}
	exchange.Fail(w, r, err, meant)
}

// jsonBody is the default of Options.ErrorBody.
func jsonBody(ctx context.Context, e Error) (string, []byte) {
	return exchange.JSONBody(ctx, exchange.Answer(e))
}
