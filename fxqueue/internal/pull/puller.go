package pull

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

const (
	pinHeader = "Nats-Pin-Id"
	// pullToken starts the last token of a pull's reply subject. That of an ack is a number.
	pullToken = "p"
)

var (
	errUnanswered     = errors.New("the server's answer to a pull did not arrive")
	errServerShutdown = errors.New("the server is shutting down")
	errNewLeader      = errors.New("a change of the consumer's leader ended a pull")
)

// pullRequest is the body of a pull, as the server reads it.
type pullRequest struct {
	Batch    int           `json:"batch"`
	MaxBytes int           `json:"max_bytes,omitempty"`
	Expires  time.Duration `json:"expires"`
	Group    string        `json:"group,omitempty"`
	Pin      string        `json:"id,omitempty"`
}

// puller sends pull requests and works out when each has ended. Only one is open
// at a time, because a delivery does not say which request it answers.
type puller struct {
	link    *broker.Link
	config  *Config
	binding *binding
	doubts  *doubts
	subject string
	right   string // the subject as a denial names it
	inbox   string // prefix of the subjects that the server answers on

	mu       sync.Mutex
	sent     int
	open     *pull     // nil between pulls
	pin      string    // our claim on a consumer with a pinned client
	received int64     // deliveries, over all pulls
	lastTurn uint64    // of the latest of them
	lastBusy time.Time // when the last pull ended that brought any
}

// pull is one request. The puller's mu guards it.
type pull struct {
	token    string // ends its reply subject
	expected int    // messages: the batch, until the server says that it sent fewer
	bytes    int    // that it may still bring, if it has such a limit
	limited  bool
	sent     time.Time
	expires  time.Duration // after it reaches the server
	others   int64         // deliveries that had gone to other replicas when it was sent
	timeout  *time.Timer
	heard    bool // a message has come since the timeout was set
	result   pullResult
	ended    chan pullResult
}

// pullResult is what a pull brought.
type pullResult struct {
	err             error // nil if it was filled or expired
	took            time.Duration
	messages        int
	overflowed      bool // it ended at a message that did not fit
	lastSize        int
	lastRedelivered bool
}

func newPuller(link *broker.Link, config *Config, binding *binding, doubts *doubts) *puller {
	p := &puller{link: link, config: config, binding: binding, doubts: doubts}
	p.subject, p.right = link.PullSubject(config.Durable.Stream, config.Durable.Name)
	return p
}

// send opens a pull, and returns the channel that gets its result.
func (p *puller) send(request pullRequest) <-chan pullResult {
	opened := &pull{
		expected: request.Batch, bytes: request.MaxBytes, limited: request.MaxBytes > 0,
		sent: time.Now(), expires: request.Expires, ended: make(chan pullResult, 1),
	}
	info, _ := p.binding.state()
	p.mu.Lock()
	p.sent++
	opened.others = int64(p.lastTurn) - p.received
	if info != nil {
		opened.others = max(opened.others, int64(info.Delivered.Consumer)-p.received)
	}
	request.Pin, opened.token = p.pin, pullToken+strconv.Itoa(p.sent)
	opened.timeout = time.AfterFunc(request.Expires+p.config.Timers.Overdue, func() { p.timedOut(opened) })
	p.open = opened
	p.link.CountPulls(1)
	p.mu.Unlock()

	if err := p.publish(request, opened.token); err != nil {
		p.fail(err)
	}
	return opened.ended
}

func (p *puller) publish(request pullRequest, token string) error {
	if !p.link.Conn().IsConnected() {
		return broker.ErrDisconnected
	}
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	return p.link.Conn().PublishRequest(p.subject, p.inbox+token, body)
}

// timedOut runs when a pull's answer is overdue. On a slow link it or the pull may be
// queued behind other messages, so we give up only once a round trip has overtaken it.
func (p *puller) timedOut(late *pull) {
	if !p.overdue(late) {
		return
	}
	if p.link.Conn().IsConnected() {
		ctx, cancel := context.WithTimeout(p.link.Context(), p.config.Timers.SlowLink)
		defer cancel()
		if pinged := time.Now(); p.link.API(broker.Policy{Wait: p.config.Timers.SlowLink}).Ping(ctx) == nil {
			// The pull may have reached the server only just before the ping, and
			// its answer may be as slow as the ping's.
			wait.Sleep(ctx, late.expires+min(time.Since(pinged), p.config.Timers.Overdue)+p.config.Timers.Tick)
		}
	}
	if !p.overdue(late) {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open == late {
		p.endInDoubt(errUnanswered, time.Now())
	}
}

// overdue says whether a pull is open and silent. One whose messages are still coming gets more time.
func (p *puller) overdue(late *pull) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open == late && late.heard {
		late.heard = false
		late.timeout.Reset(p.config.Timers.Overdue)
		return false
	}
	return p.open == late
}

