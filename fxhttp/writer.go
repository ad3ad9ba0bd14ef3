package fxhttp

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/fxgrace/fxgrace/internal/limiter"
)

// writer is the http.ResponseWriter that a handler gets. It has no state: each
// call borrows the real writer from the exchange's response. It has no Unwrap,
// which would lead around that.
type writer struct{ x *exchange }

// Handlers ask a writer what it can do by type assertion, so each protocol has
// the methods that net/http gives it.
type (
	http1Writer struct{ writer }
	http2Writer struct{ writer }
)

// maxWrite is how much a client must take within WriteStallTimeout.
const maxWrite = 64 << 10

func (w writer) Header() http.Header { return w.x.response.handlerHeader() }

// WriteHeader only notes a final status. net/http would not send it yet either,
// and until it is passed on, a panic or a timeout can still have its own.
func (w writer) WriteHeader(status int) {
	r := &w.x.response
	switch {
	case status < 100 || status > 999:
		panic(fmt.Sprintf("invalid WriteHeader code %d", status))
	case status < 200 && status != http.StatusSwitchingProtocols:
		w.writeInformational(status)
	default:
		_ = r.whileOpen(func() error { r.setStatusLocked(status); return nil })
	}
}

// writeInformational sends a 1xx, unless the final status is set.
func (w writer) writeInformational(status int) {
	r, inTime := &w.x.response, false
	if r.lockWriter(func() { inTime = r.setStatusLocked(0) }) != nil {
		return
	}
	defer r.unlockWriter()
	if inTime {
		r.in.w.WriteHeader(status)
		r.header.undo(r.in.w)
	}
}

func (w writer) Write(p []byte) (int, error) {
	r, written := &w.x.response, 0
	for r.in.route.writeStall > 0 && len(p) > maxWrite {
		n, err := w.Write(p[:maxWrite])
		if written += n; err != nil {
			return written, err
		}
		p = p[maxWrite:]
	}
	if err := r.lockWriter(r.beginLocked); err != nil {
		return written, err
	}
	defer r.unlockWriter()
	n, err := r.in.w.Write(p)
	return written + n, err
}

func (w writer) WriteString(s string) (int, error) {
	if len(s) > maxWrite {
		return w.Write([]byte(s))
	}
	r := &w.x.response
	if err := r.lockWriter(r.beginLocked); err != nil {
		return 0, err
	}
	defer r.unlockWriter()
	return io.WriteString(r.in.w, s)
}

func (w writer) Flush() { _ = w.FlushError() }

func (w writer) FlushError() error {
	r, sendsEvents := &w.x.response, false
	err := r.lockWriter(func() {
		r.beginLocked()
		sendsEvents = r.in.route.adaptive != nil && isEventStream(r.in.w.Header())
	})
	if err != nil {
		return err
	}
	if sendsEvents {
		defer w.x.returnTicket(limiter.Answered) // it may log, so not while it has the writer
	}
	defer r.unlockWriter()
	return http.NewResponseController(r.in.w).Flush()
}

func isEventStream(h http.Header) bool {
	mediaType, _, _ := strings.Cut(h.Get("Content-Type"), ";")
	return strings.EqualFold(strings.TrimSpace(mediaType), "text/event-stream")
}

func (w writer) SetReadDeadline(t time.Time) error {
	return w.x.response.whileOpen(func() error { return w.x.in.control().SetReadDeadline(t) })
}

func (w writer) SetWriteDeadline(t time.Time) error {
	return w.x.response.whileOpen(func() error {
		w.x.response.ownDeadline.Store(!t.IsZero())
		return w.x.in.control().SetWriteDeadline(t)
	})
}

func (w writer) EnableFullDuplex() error {
	return w.x.response.whileOpen(func() error { return w.x.in.control().EnableFullDuplex() })
}

// CloseNotify is deprecated in net/http, but gin asserts that a writer has it.
func (w writer) CloseNotify() <-chan bool {
	gone := make(chan bool, 1)
	context.AfterFunc(&w.x.ctx, func() { gone <- true })
	return gone
}

func (w http2Writer) Push(target string, opts *http.PushOptions) error {
	r := &w.x.response
	pusher, ok := r.in.w.(http.Pusher)
	if !ok {
		return http.ErrNotSupported
	}
	if err := r.lockWriter(func() {}); err != nil {
		return err
	}
	defer r.unlockWriter()
	return pusher.Push(target, opts)
}

func (w http1Writer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	c, buffered, err := w.x.response.hijack()
	if err != nil {
		return nil, nil, err
	}
	w.x.returnTicket(limiter.Answered)
	if front := w.x.in.front; front != nil {
		if outer := front.response.currentHijack(); outer != nil {
			outer.handedOn.Store(true)
		}
	}
	return c, buffered, nil
}

// ReadFrom keeps sendfile for files. Any other source may block, and must not
// hold the real writer while it does.
func (w http1Writer) ReadFrom(src io.Reader) (int64, error) {
	r := &w.x.response
	direct, ok := r.in.w.(io.ReaderFrom)
	if !ok || r.limitsStalls() || !isRegularFile(src) {
		buf := copyBuffers.Get().(*[32 << 10]byte)
		defer copyBuffers.Put(buf)
		return io.CopyBuffer(w.writer, src, buf[:])
	}
	if err := r.lockWriter(r.beginLocked); err != nil {
		return 0, err
	}
	defer r.unlockWriter()
	return direct.ReadFrom(src)
}

var copyBuffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}

func isRegularFile(src io.Reader) bool {
	if part, ok := src.(*io.LimitedReader); ok {
		src = part.R
	}
	file, ok := src.(fs.File)
	if !ok {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode().IsRegular()
}
