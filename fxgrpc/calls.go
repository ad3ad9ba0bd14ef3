package fxgrpc

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/fxgrace/fxgrace/fxdrain"
)

// calls admits and counts the calls of both backends. guard.go runs them.
type calls struct {
	log      *zap.Logger
	timeout  time.Duration
	draining <-chan struct{}
	counter  *fxdrain.Counter
	refusals throttle

	running   sync.WaitGroup // the handlers' goroutines
	cancelled chan struct{}  // closed at the work deadline

	// Written only before the server starts, under mu.
	methods  map[string]*method
	declared []string

	mu             sync.Mutex
	unary, streams slots
	abandoned      bool
}

// slots is a concurrency limit that never queues. It only counts unless limit is positive.
type slots struct{ limit, used int }

// method is one method's counts, which calls.mu guards.
type method struct {
	name  string
	slots *slots

	running, shed, timedOut, panicked int
}

// unknownMethod stands for all that a grpc.UnknownServiceHandler serves, whose names are the client's choice.
const unknownMethod = "(unknown)"

func newCalls(o Options, seq *fxdrain.Sequence, log *zap.Logger) *calls {
	c := &calls{
		log: log, timeout: o.CallTimeout, draining: seq.Draining(), counter: seq.Counter("calls"), cancelled: make(chan struct{}),
		unary: slots{limit: o.MaxInFlight}, streams: slots{limit: o.MaxStreams},
	}
	c.methods = map[string]*method{unknownMethod: {name: unknownMethod, slots: &c.streams}}
	return c
}

func fullName(desc *grpc.ServiceDesc, method string) string {
	return "/" + desc.ServiceName + "/" + method
}

func (c *calls) declare(desc *grpc.ServiceDesc) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.declared = append(c.declared, desc.ServiceName)
	add := func(name string, s *slots) { c.methods[name] = &method{name: name, slots: s} }
	for _, m := range desc.Methods {
		add(fullName(desc, m.MethodName), &c.unary)
	}
	for _, s := range desc.Streams {
		add(fullName(desc, s.StreamName), &c.streams)
	}
}

func (c *calls) services() []string { return c.declared }

func (c *calls) method(name string) *method {
	if m, ok := c.methods[name]; ok {
		return m
	}
	return c.methods[unknownMethod]
}

// admit takes a slot, which end gives back, or returns the status of a refusal.
func (c *calls) admit(m *method) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.abandoned: // it was on its way at the work deadline, and fails like those that were running
		c.counter.AddAbandoned(1)
		return errShuttingDown
	case m.slots.limit > 0 && m.slots.used >= m.slots.limit:
		m.shed++
		return errOverloaded
	}
	m.slots.used++
	m.running++
	c.running.Add(1)
	return nil
}

// end frees a call's slot and delivers its answer in one step, so a call that
// abandon does not name has its answer already. result must have room.
func (c *calls) end(m *method, result chan<- error, answer error) {
	defer c.running.Done()
	c.mu.Lock()
	m.slots.used--
	m.running--
	result <- answer
	finished := !c.abandoned
	c.mu.Unlock()
	if finished {
		c.counter.AddFinished(1)
	}
}

// count adds one to a method's count.
func (c *calls) count(n *int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	*n++
}

// snapshot returns a copy of each method's counts, by name.
func (c *calls) snapshot() []method {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.copyMethods()
}

// copyMethods needs c.mu.
func (c *calls) copyMethods() (methods []method) {
	for _, name := range slices.Sorted(maps.Keys(c.methods)) {
		methods = append(methods, *c.methods[name])
	}
	return methods
}

// abandon admits no more calls, counts those that are running as abandoned, and names them.
func (c *calls) abandon() (names []string) {
	c.mu.Lock()
	c.abandoned = true
	methods := c.copyMethods()
	c.mu.Unlock()
	for _, m := range methods {
		if m.running > 0 {
			c.counter.AddAbandoned(m.running)
			names = append(names, fmt.Sprintf("%s (%d)", m.name, m.running))
		}
	}
	return names
}

// cancelAll cancels the running handlers, and answers their clients without waiting for them.
func (c *calls) cancelAll() { close(c.cancelled) }

// Draining returns a channel that is closed when the server begins to drain. ctx
// is a call's context, or derives from one. A stream that would otherwise go on
// should then return, so that its client reconnects elsewhere. For any other
// context the channel is nil, and so never ready.
func Draining(ctx context.Context) <-chan struct{} {
	draining, _ := ctx.Value(drainingKey{}).(<-chan struct{})
	return draining
}

type drainingKey struct{}
