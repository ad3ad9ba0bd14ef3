// Package serve has the parts of the HTTP and gRPC servers that have neither protocol
// in them.
//
//	Listener      opens the port, accepts, and closes it without resetting its backlog
//	Conns         the open connections, and the cap on their number
//	Certificates  a TLS certificate that follows its files
//	Endpoint      a route or a method: its concurrency slots and its counts
//	Streams       sends streams away, spread over their grace
//	Routing       sends clients away until routing no longer brings them back
//	LimitLog      says which limit has bitten, without flooding the log
//	NewLimiter    the adaptive limits, with their log records
//
// The order of a drain is not here. The two protocols send their clients away in
// different ways, so each server has its own, made of these parts.
//
// # Locks and goroutines
//
// Conns has a lock around its set, Streams one around its turns, and Certificates one around
// a reload. None is held while another is taken. A Listener has one goroutine, the accept loop, which
// [Listener.Shutdown] waits for. [LogStacks] starts one, and gives up on it if the
// logger blocks. Streams starts timers, whose callbacks nobody waits for.
package serve

import "time"

// Timers is the waits of this package that no option sets.
type Timers struct {
	// Poll is how often to look again at what raises no event, such as the age of an
	// idle connection or the kernel's queues.
	Poll time.Duration
	// Eviction is how long an evicted connection has to go, before another is evicted in its place.
	Eviction time.Duration
	// Reload is how often, at most, a handshake reads the certificate's files.
	Reload time.Duration
	// Stay is the least time that a client that came back during a drain is served before it is sent away again.
	Stay time.Duration
	// Turn is the most time between two turns of streams, so that a few streams leave quickly.
	Turn time.Duration
	// Upload is how long a drain waits for a client that has stopped in the middle of its request.
	Upload time.Duration
}

// DefaultTimers returns the waits of a real server.
func DefaultTimers() Timers {
	return Timers{
		Poll: 50 * time.Millisecond, Eviction: 2 * time.Second, Reload: time.Second,
		Stay: time.Second, Turn: 20 * time.Millisecond, Upload: 5 * time.Second,
	}
}
