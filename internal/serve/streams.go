package serve

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/internal/event"
)

// maxTurns is how many groups the streams leave in. With 10,000 streams each has 40.
const maxTurns = 256

// Streams sends a server's streams away at a stop. A stream has no end of its own for
// the stop to wait for, so it is told to leave, and is ended when its grace is over.
//
// Their clients reconnect at once, and all together they would stampede the next server.
// So each stream has a [Turn], and both steps are spread over the turns:
//
//	SendAway   half of the grace, at most                    the grace
//	   |--------------|-----------------------------|--------------|
//	   turns are told to leave                      turns are over
//
// Streams keeps no list of streams, and does not close connections.
type Streams struct {
	work   context.Context
	timers Timers

	mu     sync.Mutex
	turns  []*Turn // that new streams get
	next   int
	closed bool // the turns are no longer renewed
}

// Turn is a group of streams that leave together.
type Turn struct {
	// Leave is closed when they should say goodbye and return.
	Leave <-chan struct{}
	// Over ends when their grace does.
	Over context.Context

	tell, end func()
	open      atomic.Int64
}

// Join counts a stream that has begun, until Part. Only such turns take time in the spread.
func (t *Turn) Join() { t.open.Add(1) }

// Part undoes Join.
func (t *Turn) Part() { t.open.Add(-1) }

func (t *Turn) isStaying() bool { return t.open.Load() > 0 && !event.Fired(t.Leave) }

// NewStreams returns a Streams whose every grace ends with work at the latest.
func NewStreams(work context.Context, timers Timers) *Streams {
	return &Streams{work: work, timers: timers}
}

// Turn returns the turn for a new stream.
func (s *Streams) Turn() *Turn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.turns[0]
	}
	if s.next %= maxTurns; s.next == len(s.turns) {
		s.turns = append(s.turns, s.newTurn())
	}
	s.next++
	return s.turns[s.next-1]
}

func (s *Streams) newTurn() *Turn {
	leave := make(chan struct{})
	over, end := context.WithCancel(s.work)
	return &Turn{Leave: leave, Over: over, tell: func() { close(leave) }, end: end}
}

// SendAway begins the grace of the streams that are open, and returns at once.
// Those that begin later stay until the next call.
func (s *Streams) SendAway(grace time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sendAwayLocked(grace)
}

// Close is the last SendAway. A stream that begins later is told to leave at once.
func (s *Streams) Close(grace time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sendAwayLocked(grace)
	last := s.newTurn()
	last.tell()
	time.AfterFunc(grace, last.end)
	s.turns, s.closed = []*Turn{last}, true
}

func (s *Streams) sendAwayLocked(grace time.Duration) {
	var inUse []*Turn
	for _, t := range s.turns {
		if t.isStaying() {
			inUse = append(inUse, t)
		} else {
			t.tell()
			time.AfterFunc(grace, t.end)
		}
	}
	for i, t := range inUse {
		interval := min(s.timers.Turn, grace/2/time.Duration(len(inUse)))
		time.AfterFunc(time.Duration(i)*interval, t.tell)
		time.AfterFunc(grace-time.Duration(len(inUse)-1-i)*interval, t.end)
	}
	s.turns, s.next = nil, 0
}

// Staying says whether a stream is open that no SendAway has covered.
func (s *Streams) Staying() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.turns, (*Turn).isStaying)
}
