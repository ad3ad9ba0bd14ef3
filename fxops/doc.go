// Package fxops furnishes the admin port for the platform and for the person on call.
// List [Module] beside fxdrain.Module and fxhealth.Module, in place of fxhttp.Admin:
//
//	fx.New(fxdrain.Module, fxhealth.Module, fxops.Module).Run()
//
// These routes are open:
//
//	GET /health/live, /health/ready, /health/startup
//	GET /metrics
//
// These need "Authorization: Bearer" and ADMIN_TOKEN, and answer 404 if no token is set:
//
//	     /queue/…            fxqueue's Client.Handler, in an app that has fxqueue.Module
//	POST /rotation/out, /in  fail the ready probe, and let it pass again
//	GET  /debug/pprof/…      profiles and execution traces
//
// The port has no TLS, so keep it private. Add routes of your own with fxhttp.AsAdminRoute.
// The token does not guard those.
//
// # Metrics
//
// /metrics has every module's instruments, the main figures of the process and of the Go
// runtime, and whatever the app makes with [MeterProvider]. If the app provides a
// metric.MeterProvider of its own, the modules report to that as well. Metrics are
// collected by the request that asks for them, so the package runs no goroutine.
//
// Nothing is registered on http.DefaultServeMux, which an app may be serving to the public.
// That rules out importing net/http/pprof, and Prometheus's client_golang, which imports
// expvar. So /metrics does not have what an app registers with client_golang.
package fxops