// fail ends the open pull, if there is one.
func (p *puller) fail(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open != nil {
		p.end(err)
	}
}

// end gives the open pull its result. There must be one, and the caller holds mu.
func (p *puller) end(err error) {
	p.open.timeout.Stop()
	p.open.result.err, p.open.result.took = err, time.Since(p.open.sent)
	if p.open.result.messages > 0 {
		p.lastBusy = time.Now()
	}
	p.open.ended <- p.open.result
	p.open = nil
	p.link.CountPulls(-1)
}

// endInDoubt is end for a pull of which the server has not said how many messages it sent.
// It can send no more after over.
func (p *puller) endInDoubt(err error, over time.Time) {
	p.doubts.raise(err, p.open.others, over, p.binding.terms().MaxAckWait)
	p.end(err)
}

// takePin moves the server's pin from a message's header to our next requests.
// It returns the bytes that the pin took, which the server adds after counting.
func (p *puller) takePin(msg *nats.Msg) (size int) {
	pin := msg.Header.Get(pinHeader)
	if pin == "" {
		return 0
	}
	msg.Header.Del(pinHeader)
	size = len(pinHeader + ": " + pin + "\r\n")
	if len(msg.Header) == 0 {
		size += len("NATS/1.0\r\n\r\n")
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pin = pin
	return size
}

// dropPin leaves the pin out of later requests, and returns it if we held one.
func (p *puller) dropPin() (pin string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	pin, p.pin = p.pin, ""
	return pin
}

// delivered counts a message towards the open pull. The server says nothing when
// a pull has reached either of its limits exactly.
func (p *puller) delivered(m Message, size int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.received, p.lastTurn = p.received+1, m.turn
	open := p.open
	if open == nil {
		return
	}
	open.heard = true
	open.bytes -= size
	open.result.messages++
	open.result.lastSize, open.result.lastRedelivered = size, m.Deliveries > 1
	if open.result.messages >= open.expected || open.limited && open.bytes <= 0 {
		p.end(nil)
	}
}

// status takes the server's word on why a pull has ended.
func (p *puller) status(token string, header nats.Header) {
	p.mu.Lock()
	defer p.mu.Unlock()
	open := p.open
	if open == nil || open.token != token {
		return
	}
	switch status, why := header.Get("Status"), header.Get("Description"); {
	case status == "408", status == "409" && why == "Batch Completed":
	case status == "409" && strings.Contains(why, "Exceeds MaxBytes"):
		open.result.overflowed = true
	case status == "423": // another client has the pin
		p.pin = ""
	case status == "409" && why == "Server Shutdown":
		// It cannot be asked for a while, and a stop should not wait for that if no messages were flowing.
		if open.result.messages == 0 && time.Since(p.lastBusy) > p.config.Timers.Expiry {
			p.end(errServerShutdown)
		} else {
			p.endInDoubt(errServerShutdown, time.Now().Add(open.expires))
		}
		return
	case status == "409" && why == "Leadership Change":
		p.endInDoubt(errNewLeader, time.Now())
		return
	case status == "503":
		p.end(errors.New("no server has the consumer"))
		return
	default:
		p.end(fmt.Errorf("the server ended a pull with %s %s", status, why))
		return
	}
	// On a cluster a status can overtake deliveries, and a broken link can lose
	// them. So the pull stays open until we have all that the server sent.
	unsent, err := strconv.Atoi(header.Get("Nats-Pending-Messages"))
	if open.expected -= unsent; err != nil || open.result.messages >= open.expected {
		p.end(nil)
	}
}

// state says whether a pull is open, and how many deliveries all of them have brought.
func (p *puller) state() (open bool, received int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.open != nil, p.received
}

// startOver is for a durable that has been deleted. Its successor counts its deliveries from one.
func (p *puller) startOver() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lastTurn = 0
	if p.open != nil {
		p.open.others = -p.received
	}
}
