// Package fxhttp serves HTTP within limits, and stops without failing a request.
//
// # Routes
//
// List [Module] beside fxdrain.Module, and provide each [Route] through [AsRoute],
// from any module. An existing router is the Route "/". A handler that works
// under net/http works the same here, apart from its limits. The probes of
// fxhealth.Module are served too, outside the limits and the middleware.
//
// Three things differ from net/http. The ResponseWriter has no Unwrap method. A handler's
// own http.MaxBytesReader cannot have the connection closed. And sendfile is not used for
// a stream, or on a route whose timeout is lifted.
//
// # Limits
//
// [Options] holds the server's limits, and a Route can set its own.
// [Options.Adaptive] is on by default, and finds a limit for each route or endpoint
// of a mounted router, and for the CPU, when one is needed.
// [Route.Critical] requests are refused last.
//
//	413 payload_too_large      the body is over MaxBodyBytes
//	500 internal_server_error  the handler panicked, or returned an unexpected error
//	503 overloaded             a fixed or adaptive concurrency limit is reached
//	503 shutting_down          a stop cancelled the handler before it answered
//	504 request_timeout        the timeout passed, even if the handler ignores its context
//
// Responses are not buffered. One that has begun cannot become an error, so it
// is cut in a way that the client sees.
//
// After a 504, the handler's reads and writes fail with http.ErrHandlerTimeout. It keeps
// its slot, and a stop waits for it, until it returns. A handler that uses its context and
// returns after its timeout or the work deadline may have stopped short, so its response
// is cut too. A response that began in the last second of a [Route.Timeout] has a second to
// finish. A client that is refused in the middle of an upload has 5 s to finish it, so
// that it can read the answer.
//
// # Errors and middleware
//
// A [HandlerFunc] returns its failure, and an [Error] is one that the client is
// meant to see. Any module can provide a [Middleware] through [AsMiddleware]. It
// wraps all routes and sees the answers above. [Options.ErrorBody] changes their format.
//
// Log records about a request use the context that this middleware made. Middleware inside
// a mounted router adds to it only for the errors that a HandlerFunc returns. If such
// middleware buffers the response, return errors before the first write, since a body that
// is still in its buffer cannot be cut.
//
// # Streams
//
// A request that hijacks its connection or begins server-sent events becomes a stream,
// and is free of the request timeout. Mark long polls with [Route.Stream]. A stream
// can say goodbye when [Draining] tells it to.
//
// A [Route.Timeout] still ends a stream, though on a hijacked connection it only ends the
// handler's context. MaxBodyBytes does not count what is sent on a hijacked connection.
// An HTTP/1 event stream has "Connection: close", so that its client comes back by a new
// connection. A stream that ignores the end of its grace is cut a second later.
//
// Hijack returns a wrapper, whose NetConn method gives the original connection. If the
// handler has returned and the client hangs up, the stream's slot is freed even without a
// Close. A stop then waits for the connection only until nothing has been written for 5 s.
//
// # The stop
//
// Once a stop begins, HTTP/1 responses carry "Connection: close". After fxdrain's delay,
// each HTTP/2 connection gets a GOAWAY that refuses nothing, and streams are told to leave.
// The listener stays open until clients stop
// coming back. Idle connections are closed after a grace, and none before its client
// has its response. Handlers run undisturbed until the work deadline, when their
// contexts are cancelled with the cause [fxdrain.ErrDeadline].
//
// QuietPeriod, IdleGrace and StreamGrace each take at most half of the time left before the
// work deadline, so steady traffic keeps the listener open for 12.5 s by default. Only Linux
// says what a TCP client has received. Elsewhere, on a Unix socket, and for a wrapped connection
// with no SyscallConn or NetConn method, the server waits for a response's delivery only while
// the client keeps sending, and for at most 5 s.
//
// With the address "systemd:NAME" there is no delay: connections that the server
// does not accept wait in systemd's socket for the next process.
//
// # A second port
//
// [Admin] serves the probes and operators' routes on a port that is open for the
// whole life of the app. It is how a service with no HTTP API is probed.
// [Probe] lets the service's own binary be its container's health check.
//
// # Inside
//
// This package has the options, the router and the admission of requests, and no lock
// or goroutine of its own. Below it, internal/exchange guards each request and its
// response, and internal/conns has the connections, TLS and their drain.
package fxhttp
