package load

import (
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"
)

// Kind is a way for a request to fail. The drill prints these names in its JSON.
type Kind string

// The failures that bring no whole response. See also [Status]. A gRPC status
// other than OK is a kind such as "grpc_unavailable".
const (
	Refused       Kind = "refused"        // the connection could not be opened
	Dropped       Kind = "dropped"        // a new connection, or an HTTP/2 stream, ended with no answer
	KeepAlive     Kind = "keepalive"      // a connection that had been used before ended with no answer
	RefusedStream Kind = "refused_stream" // a GOAWAY or RST_STREAM turned an HTTP/2 stream away unread
	Truncated     Kind = "truncated"      // the response broke off, or was not HTTP
	TimedOut      Kind = "timeout"        // there was no whole response within Config.Timeout
)

// Answered says whether the server gave a whole response, with a status that is a failure.
func (k Kind) Answered() bool {
	return strings.HasPrefix(string(k), "status_") || strings.HasPrefix(string(k), "grpc_")
}

// Status is the kind of a response with this code. Codes from 400 up are failures.
func Status(code int) Kind { return Kind("status_" + strconv.Itoa(code)) }

// Result counts the requests that have ended.
type Result struct {
	OK, Failed int
	Failures   map[Kind]int
	// Interrupted counts those of Failures that the server had held for a while before
	// it hung up, as it does when it does not wait for its handlers.
	Interrupted map[Kind]int
	// FirstError describes the first failure.
	FirstError error
	// Connections is how many were opened.
	Connections int
	// Unsent counts the HTTP/2 requests whose connection was retired between the
	// client's choosing it and writing to it. No server can prevent that, so they
	// are not failures: they go to the next connection.
	Unsent int
	// Idle is how many of the idle clients' connections the server has left open.
	Idle int
	// Streams is how many streams are open and have had their response's headers.
	Streams int
	// LastOK is when the latest successful request ended.
	LastOK time.Time
	// Capped says that MaxRequests or MaxDuration ended a client.
	Capped bool
}

func (r Result) String() string {
	s := fmt.Sprintf("%d of %d requests failed on %d connections", r.Failed, r.OK+r.Failed, r.Connections)
	if r.Failed > 0 {
		s += fmt.Sprintf(": %v, first %v", r.Failures, r.FirstError)
	}
	return s
}

// Failure is the error of one request.
type Failure struct {
	Kind Kind
	// Stream says that the request was to open a stream.
	Stream bool

	err         error
	interrupted bool // see Result.Interrupted
}

func (f *Failure) Error() string { return fmt.Sprintf("%s: %v", f.Kind, f.err) }
func (f *Failure) Unwrap() error { return f.err }

// fail gives err a kind, unless it has one or is a timeout.
func fail(kind Kind, err error) *Failure {
	if known, ok := errors.AsType[*Failure](err); ok {
		return known
	}
	if netErr, ok := errors.AsType[net.Error](err); ok && netErr.Timeout() {
		kind = TimedOut
	}
	return &Failure{Kind: kind, err: err}
}

// wasInHandler judges a request that has just ended with no answer. One that crosses
// the server's close fails as it arrives, so one that lasted longer was being handled.
func wasInHandler(written time.Time, r *Router) bool {
	const margin = 25 * time.Millisecond
	return time.Since(written) > r.latency()+margin
}
