// Package broker owns the app's one link to NATS: it connects, makes the calls
// to the JetStream API, publishes, and closes once the server has confirmed
// what was sent. It knows nothing of handlers, attempts or dead letters.
//
// # Calls
//
// Every request goes through an [API], which is a [Link] and a [Policy]. The
// API's methods build the subjects, and the policy says whether a call is
// retried. No other package does either. A call that meets a reconnect or an
// election fails with an error that is [Transient].
//
// # The start
//
// [Link.Open] and each later [Step] run in their start hooks. Only with an
// optional broker can they be left to finish in the background.
//
// # Denials
//
// The server does not answer a request that the NATS user may not make. It sends
// an error on the side, which names only the subject. So each call registers its
// subjects first, and a denial of one of them ends it at once with a
// [*DeniedError]. Denials are remembered for a minute, so that periodic calls do
// not fill the server's log.
//
// # Locks and goroutines
//
// The denials and the side streams each have a lock, under which no other code
// runs. A third lets one [Link.Subscribe] run at a time. Goroutines watch the declared
// streams, the side streams' replicas and lame-duck mode, and other packages start theirs
// with [Link.Go]; closing the link cancels [Link.Context] and waits for them all.
// Each [Link.PublishAsync] has a goroutine, which [Link.Close] waits for or
// reports. The callbacks run on a goroutine of nats.go.
package broker
