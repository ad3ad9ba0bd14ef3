// Package fxhealth answers liveness, readiness and startup probes truthfully.
//
// List [Module] in fx.New. It opens no port: fxhttp.Module and fxhttp.Admin serve
// the probes, fxgrpc.Module answers gRPC's health service from them, and
// [Probes.Mount] puts them on any other router.
//
// # What the probes mean
//
// Live answers 200 for as long as the process can answer, and asks no dependency:
// a restart does not mend a database. Startup answers 200 once every OnStart hook
// has finished. Ready answers 200 when the app has started, every required check
// is up, nothing holds it back and it is not draining.
//
// # Checks
//
// Provide each [Check] with [AsCheck]. Checks run in the background, side by side,
// and probes only read their results, so no number of probes adds load to a
// dependency or waits for one. Make a check optional if the service is of use
// without its dependency: a required one takes every replica out at once.
// For a database use package sqlcheck, which does not take a busy pool for an outage.
//
// The start waits up to a second for the first run of the required checks, so that a healthy
// app is ready as soon as it has started. A check whose run hangs goes down when its last
// pass is MaxAge old. Checks stop when draining begins, and the probe shows their last state.
//
// [Probes.Watch] tells code when a check goes up or down, and [Probes.Recheck]
// whether it passes this moment.
//
// # Holding back
//
// [Probes.Hold] keeps the app not ready for a reason of its own.
//
// # How it works
//
// A monitor goroutine runs each check, counts its passes and failures, and publishes
// the result to [Probes], whose one lock guards all that a probe reads. Each run has a
// goroutine too, so that one that hangs cannot stop its monitor from saying so. Results
// age on a clock that leaves out the time for which the process was frozen. The module's
// OnStop waits for the monitors, and gives up on a hung run after a moment.
package fxhealth
