// Package letters keeps dead letters: copies of the messages that a consumer has
// given up on. A [Store] writes, lists and discards them, and a [Replayer] gives
// them to a handler again. The package does not decide which messages become
// letters, and never touches the original.
//
// A letter is one or more parts in an ordinary stream, since a message of the
// largest size leaves no room for our headers. format.go has the stored format,
// which users keep for ever. There is no index: a scan reads the parts in
// order and joins them, and a letter's [ID] is the place of its first part.
//
// # Races
//
// Two rules keep replicas out of each other's way. An incomplete letter is not
// discarded until no writer can still count on its parts. And a letter is replayed
// only under a claim, a lease that is kept in the history's stream. Without that
// stream, only the calls within one process exclude each other.
//
// # Locks and goroutines
//
// One lock guards the census of [Store.Count], and one the counts of each bulk
// replay. Each replayed letter runs on a goroutine of its own, which its caller
// waits for, and which [Replayer.Drain] waits for or reports.
package letters
