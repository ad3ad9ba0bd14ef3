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
	inserted atomic.Bool

	mu      sync.Mutex // held during each write
	scanner Scanner
	due     []byte // goes out at the next gap
}

// NewWriter returns a Writer for a connection that nothing has been written to.
func NewWriter(conn io.WriteCloser) *Writer { return &Writer{conn: conn} }

// Write writes the server's bytes, and then our frames if they are due and may follow.
func (w *Writer) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	n, err := w.conn.Write(p)
	if w.scanner.Scan(p[:n]); err == nil {
		w.insertLocked()
	}
	return n, err
}

// Insert writes whole frames: now if the connection is at a gap, and otherwise at the next.
// If they begin with a GOAWAY and the server has sent its own, they are never written,
// since the last stream ID of a connection's GOAWAYs must not rise.
func (w *Writer) Insert(frames []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.due = frames
	w.insertLocked()
}

func (w *Writer) insertLocked() {
	if w.due == nil || !w.scanner.atGap() || w.due[3] == typeGoAway && w.scanner.sawGoAway {
		return
	}
	frames := w.due
	w.due = nil
	w.inserted.Store(true)
	if _, err := w.conn.Write(frames); err != nil {
		_ = w.conn.Close() // nothing can follow half a frame
	}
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

// Swap looks for the frame old in p, which must be the server's next write. If it is
// there, and is not just bytes inside a message, Swap returns a copy with another in its place.
func (w *Writer) Swap(p, old, with []byte) (result []byte, swapped bool) {
	before, after, found := bytes.Cut(p, old)
	if !found {
		return p, false
	}
	w.mu.Lock()
	ahead := w.scanner
	w.mu.Unlock()
	if ahead.Scan(before); !ahead.atGap() {
		return p, false
	}
	return slices.Concat(before, with, after), true
}
