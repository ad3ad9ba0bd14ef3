package frames

import (
	"bytes"
	"io"
	"slices"
	"sync"
	"sync/atomic"
)

// Writer passes on what an HTTP/2 server writes, and adds frames of ours between its
// frames. The server's writes may end anywhere, even inside a frame's header, so ours
// wait for a write that ends at a gap. Writer never splits or delays the server's bytes.
type Writer struct {
	conn     io.WriteCloser
	due      atomic.Pointer[[]byte] // goes out at the next gap
	inserted atomic.Bool

	mu      sync.Mutex // held during each write
	scanner Scanner
}

// NewWriter returns a Writer for a connection that nothing has been written to.
// The hooks see the server's bytes once those have been written.
func NewWriter(conn io.WriteCloser, hooks Hooks) *Writer {
	return &Writer{conn: conn, scanner: Scanner{Hooks: hooks}}
}

// Write writes the server's bytes. Frames that are queued go before them in the same
// write, or else after them if those end at a gap.
func (w *Writer) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	out, ours := p, w.takeLocked()
	if ours != nil {
		out = slices.Concat(ours, p)
	}
	n, err := w.conn.Write(out)
	if n < len(ours) {
		_ = w.conn.Close() // nothing can follow half a frame
	}
	n = max(n-len(ours), 0)
	if w.scanner.Scan(p[:n]); err == nil {
		w.flushLocked()
	}
	return n, err
}

// Queue has whole frames go out with the server's next write, and never waits. If they begin
// with a GOAWAY and the server has sent its own, they are never written, since the last
// stream ID of a connection's GOAWAYs must not rise.
func (w *Writer) Queue(frames []byte) { w.due.Store(&frames) }

// Flush writes the queued frames: now if the connection is at a gap, and otherwise at the next.
func (w *Writer) Flush() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.flushLocked()
}

// Insert is Queue and Flush.
func (w *Writer) Insert(frames []byte) {
	w.Queue(frames)
	w.Flush()
}

func (w *Writer) flushLocked() {
	if ours := w.takeLocked(); ours != nil {
		if _, err := w.conn.Write(ours); err != nil {
			_ = w.conn.Close()
		}
	}
}

// takeLocked returns the queued frames if they may be written now.
func (w *Writer) takeLocked() []byte {
	due := w.due.Load()
	if due == nil || !w.scanner.atGap() || (*due)[3] == typeGoAway && w.scanner.sawGoAway {
		return nil
	}
	w.due.CompareAndSwap(due, nil)
	w.inserted.Store(true)
	return *due
}

// Inserted says whether frames of ours have begun to be written.
func (w *Writer) Inserted() bool { return w.inserted.Load() }

// Busy says whether a write is waiting for the client.
func (w *Writer) Busy() bool {
	if !w.mu.TryLock() {
		return true
	}
	w.mu.Unlock()
	return false
}

// Cut looks for whole frames in p, which must be the server's next write. If they are
// there, and are not just bytes inside a message, it returns a copy without them.
func (w *Writer) Cut(p, frames []byte) (rest []byte, found bool) {
	before, after, found := bytes.Cut(p, frames)
	if !found {
		return p, false
	}
	ahead := w.lookAhead()
	if ahead.Scan(before); !ahead.atGap() {
		return p, false
	}
	return slices.Concat(before, after), true
}

// HasHeaders says whether p, which must be the server's next write, has a HEADERS frame.
func (w *Writer) HasHeaders(p []byte) (found bool) {
	ahead := w.lookAhead()
	ahead.Opened = func(uint32) { found = true }
	ahead.Scan(p)
	return found
}

func (w *Writer) lookAhead() Scanner {
	w.mu.Lock()
	defer w.mu.Unlock()
	ahead := w.scanner
	ahead.Hooks = Hooks{}
	return ahead
}
