package ledger

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// Ledger holds one consumer's messages, each with a payload of type T that it
// never looks at. It is safe for concurrent use.
type Ledger[T any] struct {
	limit     int // of waiting messages
	startable chan struct{}
	room      chan struct{}

	mu        sync.Mutex
	now       time.Duration  // as of the last tick
	held      heldEntries[T] // those that the server must hear of
	waiting   []*Entry[T]    // in order of arrival
	unwanted  []*Entry[T]
	running   int
	settling  int
	bytes     int  // of the messages that are waiting, settling or unwanted
	lowWater  int  // see NotifyAt
	suspended bool // no message starts
	closed    bool // no message is added or started
	swept     bool // the stop has counted all that is unfinished
}

// New returns a ledger in which at most limit messages wait for a worker.
func New[T any](limit int) *Ledger[T] {
	return &Ledger[T]{limit: limit, startable: make(chan struct{}, 1), room: make(chan struct{}, 1)}
}

// Startable wakes one worker when Start may have a message for it.
func (l *Ledger[T]) Startable() <-chan struct{} { return l.startable }

// Room wakes the goroutine that pulls: see NotifyAt. It also does so when a message is put back.
func (l *Ledger[T]) Room() <-chan struct{} { return l.room }

// Repeat says whether m is already in hand, because an outage kept our
// heartbeats or our ack from the server. The first delivery's outcome then
// stands for both.
func (l *Ledger[T]) Repeat(m Arrival) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	first := l.held.get(m.Sequence)
	if first == nil || first.arrival.Stored != m.Stored {
		return false
	}
	first.arrival.Reply = m.Reply
	return true
}

// Add queues m for a worker. It refuses when the ledger is closed or full.
func (l *Ledger[T]) Add(m Arrival, payload T) bool {
	e := &Entry[T]{arrival: m, payload: payload}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || len(l.waiting) >= l.limit {
		return false
	}
	e.arrived, e.told = l.now, l.now
	l.held.put(e)
	l.waiting = append(l.waiting, e)
	l.bytes += m.Size
	l.wakeWorker()
	return true
}

// Start returns the next message to run, or a nil entry if there is none for now.
func (l *Ledger[T]) Start() (payload T, _ *Entry[T]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.canStart() {
		return payload, nil
	}
	e := l.waiting[0]
	l.waiting[0], l.waiting = nil, l.waiting[1:]
	payload, e.payload, e.stage = e.payload, payload, stageRunning
	l.running++
	l.bytes -= e.arrival.Size
	l.wakeWorker()
	l.signalRoom()
	return payload, e
}

// canStart says whether the first waiting message may run. The caller holds mu.
// Nothing overtakes an unwanted message, so that a single worker keeps its order.
func (l *Ledger[T]) canStart() bool {
	return len(l.waiting) > 0 && len(l.unwanted) == 0 && !l.closed && !l.suspended
}

// wakeWorker wakes one worker if it has something to start. The caller holds mu.
// Each worker that wakes passes the signal on.
func (l *Ledger[T]) wakeWorker() {
	if l.canStart() {
		wait.Signal(l.startable)
	}
}

// LeftWorker notes that e's worker has moved on. It does nothing if e is settled.
func (l *Ledger[T]) LeftWorker(e *Entry[T]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e.stage == stageRunning {
		l.move(e, stageSettling)
	}
}

// Ack settles e for good. It stays in the ledger until the server has confirmed that.
func (l *Ledger[T]) Ack(e *Entry[T], kind Kind) Settlement {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.move(e, stageAcking)
	e.kind, e.told = kind, l.now
	return Settlement{e.notice(), e.held, l.swept}
}

// Release forgets e, which the server is to deliver again.
func (l *Ledger[T]) Release(e *Entry[T]) Settlement {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.move(e, stageDone)
	return Settlement{e.notice(), l.held.remove(e), l.swept}
}

// PutBack leaves e for TakeBack. If it returns true, the sweep is over, and the
// caller must call TakeBack itself.
func (l *Ledger[T]) PutBack(e *Entry[T]) (late bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unwanted = append(l.unwanted, e)
	l.move(e, stageUnwanted)
	wait.Signal(l.room)
	return l.swept
}

