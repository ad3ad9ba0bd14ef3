package fxdrain

import "fmt"

// Phase is a hook's place in the sequence. A stop runs the phases in the order
// of the constants and a start in the opposite order, whatever depends on what.
type Phase int

const (
	// Readiness is for telling others to send work here, or to stop sending it.
	Readiness Phase = iota
	// Consumers is for whatever pulls work. It stops at once, module beside module.
	Consumers
	// Servers is for whatever is sent work. It stops after [Options.Delay], module
	// beside module and beside the consumers.
	Servers
	// Workers is for background work, which handlers may need until they are done.
	Workers
	// Resources holds every hook that names no phase, such as a pool's.
	Resources
	// Telemetry is for what watches all the others: admin ports and exporters. Its
	// OnStop hooks share a few seconds, and one that fails is logged and leaves the stop clean.
	Telemetry
)

// String returns the name of the constant.
func (p Phase) String() string {
	if p < Readiness || p > Telemetry {
		return fmt.Sprintf("Phase(%d)", int(p))
	}
	return [...]string{"Readiness", "Consumers", "Servers", "Workers", "Resources", "Telemetry"}[p]
}
