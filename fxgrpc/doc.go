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
//	ResourceExhausted  MaxInFlight or MaxStreams is reached
//	DeadlineExceeded   a unary call with no deadline of its own outlasted CallTimeout
//	Internal           the handler or an interceptor panicked; only the log has the detail
//	Unavailable        the call was still running at the stop's work deadline
//
// # The stop
//
// Once a stop begins, health turns NOT_SERVING, [Draining] tells streams to end,
// and each connection gets a GOAWAY that refuses no call. The listener stays open
// for fxdrain's delay, and then until new connections stop coming. Handlers run
// undisturbed until the work deadline, when their contexts are cancelled with the
// cause [fxdrain.ErrDeadline].
//
// # Inside
//
//	listener ─ conn ─ credentials ─ settlingConn ─ backend's grpc.Server ─ calls ─ interceptors ─ handler
//
// The Server has two backends, each a grpc.Server with every service: one for the
// connections made before the stop, and one for those made during it.
//
// The Server, each backend, the calls and the arrivals have a lock each, for their own
// fields. None is held while a handler runs or a client is waited for. A conn has one
// that keeps its lingering close apart from grpc-go's last read.
//
// Beside grpc-go's goroutines and the accept loop, each backend has one that serves and
// one that retires it, each call has one, and so does each connection that lingers. The
// drain waits for them all, and at the work deadline reports those that it gives up on.
package fxgrpc
