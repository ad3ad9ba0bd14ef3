package fxgrpc

import (
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/limiter"
	"github.com/fxgrace/fxgrace/internal/serve"
)

// calls admits, runs and counts the calls of every backend, so the limits hold across
// them, and the drain has one place to wait. The health service does not pass through it.
type calls struct {
	log      *zap.Logger
	timeout  time.Duration
	limits   *serve.LimitLog
	counter  *fxdrain.Counter
	refusals serve.Throttle
	limiter  *limiter.Limiter // nil unless Options.Adaptive

	running   sync.WaitGroup // the handlers' goroutines
	cancelled chan struct{}  // closed at the work deadline

	// Written only before the server starts, under mu.
	methods  map[string]*serve.Endpoint
	adaptive map[*serve.Endpoint]*limiter.Route
	declared []string

	// mu is held while a slot is taken or freed, so that abandon sees each call either
	// as running or as answered.
	mu             sync.Mutex
	unary, streams serve.Slots
	abandoned      bool
}

// unknownMethod stands for all that a grpc.UnknownServiceHandler serves, whose names are the client's choice.
const unknownMethod = "(unknown)"

func newCalls(o Options, seq *fxdrain.Sequence, log *zap.Logger) *calls {
	c := &calls{
		log: log, timeout: o.CallTimeout, limits: &serve.LimitLog{Log: log}, counter: seq.Counter("calls"), cancelled: make(chan struct{}),
		unary: serve.Slots{Limit: o.MaxInFlight}, streams: serve.Slots{Limit: o.MaxStreams},
	}
	c.methods = map[string]*serve.Endpoint{unknownMethod: {Name: unknownMethod, Shared: &c.streams}}
	if o.Adaptive {
		c.limiter, c.adaptive = serve.NewLimiter(log, "method", seq.UnderTest()), map[*serve.Endpoint]*limiter.Route{}
	}
	return c
}

func fullName(desc *grpc.ServiceDesc, method string) string {
	return "/" + desc.ServiceName + "/" + method
}

// declare adds the methods of a service, so that each has its counts from the start.
func (c *calls) declare(desc *grpc.ServiceDesc) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.declared = append(c.declared, desc.ServiceName)
	add := func(name string, s *serve.Slots) { c.methods[name] = &serve.Endpoint{Name: name, Shared: s} }
	for _, m := range desc.Methods {
		name := fullName(desc, m.MethodName)
		if add(name, &c.unary); c.limiter != nil {
			c.adaptive[c.methods[name]] = c.limiter.Route(name, false)
		}
	}
	for _, s := range desc.Streams {
		add(fullName(desc, s.StreamName), &c.streams)
	}
}

func (c *calls) services() []string { return c.declared }

func (c *calls) method(name string) *serve.Endpoint {
	if m, ok := c.methods[name]; ok {
		return m
	}
	return c.methods[unknownMethod]
}

// admit takes a slot, which end gives back, or returns the status of a refusal.
func (c *calls) admit(m *serve.Endpoint) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.abandoned: // it was on its way at the work deadline, and fails like those that were running
		c.counter.AddAbandoned(1)
		return errShuttingDown
	case !m.Take():
		m.Shed.Add(1)
		return errOverloaded
	}
	c.running.Add(1)
	return nil
}

// end frees a call's slot and delivers its answer in one step, so a call that
// abandon does not name has its answer already. result must have room.
func (c *calls) end(m *serve.Endpoint, result chan<- error, answer error) {
	defer c.running.Done()
	c.mu.Lock()
	m.Free()
	result <- answer
	finished := !c.abandoned
	c.mu.Unlock()
	if finished {
		c.counter.AddFinished(1)
	}
}

func (c *calls) endpoints() []*serve.Endpoint {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.methods))
}

// abandon admits no more calls, counts those that are running as abandoned, and names them.
func (c *calls) abandon() (names []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.abandoned = true
	running := serve.CountRunning(slices.Collect(maps.Values(c.methods)))
	c.counter.AddAbandoned(running.Total())
	return running.Names()
}

// cancelAll cancels the running handlers, and answers their clients without waiting for them.
func (c *calls) cancelAll() { close(c.cancelled) }
