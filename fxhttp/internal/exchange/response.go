package exchange

import (
	"bufio"
	"maps"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxgrace/fxgrace/fxhttp/internal/conns"
	"github.com/fxgrace/fxgrace/fxhttp/internal/headers"
)

// response is the outer layer of an exchange. It guards the real writer, so that the
// client gets either the app's answer or ours, and never a mix:
//
//	open ── first status or write ──▶ begun ── the app returns ──▶ complete
//	  │                                 │
//	  ▼ interrupt                       ▼ interrupt (a timeout, a panic, a stop)
//	our answer                        cut, so that the client sees it
//
// The app never has the real writer's header map, since a timer may be sending a 504 from
// that map while the handler still changes its own. Until the response begins, the real
// map holds the headers that an answer of ours would carry.
type response struct {
	writer // its next is the real writer

	// writing is held during each call that may wait for the client, so that mu need not be.
	writing sync.Mutex

	// exchange.mu guards these.
	header   http.Header // shared by the middleware and the handler; nil until one of them asks
	err      error       // why the app can no longer write
	hijacked net.Conn
	begun    bool
	upgraded bool  // the status was 101
	closing  bool  // this is the last response on its HTTP/1 connection
	answered int16 // the status of our own answer, once that is sent
	aborted  bool  // the response must end in an error that the client sees

	unfollowed      atomic.Bool // the connection is hijacked, and nobody waits for its end yet
	untimed         atomic.Bool // the call has no timeout, so a client that stalls needs another limit
	ownDeadline     atomic.Bool // the app has set a write deadline
	ownReadDeadline atomic.Bool // or one for reads
}

func (r *response) headerMap() http.Header {
	r.x.mu.Lock()
	defer r.x.mu.Unlock()
	if r.header == nil {
		r.header = http.Header{}
		if r.err == nil { // otherwise the real writer may be gone
			headers.Copy(r.header, r.next.Header())
		}
	}
	return r.header
}

// keepHeaderLocked makes the headers as they are now those of any answer of ours.
func (r *response) keepHeaderLocked() {
	if r.header != nil && !r.begun {
		kept := r.next.Header()
		clear(kept)
		headers.Copy(kept, r.header)
	}
}

// restoreHeaderLocked undoes the app's changes since keepHeaderLocked. The handler must have returned.
func (r *response) restoreHeaderLocked() {
	if r.header != nil {
		clear(r.header)
		maps.Copy(r.header, r.next.Header())
	}
}

// passHeaderLocked gives the real writer the app's headers. It reads the app's map,
// so it may run only within a call that the app makes, or after the app has returned.
func (r *response) passHeaderLocked() {
	if r.header != nil {
		sent := r.next.Header()
		clear(sent)
		maps.Copy(sent, r.header)
	}
}

// announceCloseLocked asks an HTTP/1 client to use this connection no more, if the server is
// draining or the connection is spoilt. On HTTP/2 net/http would turn the header into a final
// GOAWAY, which refuses the streams that cross it.
func (r *response) announceCloseLocked() {
	if r.closing || r.x.isHTTP1() && !r.upgraded && r.x.guard.isDraining() {
		r.next.Header().Set("Connection", "close")
	}
}

func (r *response) beginLocked() {
	if !r.begun {
		r.begun = true
		r.passHeaderLocked()
		r.announceCloseLocked()
	}
}

func (r *response) writableLocked() error {
	if r.err == nil && r.hijacked != nil {
		return http.ErrHijacked
	}
	return r.err
}

func (r *response) writeHeader(status int) {
	if isInformational(status) {
		r.writeInformational(status)
		return
	}
	r.x.mu.Lock()
	defer r.x.mu.Unlock()
	if r.writableLocked() == nil && !r.begun {
		r.upgraded = status == http.StatusSwitchingProtocols
		r.beginLocked()
		r.next.WriteHeader(status) // net/http sends nothing yet, so this does not wait
	}
}

// writeInformational sends a 1xx, after which an answer of ours is still possible.
func (r *response) writeInformational(status int) {
	var kept http.Header
	if r.borrow(func() {
		if !r.begun {
			kept = maps.Clone(r.next.Header())
			r.passHeaderLocked()
		}
	}) != nil {
		return
	}
	defer r.release()
	if kept != nil {
		// If its client leaves, HTTP/2 goes on reading the map after WriteHeader has returned.
		// It takes a copy only when the map has a key that a 1xx may not carry, such as this.
		r.next.Header()["Transfer-Encoding"] = nil
		r.next.WriteHeader(status)
		clear(r.next.Header())
		maps.Copy(r.next.Header(), kept)
	}
}

func (r *response) acquire(begin bool) error {
	return r.borrow(func() {
		if begin {
			r.beginLocked()
		}
	})
}

// borrow runs prepare under mu, and then lends the real writer until release.
func (r *response) borrow(prepare func()) error {
	r.x.mu.Lock()
	defer r.x.mu.Unlock()
	if err := r.writableLocked(); err != nil {
		return err
	}
	prepare()
	r.writing.Lock()
	if r.limitsStalls() {
		_ = r.x.control().SetWriteDeadline(time.Now().Add(r.x.guard.config.WriteStallTimeout))
	}
	return nil
}

