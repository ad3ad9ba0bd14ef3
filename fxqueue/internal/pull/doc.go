// Package pull turns one durable JetStream consumer into a feed of deliveries.
// Workers take them with [Feed.Next], and settle each once, with one of the methods
// of [Delivery]. The feed does the rest: it pulls what the workers can start
// soon, keeps those messages alive with heartbeats, has every ack confirmed, and
// at a stop leaves no message with a client that has gone. It runs no handler, and
// has no opinion on what a failure means.
//
// It speaks the pull protocol itself, because nats.go's jetstream package cannot
// keep three of our promises. Consume prefetches a fixed number of messages and,
// on a cluster, strands some when it stops. Fetch stops listening on a timer of
// its own, which strands a late delivery. And both take an empty message with a
// "Status" header for the server's, and drop it.
//
// # Parts
//
// A [Feed] wires these together. Each owns its state, and calls only those below it.
//
//	source   decides when to pull, and when to hand messages back
//	inbox    takes the server's deliveries, statuses and confirmations
//	puller   the one open pull
//	pauses   why the feed is paused
//	acker    sends acks, NAKs and heartbeats
//	doubts   whether messages may be stranded on the server
//	binding  decides when to look at the durable (package durable)
//	ledger   each message in hand (package ledger)
//
// # Locks and goroutines
//
// The source, the acker, the binding and the durable's watch of its stream each run
// on a goroutine, which the link waits for as it closes. The inbox runs on the goroutine
// that nats.go gives its subscription, and an overdue pull is checked on that of its timer.
//
// The source, the puller, the pauses, the doubts and the binding each have a lock for
// their own fields, and acker.sending keeps heartbeats and NAKs in order. The ledger's
// lock is taken under pauses.mu and under acker.sending, and that of the doubts under the
// puller's. No other two nest, and only acker.sending is held while writing to the connection.
package pull
