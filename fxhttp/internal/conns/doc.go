// Package conns serves HTTP connections through net/http, and drains them without
// failing a request. It knows nothing of routes or limits on requests: each request
// goes to one http.Handler.
//
// http.Server.Shutdown cannot do the drain. It drops a request that arrives on an idle
// connection, ignores hijacked ones, and closes sockets whose responses are still in the
// kernel. So net/http gets a [Conn] in place of the socket, and the [Server] follows
// each one's phase and decides when it really closes.
//
//	socket ─ TLS ─ Conn ─┬───────────── net/http's HTTP/1 server ─┬─ Handler
//	                     └─ http2Conn ─ net/http's HTTP/2 server ─┘
//
// net/http cannot send the advisory GOAWAY, and has no hook between TLS and its HTTP/2
// server where we could add it. So the Server does each TLS handshake itself, and its
// HTTP/2 server takes every connection for unencrypted.
//
// # Locks and goroutines
//
// A Conn has a lock for its phase and one for its uploads. Neither is held while waiting
// for the client. An http2Conn's writes hold the lock of its frames.Writer.
//
// Beside net/http's goroutines and the accept loop, a connection has one for its TLS
// handshake, which ends before the connection leaves the Server's set. [Server.Drain] waits
// for that set to be empty. What runs on a timer ends when its connection is closed.
package conns
