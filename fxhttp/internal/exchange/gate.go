package exchange

import (
	"bufio"
	"cmp"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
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
	held := holdHeader(c.next.Header())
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
	err := cmp.Or(c.err, c.x.response.writableLocked())
	if err == nil && !c.begun {
		// The context's timer may be ahead of ours, and what a handler says on seeing it is no answer.
		if c.timeLeft = c.ctx.timeLeft(); c.timeLeft <= 0 {
			err = http.ErrHandlerTimeout
		}
	}
	first := err == nil && begin && !c.begun
	if first {
		c.begun = true
		c.ctx.checked.Store(false)
	}
	status := c.status
	c.x.mu.Unlock()

	if first && status != 0 { // otherwise middleware gets the Write alone, and may sniff its type
		c.held.writeHeader(c.next, int(status))
	}
	if first && isEventStream(c.next.Header()) {
		c.report(Answered)
	}
	return err
}

// release has nothing to give back: no other goroutine uses the middleware's writer.
func (c *call) release() {}

func (c *call) hijack() (net.Conn, *bufio.ReadWriter, error) {
	if err := c.acquire(c.hasStatus()); err != nil {
		return nil, nil, err
	}
	conn, buffered, err := http.NewResponseController(c.next).Hijack()
	if err == nil {
		c.report(Answered)
	}
	return conn, buffered, err
}

func isEventStream(h http.Header) bool {
	types := h["Content-Type"]
	if len(types) == 0 {
		return false
	}
	mediaType, _, _ := strings.Cut(types[0], ";")
	return strings.EqualFold(strings.TrimSpace(mediaType), "text/event-stream")
}

// heldHeader is the headers as they were at a WriteHeader that is being held back. Under
// net/http later changes count only as trailers. It is a slice, which costs less than a map.
type heldHeader []headerField

type headerField struct {
	name   string
	values []string
}

func holdHeader(h http.Header) heldHeader {
	held := make(heldHeader, 0, len(h))
	for name, values := range h {
		held = append(held, headerField{name, values})
	}
	return held
}

// writeHeader passes on the status with these headers, and then puts the later changes back.
func (held heldHeader) writeHeader(w http.ResponseWriter, status int) {
	h := w.Header()
	if len(h) != len(held) || slices.ContainsFunc(held, func(f headerField) bool { return !slices.Equal(h[f.name], f.values) }) {
		defer maps.Copy(h, maps.Clone(h))
		clear(h)
		for _, f := range held {
			h[f.name] = f.values
		}
	}
	w.WriteHeader(status)
}
