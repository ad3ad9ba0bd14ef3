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
// only under a claim, a lease that is kept in the history's stream. If that is
// disabled or full, only the calls within one process exclude each other.
//
// A claim lasts 30 s unless it is renewed. If its replica dies after the handler has
// succeeded, the letter can therefore run a second time. A discard sees only the replays of
// its own process. notes.go has the stored format of a claim.
//
// A message that was copied twice can leave spare parts, which are listed as an incomplete
// letter. A bulk replay removes them once the whole letter has succeeded. Any other incomplete
// letter stays until it is discarded, since nothing shows whether its message was handled.
//
// # Locks and goroutines
//
// One lock guards the census of [Store.Count], and one the counts of each bulk
// replay. Each replayed letter runs on a goroutine of its own, which its caller
// waits for, and which [Replayer.Drain] waits for or reports.
package letters
