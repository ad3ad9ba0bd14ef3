package socket

import (
	"net"
	"sync"
	"time"
)

// StallWatch finds a write that waits for a client that takes nothing. Unlike a write
// deadline it leaves the connection's own deadlines alone, and unlike TCP_USER_TIMEOUT
// it does not make a few lost keepalive probes fatal. Set its fields, and do not copy it.
type StallWatch struct {
	Conn    net.Conn
	Limit   time.Duration // not positive is none
	Stalled func()        // called on a timer's goroutine; it should close Conn

	mu    sync.Mutex
	timer *time.Timer
	since time.Time // of the last progress; zero between writes
	acked int64     // at the last look, or -1
}

// Write writes p to w, which is Conn or a layer above it. It takes one write at a time.
func (s *StallWatch) Write(w net.Conn, p []byte) (int, error) {
	if s.Limit <= 0 {
		return w.Write(p)
	}
	s.mu.Lock()
	if s.since, s.acked = time.Now(), -1; s.timer == nil {
		s.timer = time.AfterFunc(s.Limit/looks, s.look)
	}
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.since = time.Time{}
	}()
	return w.Write(p)
}

// looks is how often within Limit the watch asks the kernel. A write that waits is woken only
// when much of the buffer is free, so a slow client shows its progress there first.
const looks = 16

// look runs while writes are under way. The timer outlives a quick write, so most writes set none.
func (s *StallWatch) look() {
	s.mu.Lock()
	if s.timer = nil; s.since.IsZero() {
		s.mu.Unlock()
		return
	}
	if acked := Acked(s.Conn); acked > s.acked {
		s.since, s.acked = time.Now(), acked
	}
	stalled := time.Since(s.since) >= s.Limit
	if !stalled {
		s.timer = time.AfterFunc(s.Limit/looks, s.look)
	}
	s.mu.Unlock()
	if stalled {
		s.Stalled()
	}
}
