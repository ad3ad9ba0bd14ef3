package conns

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/internal/socket"
)

// This file has what a connection is told of its requests, for the drain to go by.

func (c *Conn) beginRequest() {
	c.used.Store(true)
	c.protected.Add(1)
}

// NoteRequest records that a request other than a probe has come during the stop.
// The first on a connection made since then shows that routing still points here.
func (c *Conn) NoteRequest() {
	if c != nil && !c.requested.Swap(true) && c.late {
		c.server.routing.Note()
	}
}

// NoteStream records that a request is a stream, whose unread rest a stop may cut.
// Call it at most once for each request, and NoteStreamEnd when its handler has returned.
func (c *Conn) NoteStream() {
	if c == nil {
		return
	}
	earlier := c.protected.Add(-1) > 0
	if h := c.http2.Load(); h != nil { // the handlers of its earlier responses may still be running
		if h.streams.Add(1); h.leaving.Load() {
			h.queue()
		}
	} else if earlier { // they are written, but a client that pipelines may not have them yet
		if unacked := socket.QueuesOf(c.socket).Unacked; unacked > 0 {
			c.protectedUntil.Store(int64(unacked) + socket.Acked(c.socket))
		}
		c.protected.Store(0)
	}
}

// NoteStreamEnd follows NoteStream.
func (c *Conn) NoteStreamEnd() {
	if c != nil && c.http2.Load() != nil {
		c.http2.Load().streams.Add(-1)
	}
}

// Upload is a request's body that has yet to arrive whole.
type Upload interface {
	// Reads counts the beginning and the end of each read, so it is odd while one waits.
	Reads() int64
	// GiveUp ends the request of a client that has stopped sending.
	GiveUp()
}

// uploads is a connection's unfinished uploads. A drain gives up on those that have stopped:
// their clients never finished asking, and would otherwise hold the stop and then fail it.
type uploads struct {
	// reads is as Upload.Reads, for the connection. On HTTP/1 it is what counts, since
	// net/http also reads a body, when the handler has left some.
	reads atomic.Int64

	mu   sync.Mutex
	open map[Upload]progress
}

// progress is what the drain last saw of an upload.
type progress struct {
	reads int64
	since time.Time
}

// NoteUpload records an upload, until NoteUploadEnd or until the connection is idle.
func (c *Conn) NoteUpload(u Upload) {
	if c == nil {
		return
	}
	c.uploads.mu.Lock()
	defer c.uploads.mu.Unlock()
	if c.uploads.open == nil {
		c.uploads.open = map[Upload]progress{}
	}
	c.uploads.open[u] = progress{}
}

// NoteUploadEnd says that an upload is whole, or that a drain need not watch it.
func (c *Conn) NoteUploadEnd(u Upload) {
	if c == nil {
		return
	}
	c.uploads.mu.Lock()
	defer c.uploads.mu.Unlock()
	delete(c.uploads.open, u)
}

func (u *uploads) clear() {
	u.mu.Lock()
	defer u.mu.Unlock()
	clear(u.open)
}

// giveUpOnSilentUploads ends the uploads that one read has waited for through patience.
func (c *Conn) giveUpOnSilentUploads(patience time.Duration) {
	http1 := c.http2.Load() == nil
	var silent []Upload
	c.uploads.mu.Lock()
	maps.DeleteFunc(c.uploads.open, func(u Upload, seen progress) bool {
		reads := u.Reads()
		if http1 {
			reads = c.uploads.reads.Load()
		}
		if reads%2 == 0 || reads != seen.reads {
			c.uploads.open[u] = progress{reads, time.Now()}
		} else if time.Since(seen.since) >= patience {
			silent = append(silent, u)
			return true
		}
		return false
	})
	c.uploads.mu.Unlock()

	for _, u := range silent {
		go func() { // it may wait for the client, until the drain closes the connection
			if u.GiveUp(); http1 {
				c.wakeReader()
			}
		}()
	}
}
