// Package limiter refuses requests while a service is overloaded, with no number to tune.
//
// It refuses only where that saves work. Slow requests, impatient clients, bursts and
// background jobs are no overload, and a healthy service has no limit at all. It never
// queues a request, and knows nothing of HTTP or gRPC.
//
// Requests pile up in one of two places, and each has its mechanism.
//
// # Behind an endpoint
//
// Requests that wait for a pool or a dependency count as in flight, so a concurrency
// limit can hold them back. Each [Route] is in one of two states:
//
//	           every request has slowed, and requests
//	           are lost or the backlog keeps growing
//	 no limit ────────────────────────────────────────▶ limited
//	(detector) ◀─────────────────────────────────────── (controller)
//	           nothing was refused for 5 s, or requests
//	           are as slow without their queue
//
// The detector tells a queue from a healthy slowdown. The controller sizes the limit by
// Little's law, from the backend's throughput and its latency without a queue. While a
// critical route is overloaded, the ordinary ones that have slowed with it back off.
// Each endpoint of a mounted router gets a Route of its own: see endpoints.
//
// # In the scheduler
//
// When the CPU is short, requests wait in Go's run queue, mostly before any handler sees
// them, and liveness probes wait with them. The process has one cpuGuard, which watches
// that queue for all of its servers.
//
// # Locks and goroutines
//
// Requests drive every decision. The Limiter, its endpoints, each Route and the cpuGuard have one lock each,
// and none is held while another is taken or an [Event] is reported. The only goroutine
// belongs to a timer of the cpuGuard, which runs while the CPUs are busy and requests come.
// It takes one turn in the run queue and ends, so nobody waits for it.
package limiter
