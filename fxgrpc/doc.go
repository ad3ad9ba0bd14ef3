// Package fxgrpc serves gRPC within limits, and stops without failing a call.
//
// # Services
//
// List [Module] beside fxdrain.Module and, optionally, fxhealth.Module. Register
// each service on the [Server] in an fx.Invoke, as you would on a *grpc.Server.
// [Options] takes your credentials, interceptors and other server options.
//
// # Health
//
// The standard health service is always served, outside the limits and the
// interceptors. The empty name, "readiness" and each service's name follow the
// app's readiness. The name "liveness" is SERVING for as long as the port is open.
//
// # Limits
//
// [Options.Adaptive] is on by default, and refuses calls while their method or the CPU is overloaded.
//
//	ResourceExhausted  MaxInFlight or MaxStreams is reached
//	DeadlineExceeded   a unary call with no deadline of its own outlasted CallTimeout
//	Internal           the handler or an interceptor panicked; only the log has the detail
//	Unavailable        a stop ended the call: a stream after its grace, any other at the work deadline
//
// # The stop
//
// Once a stop begins, a health check says NOT_SERVING. After fxdrain's delay each connection
// gets a GOAWAY that refuses no call, and then [Draining] tells streams to end. The listener
// stays open until clients stop coming back. Streams are cancelled after a grace. Unary calls
// and uploads run undisturbed until the work deadline, when their contexts are cancelled with the
// cause [fxdrain.ErrDeadline].
//
// A client that has not received its response by the work deadline fails the stop. Two kinds
// of client do not, and get Unavailable once half of that time has passed: one that has sent
// nothing of its request for 5 s, and one that has read nothing of a stream for 5 s. An upload is cancelled
// after its grace if its handler has waited 5 s for a message. A frozen client holds the stop
// for about 7 s, mostly while grpc-go waits for it to see the GOAWAY. curl 7.88.1 does not
// show a stream's last message or its status if they arrive together with a GOAWAY.
//
// # Inside
//
//	listener ─ conn ─ credentials ─ settlingConn ─ backend's grpc.Server ─ calls ─ interceptors ─ handler
//
// A backend is a grpc.Server with every service. The first serves the connections made
// before the drain. Each time that the drain sends clients away it retires a backend,
// and those that come back get a new one.
//
// The Server, the calls and each settlingConn have a lock, for their own fields. None is
// held while a handler runs or a client is waited for. A conn has one that keeps its
// lingering close apart from grpc-go's last read.
//
// Beside grpc-go's goroutines and the accept loop, each backend has one that serves and
// two that retire it, each call has one, and so does each connection that lingers. The
// drain waits for them all, and at the work deadline reports those that it gives up on.
package fxgrpc
