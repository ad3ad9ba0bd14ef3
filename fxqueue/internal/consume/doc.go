// Package consume joins the other packages into running consumers. A [Durable]
// takes deliveries from a feed, asks a judge (package blame) whether and how to
// run each, runs it on a
// worker, and turns the result into an ack, a retry or a dead letter. A
// [Subscriber] does the like for core NATS, where nothing is retried. A [Group]
// starts and drains them all side by side.
//
// The package sends no request of its own about a message, and knows nothing of
// fx's container or of the app's options.
//
// # The drain
//
// Pulling ends by itself when the stop begins. [Group.Drain] then waits for the
// messages in hand until the work deadline. At that point it cancels the handlers,
// gives them a moment to return, hands back what no worker has, and reports the
// rest as abandoned. [Group.Finish] comes last, just before the link closes.
//
// # Locks and goroutines
//
// Each consumer has its workers, which Drain waits for or gives up on, and
// goroutines that watch for hung handlers, outages, its Needs and dropped messages,
// which the link waits for. A marked run has one that watches for the stop, which
// its worker waits for. What follows a failure runs in a task, so that it does
// not keep a worker; Drain waits for its message to be settled, and then briefly
// for the task. A subscriber's lock guards its count of unfinished messages. The
// lock of needs is held while it pauses the feed, so that pauses arrive in order.
package consume
