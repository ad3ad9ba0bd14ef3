package exchange

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/fxhttp/internal/conns"
)

// body is a request's body as the app reads it: limited in size, and failing once the
// response has been taken from the app. It also knows whether the client has more to send,
// which decides whether its connection can be used again. A nil *body is an empty one.
type body struct {
	original *http.Request // whose body this reads
	request  *http.Request // the copy that has this body
	limit    int64         // negative is none
	call     *call         // told when the limit is passed

	// These are set if this is what the client sends, and not middleware's copy of that.
	x    *exchange
	conn *conns.Conn

	reads   atomic.Int64 // see conns.Upload
	stopped atomic.Bool  // the app may read no more
	ended   atomic.Bool  // all of it was received
	refused atomic.Bool  // the client has our answer, and may still be sending

	mu       sync.Mutex // held during each read
	limited  io.Reader
	tooLarge error
}

// newBody returns nil if original has no body. c may be nil if there is no limit.
func newBody(original, request *http.Request, limit int64, c *call) *body {
	if original.Body == nil || original.Body == http.NoBody {
		return nil
	}
	b := &body{original: original, request: request, limit: limit, call: c, limited: original.Body}
	b.ended.Store(original.ProtoMajor >= 2 && original.ContentLength == 0) // HTTP/2 never uses NoBody
	if limit >= 0 {
		b.limited = http.MaxBytesReader(nil, original.Body, limit)
	}
	return b
}

func (b *body) Read(p []byte) (int, error) {
	b.reads.Add(1)
	n, err := b.read(p)
	if b.reads.Add(1); err != nil && b.x != nil {
		b.noteEnd(err)
	}
	// Middleware may have put a limit of its own below ours, and that one is for it to answer.
	if over, ok := errors.AsType[*http.MaxBytesError](err); ok && over.Limit == b.limit {
		b.call.refuseBody()
	}
	return n, err
}

func (b *body) read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.stopped.Load() {
		return 0, cmp.Or(b.tooLarge, http.ErrHandlerTimeout)
	}
	n, err := b.limited.Read(p)
	if err == io.EOF && !b.ended.Swap(true) && b.request.Trailer == nil && b.original.Trailer != nil {
		b.request.Trailer = b.original.Trailer // net/http gives undeclared trailers to its own request
	}
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		b.tooLarge = err
	}
	return n, err
}

func (b *body) Close() error {
	if b.stopped.Load() {
		return nil
	}
	if b.original.ProtoMajor < 2 { // there Close reads; on HTTP/2 it wakes a Read
		b.mu.Lock()
		defer b.mu.Unlock()
	}
	return b.original.Body.Close()
}

// watch has a drain look after the body that x's client sends.
func (b *body) watch(x *exchange) {
	if b.incomplete() {
		b.x, b.conn = x, conns.From(x.request.Context())
		b.conn.NoteUpload(b)
	}
}

func (b *body) unwatch() {
	if b != nil {
		b.conn.NoteUploadEnd(b)
	}
}

func (b *body) noteEnd(err error) {
	b.unwatch()
	if errors.Is(err, os.ErrDeadlineExceeded) && !b.stopped.Load() && !b.x.response.ownReadDeadline.Load() {
		ctx, about := b.x.innermost()
		if !about.policy.Stream {
			b.x.logLimit(ctx, about, "gave up on a request whose body came too slowly", "HTTP_READ_TIMEOUT")
		}
	}
}

// Reads is for [conns.Upload].
func (b *body) Reads() int64 { return b.reads.Load() }

// GiveUp answers 503 if the app is waiting for the body, since it would most likely call
// the failure a 400. If net/http is, the app has an answer of its own.
func (b *body) GiveUp() {
	ctx, about := b.x.innermost()
	b.x.logLimit(ctx, about, "the stop gave up on a client that never finished its request", "")
	if b.ended.Store(true); b.Reads()%2 == 1 {
		b.x.interrupt(ShuttingDown)
	}
}

// incomplete says whether the client may have more to send.
func (b *body) incomplete() bool { return b != nil && !b.ended.Load() }

// stop fails the handler's later reads, and says whether one is under way.
func (b *body) stop() (reading bool) {
	if b == nil {
		return false
	}
	b.stopped.Store(true)
	if !b.mu.TryLock() {
		return true
	}
	b.mu.Unlock()
	return false
}

// discard reads the rest for at most wait, and says whether it reached the end.
func (b *body) discard(control *http.ResponseController, wait time.Duration) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stopped.Store(true)
	if b.ended.Load() {
		return true
	}
	if control.SetReadDeadline(time.Now().Add(wait)) != nil {
		return false
	}
	_, err := io.Copy(io.Discard, b.original.Body)
	return err == nil
}
