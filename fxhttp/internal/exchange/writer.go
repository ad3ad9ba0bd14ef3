package exchange

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"net"
	"net/http"
	"os"
	"sync"
	"time"
)

// layer decides what a writer may pass on. An exchange has two: its response, in
// front of the real writer, and its call, in front of the middleware's.
type layer interface {
	headerMap() http.Header
	writeHeader(status int)
	// acquire says whether the next writer may be used, until release. With begin it
	// first commits to the status and the headers.
	acquire(begin bool) error
	release()
	hijack() (net.Conn, *bufio.ReadWriter, error)
}

// writer is the http.ResponseWriter that middleware or a handler gets. It has every
// method that net/http's has, and no state: each call asks its layer for the next
// writer. It has no Unwrap, which would lead around that.
type writer struct {
	x     *exchange
	layer layer
	next  http.ResponseWriter
}

// Handlers ask a writer what it can do by type assertion, so each protocol has
// just the methods that net/http gives it.
type (
	http1Writer struct{ *writer }
	http2Writer struct{ *writer }
)

// forHandler returns w with the methods of its request's protocol.
func (w *writer) forHandler() http.ResponseWriter {
	if w.x.isHTTP1() {
		return http1Writer{w}
	}
	return http2Writer{w}
}

// maxWrite is how much a client must take within WriteStallTimeout.
const maxWrite = 64 << 10

func (w *writer) Header() http.Header { return w.layer.headerMap() }

func (w *writer) WriteHeader(status int) {
	if status < 100 || status > 999 { // net/http panics too, and here the handler is still on the stack
		panic(fmt.Sprintf("invalid WriteHeader code %d", status))
	}
	w.layer.writeHeader(status)
}

// isInformational says whether a status is one that another will follow.
func isInformational(status int) bool { return status < 200 && status != http.StatusSwitchingProtocols }

func (w *writer) Write(p []byte) (written int, err error) {
	for len(p) > maxWrite && w.inParts() {
		n, err := w.Write(p[:maxWrite])
		if written += n; err != nil {
			return written, err
		}
		p = p[maxWrite:]
	}
	if err := w.layer.acquire(true); err != nil {
		return written, err
	}
	defer w.release(&err)
	n, err := w.next.Write(p)
	return written + n, err
}

// inParts says whether a long write must be split, so that a slow client is not taken for a stalled one.
func (w *writer) inParts() bool {
	return w.x.response.limitsStalls() || w.layer == &w.x.call && !w.x.call.policy.HardTimeout
}

// release ends a write, and logs it if it failed by WriteStallTimeout.
func (w *writer) release(err *error) {
	w.layer.release()
	if r := &w.x.response; *err != nil && w.layer == r && r.limitsStalls() && errors.Is(*err, os.ErrDeadlineExceeded) && r.whileOpen(func() error { return nil }) == nil {
		ctx, about := w.x.innermost()
		w.x.logLimit(ctx, about, stalledMessage, stalledSetting)
	}
}

func (w *writer) WriteString(s string) (n int, err error) {
	if len(s) > maxWrite {
		return w.Write([]byte(s))
	}
	if err := w.layer.acquire(true); err != nil {
		return 0, err
	}
	defer w.release(&err)
	return io.WriteString(w.next, s)
}

func (w *writer) Flush() { _ = w.FlushError() }

func (w *writer) FlushError() (err error) {
	if err := w.layer.acquire(true); err != nil {
		return err
	}
	defer w.release(&err)
	return http.NewResponseController(w.next).Flush()
}

func (w *writer) SetReadDeadline(t time.Time) error {
	w.x.response.ownReadDeadline.Store(true)
	return w.x.response.whileOpen(func() error { return w.x.control().SetReadDeadline(t) })
}

func (w *writer) SetWriteDeadline(t time.Time) error {
	return w.x.response.whileOpen(func() error {
		w.x.response.ownDeadline.Store(!t.IsZero())
		return w.x.control().SetWriteDeadline(t)
	})
}

func (w *writer) EnableFullDuplex() error {
	return w.x.response.whileOpen(func() error { return w.x.control().EnableFullDuplex() })
}

// CloseNotify is deprecated in net/http, but gin asserts that a writer has it.
func (w *writer) CloseNotify() <-chan bool {
	gone := make(chan bool, 1)
	ctx := w.x.request.Context()
	if w.layer == &w.x.call {
		ctx = &w.x.call.ctx
	}
	context.AfterFunc(ctx, func() { gone <- true })
	return gone
}

func (w http2Writer) Push(target string, opts *http.PushOptions) error {
	pusher, ok := w.next.(http.Pusher)
	if !ok {
		return http.ErrNotSupported
	}
	if err := w.layer.acquire(false); err != nil {
		return err
	}
	defer w.layer.release()
	return pusher.Push(target, opts)
}

func (w http1Writer) Hijack() (net.Conn, *bufio.ReadWriter, error) { return w.layer.hijack() }

// ReadFrom keeps sendfile for files. Any other source may block, and must not
// hold the real writer while it does.
func (w http1Writer) ReadFrom(src io.Reader) (int64, error) {
	direct, ok := w.next.(io.ReaderFrom)
	if !ok || w.x.response.limitsStalls() || !isRegularFile(src) {
		buf := copyBuffers.Get().(*[32 << 10]byte)
		defer copyBuffers.Put(buf)
		return io.CopyBuffer(w.writer, src, buf[:])
	}
	if !w.inParts() {
		return w.sendFile(direct, src)
	}
	// The kernel gets a file only through one LimitedReader, so each part replaces the caller's.
	rest, ok := src.(*io.LimitedReader)
	if !ok {
		rest = &io.LimitedReader{R: src, N: math.MaxInt64}
	}
	for sent := int64(0); ; {
		n, err := w.sendFile(direct, &io.LimitedReader{R: rest.R, N: min(rest.N, maxSendFile)})
		if sent, rest.N = sent+n, rest.N-n; err != nil || n < maxSendFile {
			return sent, err
		}
	}
}

// maxSendFile is maxWrite for a file. It is larger, since few calls are the point of sendfile.
const maxSendFile = 512 << 10

func (w http1Writer) sendFile(direct io.ReaderFrom, src io.Reader) (int64, error) {
	if err := w.layer.acquire(true); err != nil {
		return 0, err
	}
	defer w.layer.release()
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
