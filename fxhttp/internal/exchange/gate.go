package exchange

import (
	"bufio"
	"cmp"
	"net"
	"net/http"

	"github.com/fxgrace/fxgrace/fxhttp/internal/headers"
)

// This file makes a call the layer behind the handler's writer: a gate that is
// open for as long as what the handler writes can reach the client.

func (c *call) headerMap() http.Header { return c.next.Header() }

// writeHeader only notes a final status. net/http would not send it yet either, and until
// it is passed on, a panic or a timeout can still have its own.
func (c *call) writeHeader(status int) {
	if isInformational(status) {
		if !c.hasStatus() && c.acquire(false) == nil {
			c.next.WriteHeader(status)
		}
		return
	}
	held := headers.Hold(c.next.Header())
	c.x.mu.Lock()
	defer c.x.mu.Unlock()
	if c.status == 0 && !c.begun && c.err == nil {
		c.status, c.held = int16(status), held
	}
}

func (c *call) hasStatus() bool {
	c.x.mu.Lock()
	defer c.x.mu.Unlock()
	return c.status != 0 || c.begun
}

func (c *call) acquire(begin bool) error {
	c.x.mu.Lock()
	begun, status := c.begun, c.status
	c.x.mu.Unlock()
	if begin && !begun && status < http.StatusMultipleChoices && headers.IsEventStream(c.next.Header()) {
		if err := c.takeStreamSlot(); err != nil {
			return err
		}
		c.x.locked(c.beginEventsLocked)
	}

	c.x.mu.Lock()
	err := c.writableLocked()
	first := err == nil && begin && !c.begun
	if first {
		c.begun = true
		c.ctx.Acknowledge()
	}
	if soft := c.hasDefaultTimeoutLocked(); err == nil && begin && (first || soft) {
		c.clock.moved, c.clock.writing = now(), soft
	}
	c.x.mu.Unlock()

	if first && status != 0 { // otherwise middleware gets the Write alone, and may sniff its type
		c.held.WriteHeader(c.next, int(status))
	}
	return err
}

// writableLocked returns why the handler may not write. What it says on seeing that
// its time has run out is no answer.
func (c *call) writableLocked() error {
	err := cmp.Or(c.err, c.x.response.writableLocked())
	if err == nil && !c.begun && c.hasExpiredLocked() {
		return http.ErrHandlerTimeout
	}
	return err
}

func (c *call) hasDefaultTimeoutLocked() bool {
	return c.clock.due != 0 && !c.policy.HardTimeout && !c.clock.expired
}

// release has only the clock to move: no other goroutine uses the middleware's writer.
func (c *call) release() {
	c.x.mu.Lock()
	defer c.x.mu.Unlock()
	if c.clock.writing {
		c.clock.moved, c.clock.writing = now(), false
	}
}

func (c *call) hijack() (net.Conn, *bufio.ReadWriter, error) {
	if err := c.takeStreamSlot(); err != nil {
		return nil, nil, err
	}
	if err := c.acquire(c.hasStatus()); err != nil {
		return nil, nil, err
	}
	conn, buffered, err := http.NewResponseController(c.next).Hijack()
	if err == nil { // it fails behind middleware whose writer has no Hijack
		c.x.locked(c.beginStreamLocked)
	}
	return conn, buffered, err
}
