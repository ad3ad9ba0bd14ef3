package load

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
)

// A unary gRPC call is an HTTP/2 POST with one message each way and its status in
// the trailers. That is little enough to do without a dependency on grpc-go.

// grpcPrefix is the length of what precedes a message: a flag for compression, and its length.
const grpcPrefix = 5

// Two values of the Grpc-Status header.
const grpcOK, grpcUnavailable = "0", "14"

var grpcCodes = []string{
	"ok", "cancelled", "unknown", "invalid_argument", "deadline_exceeded", "not_found", "already_exists", "permission_denied",
	"resource_exhausted", "failed_precondition", "aborted", "out_of_range", "unimplemented", "internal", "unavailable",
	"data_loss", "unauthenticated",
}

func grpcFrame(message []byte) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
}

// grpcReply returns the message in a response's whole body, or why the call failed.
func grpcReply(resp *http.Response, body []byte) ([]byte, *Failure) {
	// A call that fails before its first message has its trailers among the headers.
	trailer := func(name string) string { return cmp.Or(resp.Trailer.Get(name), resp.Header.Get(name)) }
	code, err := strconv.Atoi(trailer("Grpc-Status"))
	switch {
	case err != nil:
		return nil, fail(Truncated, errors.New("the response has no gRPC status"))
	case code != 0:
		kind := Kind("grpc_unknown")
		if code > 0 && code < len(grpcCodes) {
			kind = Kind("grpc_" + grpcCodes[code])
		}
		message := trailer("Grpc-Message")
		if plain, err := url.PathUnescape(message); err == nil {
			message = plain
		}
		return nil, fail(kind, fmt.Errorf("%#.200q", message))
	case len(body) < grpcPrefix || int(binary.BigEndian.Uint32(body[1:])) != len(body)-grpcPrefix:
		return nil, fail(Truncated, errors.New("the response is not one whole gRPC message"))
	}
	return body[grpcPrefix:], nil
}
