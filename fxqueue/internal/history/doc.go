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
// # The streams
//
// Both are named after the dead-letter stream, and are made if they are missing. An app
// that wants other settings declares DEAD_LETTERS_HISTORY with fxqueue.AsStream, the
// subject "DEAD_LETTERS_HISTORY.>" and MaxMsgsPerSubject 1. It should use DiscardNew, or a
// full stream forgets failures, and leave AllowDirect off, since direct reads can be stale.
// DEAD_LETTERS_PROGRESS is declared in the same way, with no MaxAge.
//
// An unusable history is tried again every 10 s, or every minute if a right is missing.
// Progress that is left behind, as after a purge, is deleted by a later checkpoint of the
// same consumer, at most once in ten minutes.
//
// # Stored formats, version 1
//
// A record is the last message on DEAD_LETTERS_HISTORY.<stream>.<consumer>.<sequence>.<stored>,
// where <stored> is when the stream stored the message, in Unix nanoseconds. It holds
// nothing of the message's data or error.
//
//	{"format":1,"delivery":3,"state":"alone","failures":0,"crashes":0}
//
// The delivery is the server's count when the record was written. Before a handler starts,
// the state is set to "running", or to "alone" if a crash would count. Afterwards it is
// "ended". The failures and crashes are those that have counted. Three headers are optional:
//
//	Fxgrace-Since     when the message first failed or was a suspect, in RFC 3339
//	Fxgrace-Snoozed   "true" if it has been snoozed
//	Fxgrace-Progress  "true" if it has progress
//
// A checkpoint is the last message on the same subject under DEAD_LETTERS_PROGRESS. Its data
// is the progress. Its headers are Fxgrace-Format, which is 1, and Fxgrace-Delivery, the
// server's count for the run that wrote it.
//
// Readers ignore fields and headers that they do not know. Any other change needs a new version.
//
// # Locks and goroutines
//
// One goroutine keeps the stream open, and the link waits for it. Each read
// ahead and each sweep has one too, which [History.Wait] waits for. The cache has the only lock,
// and calls nothing under it.
package history
