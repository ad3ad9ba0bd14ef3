// Package fxfatal turns a failure outside a request into a clean drain and a
// non-zero exit.
//
// List [Module] in fx.New and take a [*Supervisor].
//
// # Which method
//
// Start background work with [Supervisor.Go], periodic work with [Supervisor.Every],
// and a job that the app exists to run with [Supervisor.Once]. Report a failure that
// the service cannot outlive with [Supervisor.Fail]. Wrap a callback that another
// library will call with [Supervisor.Guard]. Build the logger with
// [Supervisor.FatalHook] if anything calls logger.Fatal. In a test, read the cause
// from [Supervisor.Err].
//
// # How it works
//
// The supervisor has two groups of goroutines: the workers, which stop in fxdrain's
// Workers phase, and periodic runs, which stop with the consumers. Each group has one
// lock, over its set of tasks, and an OnStop hook that waits for them or logs their
// stacks. A failure is logged and handed to fxdrain.Sequence.Stop, which does the
// rest. Nothing is restarted. A timer watches each periodic run, which waits for it, and
// the outcome goes into a record that fxhealth's probe and the metrics read.
//
// # What cannot be drained
//
// Go lets nobody recover a panic in another goroutine. One in a goroutine that
// was started with a plain go statement ends the process at once, with no drain.
// So does a fatal error of the runtime. Both leave their cause on standard error,
// and os.Exit leaves no trace at all.
package fxfatal
