// Package fxqueue consumes and publishes NATS messages so that a stop loses,
// repeats and strands none. When something fails, delivery is at least once.
//
// # Connecting
//
// List [Module] beside fxdrain.Module and set NATS_URL, or decorate [Options].
// The start waits for the broker; after that the connection reconnects for ever.
// With fxhealth.Module, an outage or a missing consumer or right fails the
// readiness check "nats". Workers that all hang stop the app.
//
// A silent link is replaced within 30 s, and a server in lame-duck mode is left once the
// open pulls have ended. Refused credentials fail the start at once. If the connection is
// closed for good, the app stops with a non-zero exit. A call that the NATS user may not
// make fails with an error that matches nats.ErrPermissionViolation, and a right that is
// granted later is picked up within a minute. Errors and logs name a broker only by its
// host and port.
//
// # Streams
//
// Use a stream that exists, or declare it with [AsStream] to have it made when
// it is missing. Settings on the server are never changed unless you set Update.
// Messages that the stream's limits remove unhandled are logged and counted.
//
// Consumers start after the app's other OnStart hooks. A durable that would miss what those
// hooks publish, on an interest stream or with DeliverNew, is made before them. Update never
// changes where a durable started. A durable with priority groups is pulled in its first
// group, and a pinned one is unpinned when its consumer stops or pauses.
//
// # Consuming
//
// Provide a [Consumer] with [AsConsumer]. Its handler acks a message by returning
// nil, and may take as long as its timeout allows, whatever the server's AckWait.
// Make handlers idempotent: a crash between the work and the ack repeats it.
// [AsConsumers] provides several at once.
//
// With one worker on one replica, messages that succeed at once are handled in stream order,
// also across a pause or a restart of the app. A retry, a broken link, a crash or a restart
// of the server can reorder them. So can a server so busy that a pull expires while it loads a
// message that was handed back. Only a MaxAckPending of 1 keeps the order through all of those.
//
// Name the checks that a handler depends on in Consumer.Needs. While one fails,
// the consumer pauses and its messages keep their attempts. [Client.Pause] does
// the same by hand, and [Client.Consumers] says what each consumer is doing.
//
// For requests, and for messages that may be lost, provide a [Subscription] with
// [AsSubscription].
//
// [AsMiddleware] wraps every handler. With a trace.TracerProvider in the graph, a
// trace follows a message from its publisher to its handler.
// Spans have the attributes messaging.system, .operation.name, .operation.type, .destination.name,
// .destination.template, .consumer.group.name, .message.id and .message.body.size. A publish with
// no span in its context continues the trace in [Outgoing.Header], if there is one.
//
// # Failing
//
// After an error or a panic the message is retried with growing delays.
// Failures count towards MaxAttempts only if other messages succeed meanwhile, or
// fewer than three are failing, so an outage makes no dead letter.
// [RetryAfter] chooses the delay and [Permanent] gives up at once. A message
// that is given up on is copied to a dead-letter stream, where
// [Client.DeadLetters] lists it, and replays it once the bug is fixed.
// [Client.Handler] serves the letters and the consumers to an operator.
//
// # Long jobs
//
// A handler that calls [Message.Checkpoint] after each step is handed over at a
// stop, and resumes from Message.Progress on any replica. [Snooze] puts a message
// off at no cost in attempts.
//
// # Publishing
//
// Take a [*Client] in any constructor. [Client.Publish] waits until a stream has
// stored the message, and [Client.PublishAsync] does not. Both work to the very
// end of a stop. [Client.Conn] and [Client.JetStream] give the rest of NATS.
//
// # Stopping
//
// When a stop begins, consumers ask for no more messages and finish those in
// hand, or give back the ones that cannot start soon. At the work deadline,
// handlers' contexts end with the cause fxdrain.ErrDeadline and unfinished
// messages go back to the stream. The connection closes after everything that
// depends on it, once the server has confirmed every ack and publish. After a
// broken link or an election, the stop asks the server whether messages were lost on
// their way. Anything unfinished, unconfirmed or stranded makes the exit non-zero.
//
// The server does not say which replica holds a message, and nats.go tells only the size
// of what it has buffered. So a stop can fail with nothing lost: if the broker stays away,
// or if other replicas were taking messages while an older message waited for a retry.
//
// # Testing
//
// Package queuetest gives a test a JetStream server of its own.
package fxqueue
