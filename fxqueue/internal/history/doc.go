// Package history remembers what has happened to a message on its earlier
// deliveries, and gives the verdict on how to run the next one.
//
// The server counts only deliveries, and a deploy or a hand-back raises that count
// as a failure does. So a message that fails, or is delivered again, gets a record
// in a stream that all replicas share. The record counts its failures. It is also
// marked before the handler runs, so that the next delivery can tell if the
// process died meanwhile. A message that is found so runs alone, and after two
// crashes there it is quarantined. A first delivery that succeeds, as nearly all
// do, touches neither the stream nor any lock.
//
// The history is a help and never a condition. While its stream cannot be used, it
// says so once in the log, each earlier delivery counts as a failure, and no crash
// is traced. It settles no message, and does not decide when failures are too many.
//
// # Locks and goroutines
//
// One goroutine keeps the stream open, and the link waits for it. Each read
// ahead has one too, which [History.Wait] waits for. The cache has the only lock,
// and calls nothing under it. Handlers wait for each other in isolation, always
// for a bounded time.
package history
