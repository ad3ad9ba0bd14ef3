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

// Drop settles a message that the server has since given to another replica. It says
// nothing, since a NAK would take the message from that replica too.
func (d Delivery) Drop() { d.acks.count(d.acks.ledger.Release(d.entry)) }
