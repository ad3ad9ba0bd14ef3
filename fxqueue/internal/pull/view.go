package pull

import "github.com/nats-io/nats.go/jetstream"

// Info returns what the last look found of the durable, or nil if it is missing. Each
// look that succeeds brings a new value, which the caller must not change.
func (f *Feed) Info() *jetstream.ConsumerInfo {
	info, _ := f.binding.state()
	return info
}

// Look asks for a look at the durable, and returns a channel that is closed when
// that has ended. Those who ask within one Timers.Tick share a look.
func (f *Feed) Look() <-chan struct{} { return f.binding.look() }
