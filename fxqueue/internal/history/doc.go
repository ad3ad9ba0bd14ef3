// Package history stores what has happened to a message on its earlier
// deliveries, where every replica can read it. Package blame says what that means.
//
// The server counts only deliveries, and a deploy or a hand-back raises that count
// as a failure does. So a message that fails, or is delivered again, gets a record
// in a stream that all replicas share. A first delivery that succeeds, as nearly
// all do, touches neither the stream nor any lock.
//
// A long job's checkpoints are kept in a second stream, where nothing expires. Every
// write to either names the version that it replaces, so a replica that has lost a
// message finds out, and cannot undo what its successor has stored.
//
// For all but checkpoints, the history is a help and never a condition. While its stream
// cannot be used, it says so once in the log, and its callers go on without it. It
// settles no message.
//
// # Locks and goroutines
//
// One goroutine keeps the stream open, and the link waits for it. Each read
// ahead and each sweep has one too, which [History.Wait] waits for. The cache has the only lock,
// and calls nothing under it.
package history
