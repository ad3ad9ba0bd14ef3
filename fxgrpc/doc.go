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
package fxgrpc
