package serve

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

// Conn is a connection as the cap sees it. Only its protocol can tell whether it is in use.
type Conn interface {
	comparable
	// IdleSince says when the connection last had a request, and whether that is
	// so long ago that it may be evicted.
	IdleSince() (since time.Time, evictable bool)
	// Evict begins to close the connection, unless that could lose a request or a
	// response. It says whether it did. The connection's owner still calls Remove.
	Evict() bool
}

// CapConfig is the limit on a server's connections.
type CapConfig struct {
	Limit    int    // not positive is none
	Variable string // what an operator sets to change Limit
	Log      *zap.Logger
	Timers   Timers
}

// Conns is a server's open connections, kept within a cap. Without one, idle clients
// could take every descriptor of the process. At the cap, a new connection takes the
// place of the one that has been idle for longest. If none is idle it waits, and the
// clients behind it wait in the kernel's backlog: none is ever refused.
type Conns[C Conn] struct {
	config CapConfig
	// A removal is signalled on both: to the accept loop, and to the drain.
	freed, changed Signal
	crowded        atomic.Bool

	mu   sync.Mutex
	open map[C]struct{}

	// Only the accept loop uses these.
	candidates []C // for eviction, oldest first
	listed     time.Time
	warnings   Throttle
}

// NewConns returns an empty set.
func NewConns[C Conn](config CapConfig) *Conns[C] {
	return &Conns[C]{config: config, freed: NewSignal(), changed: NewSignal(), open: map[C]struct{}{}}
}

// Add adds a connection whether or not there is room. Call [Conns.MakeRoom] first.
func (s *Conns[C]) Add(c C) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open[c] = struct{}{}
}

// Remove frees a connection's place. It may be called more than once.
func (s *Conns[C]) Remove(c C) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open, c)
	s.freed.Send()
	s.changed.Send()
}

// Len returns how many connections are open.
func (s *Conns[C]) Len() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.open)
}

// List returns the open connections, in no order.
func (s *Conns[C]) List() []C {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.AppendSeq(make([]C, 0, len(s.open)), maps.Keys(s.open))
}

// Changed is sent at each removal. It is for one waiter, the drain, which others may wake through it too.
func (s *Conns[C]) Changed() Signal { return s.changed }

// Crowded says whether a new connection is waiting and none can be evicted for it.
// The server should then ask its busy clients to leave.
func (s *Conns[C]) Crowded() bool { return s.crowded.Load() }

// Reprieved says that an evicted connection had a request after all, and stays.
// The accept loop then looks for another.
func (s *Conns[C]) Reprieved() { s.freed.Send() }

// MakeRoom returns when there is room for one more connection, or stop is closed.
// Only the accept loop may call it.
func (s *Conns[C]) MakeRoom(stop <-chan struct{}) {
	if s.config.Limit <= 0 || !s.full() {
		return
	}
	if s.warnings.Allow(time.Minute) {
		s.config.Log.Warn("at the connection limit, so idle connections are closed and new ones may wait: raise ulimit -n, or "+
			s.config.Variable+" if it is set", zap.Int("limit", s.config.Limit))
	}
	defer s.crowded.Store(false)
	for s.full() {
		evicted, wait := s.evict(), s.config.Timers.Poll
		if s.crowded.Store(!evicted); evicted {
			wait = s.config.Timers.Eviction
		}
		select {
		case <-s.freed:
		case <-time.After(wait):
		case <-stop:
			return
		}
	}
}

// Reclaim evicts a connection though the cap is not reached, for when the rest of the
// process has taken more descriptors than were left for it. It says whether one has
// gone since. Only the accept loop may call it.
func (s *Conns[C]) Reclaim() bool {
	s.evict()
	select {
	case <-s.freed:
		return true
	case <-time.After(s.config.Timers.Poll):
		return false
	}
}

func (s *Conns[C]) full() bool {
	select {
	case <-s.freed: // the count below includes this removal
	default:
	}
	return s.Len() >= s.config.Limit
}

// evict closes the connection that has gone longest without a request, and says whether there was one.
func (s *Conns[C]) evict() bool {
	// One listing serves many evictions, so that each costs little however many connections there are.
	if len(s.candidates) == 0 && time.Since(s.listed) >= s.config.Timers.Poll {
		s.listCandidates()
	}
	for len(s.candidates) > 0 {
		c := s.candidates[0]
		clear(s.candidates[:1])
		s.candidates = s.candidates[1:]
		// One that has been used since the listing is no longer among the oldest.
		if since, _ := c.IdleSince(); !since.After(s.listed) && c.Evict() {
			return true
		}
	}
	return false
}

func (s *Conns[C]) listCandidates() {
	s.listed = time.Now()
	idleSince := map[C]time.Time{}
	for _, c := range s.List() {
		if since, evictable := c.IdleSince(); evictable {
			s.candidates, idleSince[c] = append(s.candidates, c), since
		}
	}
	slices.SortFunc(s.candidates, func(a, b C) int { return idleSince[a].Compare(idleSince[b]) })
}
