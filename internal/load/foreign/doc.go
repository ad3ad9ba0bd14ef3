// Package foreign runs HTTP/2 and gRPC clients that are written in other languages,
// so that a stop is judged by clients that we did not choose. None of them sends a
// request again.
//
//	Process ── Relay ─┬─ the instance that is stopping
//	                  └─ its successor
//
// A [Process] is a client's program, which calls one address in a loop. That address is
// a [Relay], which stands for a router of connections such as kube-proxy.
//
// The loop is in the program and not in Go, because the moment that a GOAWAY endangers
// most is the one between a response and the next request. The programs are in the
// folder programs. Each takes a URL, a certificate's file, and the figures of a [Shape]
// with times in milliseconds. It reads the lines "call" and "pause", and ends with its
// input. It writes "ok" or "failed REASON" for each request, and "paused" when the
// last request before a pause has ended.
//
// A Process has one goroutine, which reads those lines. A Relay has one that accepts,
// and two for each connection. Close waits for them.
package foreign