func (r *response) release() {
	if r.limitsStalls() { // on HTTP/2 a deadline also ends a stream that is merely silent
		_ = r.x.control().SetWriteDeadline(time.Time{})
	}
	r.writing.Unlock()
}

// limitsStalls says whether each write gets WriteStallTimeout.
func (r *response) limitsStalls() bool { return r.untimed.Load() && !r.ownDeadline.Load() }

// whileOpen runs a call that does not wait, if the response is still the app's.
func (r *response) whileOpen(call func() error) error {
	r.x.mu.Lock()
	defer r.x.mu.Unlock()
	if r.err != nil {
		return r.err
	}
	return call()
}

func (r *response) hijack() (net.Conn, *bufio.ReadWriter, error) {
	r.x.mu.Lock()
	defer r.x.mu.Unlock()
	if err := r.writableLocked(); err != nil {
		return nil, nil, err
	}
	conn, buffered, err := http.NewResponseController(r.next).Hijack()
	if err == nil {
		r.hijacked = conn
		r.unfollowed.Store(true)
	}
	return conn, buffered, err
}

// completeLocked ends the response of an app that has returned. The real writer gets the
// headers as the app left them: all of them if it never wrote, and otherwise its trailers.
func (r *response) completeLocked() {
	if r.writableLocked() == nil {
		r.passHeaderLocked()
		r.announceCloseLocked()
	}
	if r.err == nil {
		r.err = errReturned
	}
}

// interruptedLocked says whether the response was taken from the app.
func (r *response) interruptedLocked() bool { return r.answered != 0 || r.aborted }

// interruptLocked takes the response from the app, unless it has ended. See exchange.interrupt.
func (r *response) interruptLocked(answer *Answer) {
	if r.hijacked != nil {
		_ = r.hijacked.Close()
		return
	}
	if r.err != nil {
		return
	}
	if r.err = errInterrupted; answer == Timeout {
		r.err = http.ErrHandlerTimeout
	}
	wasReading := r.stopReadsLocked()
	if !r.writing.TryLock() {
		// The write may be waiting in a read: net/http reads what is left of the body before it sends a header.
		_, _ = r.x.control().SetWriteDeadline(longAgo), r.x.control().SetReadDeadline(longAgo)
		r.writing.Lock()
		answer = nil
	}
	defer r.writing.Unlock()

	if answer == nil || r.begun {
		if r.begun {
			// A client that has seen no byte takes the failure for a stale connection, and repeats the request.
			r.limitAnswerLocked()
			_ = http.NewResponseController(r.next).Flush()
		}
		r.abortLocked()
		return
	}
	// After a timeout or a Goexit, no goroutine may be there to read the next request.
	r.prepareAnswerLocked(wasReading || answer == Timeout || answer == goexit)
	r.announceCloseLocked()
	if r.x.front != nil { // the answer does not pass through the middleware that would encode it
		r.next.Header().Del("Content-Encoding")
	}
	answer.write(r.x.call.ctx.Parent, r.next, r.x.guard.config.ErrorBody)
	r.answered = int16(answer.Status)
	_ = http.NewResponseController(r.next).Flush()
}

// stopReadsLocked fails the handler's reads of the body, and wakes one that is waiting
// for the client. It says whether there was one, since that spoils an HTTP/1 connection.
func (r *response) stopReadsLocked() (wasReading bool) {
	wasReading = r.x.call.body.stop()
	if r.x.front != nil && r.x.upload != nil && r.x.upload.Reads()%2 == 1 { // perhaps it is middleware that reads
		wasReading = r.x.upload.stop() || wasReading
	}
	if wasReading {
		_ = r.x.control().SetReadDeadline(longAgo)
	}
	return wasReading
}

// prepareAnswerLocked readies the connection for an answer of ours, which may come before
// the request's body has. An HTTP/1 connection is kept only if that can be read past.
func (r *response) prepareAnswerLocked(spoilt bool) {
	r.limitAnswerLocked()
	if r.x.isHTTP1() && (spoilt || !r.x.skipUpload()) {
		if r.closing = true; r.x.upload != nil {
			r.x.upload.refused.Store(true)
		}
	}
}

func (r *response) limitAnswerLocked() {
	_ = r.x.control().SetWriteDeadline(time.Now().Add(r.x.guard.config.Timers.Answer))
}

// abortLocked marks the response as broken. An HTTP/1 client sees that at once, however
// long the handler goes on. Any other sees it when exchange.serve panics.
func (r *response) abortLocked() {
	if r.aborted = true; r.err == nil {
		r.err = errInterrupted
	}
	if r.x.isHTTP1() && !r.x.nested {
		// HTTP/1.0 takes a close for the end of the body, so it gets a reset.
		conns.From(r.x.request.Context()).Abort(r.x.request.ProtoMinor == 0)
	}
}
