// Package handle runs users' code. A [Handler] is the one path by which that code
// gets a message, from a consumer, a subscription or a replay. It applies the
// timeout, which a checkpoint restarts, makes an error of a panic or runtime.Goexit, and records the span and
// the duration. A [Pool] gives a handler its workers, and notices those that hang.
//
// The package does not know where messages come from, and settles none: it hands
// each result to its caller. It cannot stop a handler that ignores its context.
//
// # Locks and goroutines
//
// Each worker is a goroutine, which [Pool.Stop] waits for or gives up on.
// [Pool.Watch] runs on its caller's. Each run has a lock for its checkpoints, and
// under that, one for its timeout.
package handle
