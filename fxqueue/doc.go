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
// # Streams
//
// Use a stream that exists, or declare it with [AsStream] to have it made when
// it is missing. Settings on the server are never changed unless you set Update.
// Messages that the stream's limits remove unhandled are logged and counted.
//
// # Consuming
//
// Provide a [Consumer] with [AsConsumer]. Its handler acks a message by returning
// nil, and may take as long as its timeout allows, whatever the server's AckWait.
// Make handlers idempotent: a crash between the work and the ack repeats it.
// [AsConsumers] provides several at once.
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
// # Testing
//
// Package queuetest gives a test a JetStream server of its own.
package fxqueue