// move takes e from running or settling to a later stage. The caller holds mu.
func (l *Ledger[T]) move(e *Entry[T], to stage) {
	switch e.stage {
	case stageRunning:
		l.running--
	case stageSettling:
		l.settling--
		l.bytes -= e.arrival.Size
	default:
		panic("fxqueue: a message was settled twice")
	}
	if e.stage = to; to == stageSettling {
		l.settling++
	}
	if to == stageSettling || to == stageUnwanted {
		l.bytes += e.arrival.Size
	}
	l.signalRoom()
}

// signalRoom wakes the puller once few enough messages are waiting or running. The caller holds mu.
func (l *Ledger[T]) signalRoom() {
	if len(l.waiting)+l.running <= l.lowWater {
		wait.Signal(l.room)
	}
}

// TakeBack forgets the messages that are waiting or unwanted, and returns them
// in stream order, for the caller to hand back to the server.
func (l *Ledger[T]) TakeBack() []Notice {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.takeIdle()
}

// Sweep is the stop's last TakeBack, and closes the ledger. taken counts the
// messages that it took, and unsettled those that are still running or settling.
func (l *Ledger[T]) Sweep() (back []Notice, taken, unsettled int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed, l.swept = true, true
	taken = len(l.waiting) + len(l.unwanted)
	return l.takeIdle(), taken, l.running + l.settling
}

// takeIdle is TakeBack for a caller that holds mu.
func (l *Ledger[T]) takeIdle() (back []Notice) {
	for _, e := range slices.Concat(l.unwanted, l.waiting) {
		l.bytes -= e.arrival.Size
		if e.stage = stageDone; l.held.remove(e) {
			back = append(back, e.notice())
		}
	}
	l.unwanted, l.waiting = nil, nil
	slices.SortFunc(back, func(a, b Notice) int { return cmp.Compare(a.Sequence, b.Sequence) })
	return back
}

// Confirm takes the server's word that it has the ack of one message.
func (l *Ledger[T]) Confirm(sequence uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e := l.held.get(sequence); e != nil && e.stage == stageAcking {
		l.held.remove(e)
	}
}

// ConfirmUpTo takes the server's word that it has every ack up to floor.
func (l *Ledger[T]) ConfirmUpTo(floor uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held.removeIf(func(e *Entry[T]) bool { return e.arrival.Sequence <= floor && e.stage == stageAcking })
}

// Disown is for a durable that has been deleted. Its messages still run, but the
// server is told no more of them: an ack could settle another message of its
// successor. Those stored since the successor was made can only be the successor's.
func (l *Ledger[T]) Disown(successorMade uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held.removeIf(func(e *Entry[T]) bool { return e.arrival.Stored < successorMade })
}

// Tick sets the clock, which may count from any moment.
func (l *Ledger[T]) Tick(now time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.now = now
}

// Reminders returns the heartbeats and the repeated acks that are due.
func (l *Ledger[T]) Reminders(heartbeat, resend time.Duration) (due []Notice) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for e := range l.held.all() {
		every := heartbeat
		if e.stage == stageAcking {
			every = resend
		}
		if l.now-e.told >= every {
			e.told = l.now
			due = append(due, e.notice())
		}
	}
	return due
}

// Suspend keeps waiting messages from starting, so that they can be handed back, or lets them start again.
func (l *Ledger[T]) Suspend(suspended bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.suspended = suspended
	l.wakeWorker()
}

// Close ends all adding and starting.
func (l *Ledger[T]) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
}

// NotifyAt has Room signalled whenever a message moves on and leaves at most
// active messages waiting or running.
func (l *Ledger[T]) NotifyAt(active int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lowWater = active
}

// Backlog returns a snapshot of the messages in hand.
func (l *Ledger[T]) Backlog() Backlog {
	l.mu.Lock()
	defer l.mu.Unlock()
	b := Backlog{Waiting: len(l.waiting), Running: l.running, Settling: l.settling, Unwanted: len(l.unwanted), Held: l.held.count, Bytes: l.bytes}
	if len(l.waiting) > 0 {
		b.Longest = l.now - l.waiting[0].arrived
	}
	return b
}

// Unconfirmed counts the acks that the server has yet to confirm.
func (l *Ledger[T]) Unconfirmed() (n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for e := range l.held.all() {
		if e.stage == stageAcking {
			n++
		}
	}
	return n
}
