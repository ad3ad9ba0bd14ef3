package pull

import (
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/durable"
	"github.com/fxgrace/fxgrace/fxqueue/internal/ledger"
)

const (
	// lookAhead sizes the buffer: it holds what the workers can start in that time.
	lookAhead = 100 * time.Millisecond
	// MaxAhead is the most messages that a feed buffers, however fast its workers are.
	MaxAhead = 2000
	// maxHeld bounds memory when the server delivers but never confirms acks.
	maxHeld = 1 << 18

	// sharedBytes is divided among an app's consumers, for their buffers and open
	// pulls. largeBytes is for messages on their way that fit no such share.
	// Together they are half of the 64 MiB at which the server drops a client.
	sharedBytes = 16 << 20
	largeBytes  = 16 << 20
	// envelopeBytes allows for a message's subjects, which the server's payload limit leaves out.
	envelopeBytes = 8 << 10
	// largeExpiry is short because the server has such a message ready, and other consumers wait their turn.
	largeExpiry = 50 * time.Millisecond
	// maxLag bounds window.lag, since a stop waits for the open pull.
	maxLag = 2 * time.Second
)

// pace is the moving average of the time that a consumer's handler takes. Of two
// workers that add at once one may be lost, which an average can bear.
type pace struct{ took atomic.Int64 }

func (p *pace) add(took time.Duration) {
	average := time.Duration(p.took.Load())
	if average == 0 {
		average = took
	}
	p.took.Store(int64(max(average+(took-average)/8, 1)))
}

// forget starts the average again. It is for when the average has proved far too hopeful.
func (p *pace) forget() { p.took.Store(0) }

// ahead is how many messages to hold beyond one for each worker.
func (p *pace) ahead(workers int) int {
	took := p.took.Load()
	if took == 0 {
		return 0
	}
	return int(min(MaxAhead, int64(workers)*int64(lookAhead)/took))
}

// Budget bounds what all of an app's consumers have buffered or asked for.
type Budget struct {
	share   int           // of each consumer
	largest int           // message that the server could send
	turns   chan struct{} // holds a value for each open pull that goes beyond its share
}

// NewBudget divides the bytes among so many feeds, on a server with that limit on payloads.
func NewBudget(consumers int, maxPayload int64) Budget {
	largest := int(maxPayload) + envelopeBytes
	return Budget{share: sharedBytes / max(consumers, 1), largest: largest, turns: make(chan struct{}, max(largeBytes/largest, 1))}
}

// window sizes one consumer's pulls. Only its source's goroutine uses it.
//
// A pull usually states its limit in bytes. The server ends it at the first
// message that does not fit, which has two drawbacks: a message may be larger than
// any limit we can give, and a redelivery that does not fit loses its place in
// line. In those cases the pull is limited by count, as if every message were the largest.
type window struct {
	budget  Budget
	workers int
	expiry  time.Duration // of an ordinary pull

	tooLarge     bool // the next message is unlikely to fit
	redeliveries bool // may be next

	// The server loads a message before it looks for a pull, and loads it again if that has expired
	// meanwhile. So after a large message, pulls last longer by twice the time that it seems to need.
	afterLarge bool
	lag        time.Duration
}

// plan returns a pull for up to room messages, whose Batch is zero if none may
// be sent. If needsTurn, it must hold one of the budget's turns while it is open.
func (w *window) plan(b ledger.Backlog, room int, t *durable.Terms) (request pullRequest, needsTurn bool) {
	request = pullRequest{Batch: min(room, t.MaxBatch), Expires: w.expiry, Group: t.Group}
	free := w.budget.share - b.Bytes
	byCount := w.tooLarge || w.redeliveries && w.workers == 1
	switch {
	case !byCount && free >= w.budget.share/2:
		request.MaxBytes = min(free, t.MaxBytes)
	case byCount && free >= w.budget.largest:
		request.Batch = min(request.Batch, free/w.budget.largest)
	// It starts at once, and so needs no buffer. Settling messages keep their bytes, so they may not pile up beyond the share.
	case byCount && (b.Busy() < w.workers || b.Active() < w.workers && free > 0):
		request.Batch, request.Expires, needsTurn = 1, largeExpiry, true
	default:
		request.Batch = 0
	}
	request.Expires = min(request.Expires+2*w.lag, t.MaxExpiry)
	return request, needsTurn
}

// learn takes the result of a pull. The server sends all redeliveries before any new message.
func (w *window) learn(request pullRequest, r pullResult, t *durable.Terms) {
	if r.err != nil {
		return
	}
	refused := r.overflowed && r.messages == 0
	w.tooLarge = refused || r.lastSize > min(w.budget.share/2, t.MaxBytes)
	w.redeliveries = r.lastRedelivered
	w.afterLarge = w.tooLarge || w.afterLarge && r.messages == 0
	switch {
	case !w.afterLarge:
		w.lag = 0
	case refused:
		w.lag = min(r.took, maxLag)
	case r.messages == 0:
		w.lag = min(max(r.took-request.Expires, 0), maxLag)
	}
}
