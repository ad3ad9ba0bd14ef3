package pull

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/durable"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// binding decides when to look at the durable: now and then, and when another part
// asks. A look brings the terms that the other parts must obey, the ack floor that
// confirms fast acks, and any sign of a deletion.
type binding struct {
	durable *durable.Durable
	timers  durable.Timers
	wanted  chan struct{} // asks watch for a look

	mu     sync.Mutex
	looked chan struct{} // closed at the end of the next look to begin
}

func (b *binding) terms() *durable.Terms { return b.durable.State().Terms }

// state returns what the last look found. info is nil while the durable is missing.
func (b *binding) state() (info *jetstream.ConsumerInfo, fault error) {
	s := b.durable.State()
	return s.Info, s.Fault
}

// lookSoon asks for a look. Those who ask within one tick share it.
func (b *binding) lookSoon() { wait.Signal(b.wanted) }

// look is lookSoon, with a channel that is closed once a look that began after the call has ended.
func (b *binding) look() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lookSoon()
	return b.looked
}

// watch calls look whenever one is due, until ctx ends.
func (b *binding) watch(ctx context.Context, look func(context.Context)) {
	for wait.Sleep(ctx, b.timers.Tick) {
		select {
		case <-b.wanted:
		case <-time.After(b.timers.Watch):
		case <-ctx.Done():
			return
		}
		b.mu.Lock()
		looked := b.looked
		b.looked = make(chan struct{})
		b.mu.Unlock()
		look(ctx)
		close(looked)
	}
}
