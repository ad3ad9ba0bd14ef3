// Package durable keeps a durable consumer on the server as the code describes it.
// It makes the durable when it is missing, refuses one that would lose work, and
// reports the messages that the durable will never deliver. It takes no message
// itself: package pull does, on the [Terms] that this package reads from the server.
//
// # Looks
//
// A look is one request for the durable's state. [Durable.Open] is the first, and
// the caller makes the others with [Durable.Look], as often as it needs to.
//
//	a look finds                     at the start             later
//	no durable                       it is made               it is made again, at its last ack floor
//	a setting that loses work        an error with the fix    a fault, and nothing is pulled
//	another filter than the code's   an error with the fix    a warning or a stall, as in a rollout
//	any other difference             a warning                a warning
//
// # Lost messages
//
// A stream's limits can remove a message that is not acked yet, and a widened filter
// does not reach back to the messages that the durable has passed. Both are logged,
// and counted in [Durable.Lost].
//
// # Locks and goroutines
//
// Open and then Look are called by one goroutine at a time, and [Durable.WatchStream]
// by another. The server's advisories arrive on a goroutine of nats.go. They share
// atomic values and the timeline, which has the package's one lock. It starts no goroutine.
package durable
