// Package frames is all that the servers know of HTTP/2's wire format (RFC 9113):
// enough to put a GOAWAY or a PING between the frames that another library writes.
// It parses frame headers only, so it knows nothing of flow control or HPACK.
//
// A [Writer] has one lock, held during each write. The package starts no goroutine.
package frames

import (
	"encoding/binary"
	"time"
)

// ClientPreface is what a client sends before its first frame.
const ClientPreface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

// The arguments of [GoAway].
const (
	MaxStreamID = 1<<31 - 1

	NoError            = 0x0
	InadequateSecurity = 0xc
)

// Advisory asks a client to open no more streams, and refuses none (RFC 9113, section 6.8).
// The answer to its ping shows that the client has read it.
var Advisory = append(GoAway(MaxStreamID, NoError), Ping("draining")...)

// Looping is how soon after a response a client that calls in a loop sends its next request.
// A GOAWAY at a random moment would race with that, so it waits for a better one.
const Looping = 250 * time.Millisecond

// Settle is how long after a client has answered the ping behind a GOAWAY it may
// still write a stream that it was opening. Go's net/http client does so.
const Settle = 250 * time.Millisecond

const (
	headerLen = 9 // length (3 bytes), type, flags, stream ID (4 bytes)

	typeData         = 0x0
	typeHeaders      = 0x1
	typeReset        = 0x3
	typePushPromise  = 0x5
	typePing         = 0x6
	typeGoAway       = 0x7
	typeContinuation = 0x9

	flagAck        = 0x1
	flagEndStream  = 0x1
	flagEndHeaders = 0x4
)

// GoAway returns a GOAWAY frame.
func GoAway(lastStreamID, code uint32, debugData ...byte) []byte {
	return control(typeGoAway, append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, lastStreamID), code), debugData...))
}

// Ping returns a PING frame. The payload must be eight bytes.
func Ping(payload string) []byte { return control(typePing, []byte(payload)) }

// control is a short frame on stream 0.
func control(kind byte, payload []byte) []byte {
	return append([]byte{0, 0, byte(len(payload)), kind, 0, 0, 0, 0, 0}, payload...)
}

// Hooks is what a [Scanner] calls. Any may be nil.
type Hooks struct {
	// Opened is called for each HEADERS frame.
	Opened func(stream uint32)
	// Data is called with each piece of a DATA frame's payload, padding included.
	Data func(stream uint32, piece []byte)
	// Ended is called for each frame that ends or resets a stream. On a server's side
	// of a stream, that is its last frame.
	Ended func(stream uint32, reset bool)
}

// Scanner follows the frame headers in one direction of a connection, however the
// bytes are split. It validates nothing. The zero value is for what a server sends.
type Scanner struct {
	PingAcks int // how many answers to pings have begun
	Hooks

	header [headerLen]byte
	filled int // bytes of header so far
	skip   int // bytes until the next header

	started       bool // the first frame, which must be SETTINGS, has begun
	inHeaderBlock bool // only a CONTINUATION may follow
	sawGoAway     bool
}

// FromClient returns a scanner for what a client sends.
func FromClient() Scanner { return Scanner{skip: len(ClientPreface)} }

// Scan takes the next bytes.
func (s *Scanner) Scan(p []byte) {
	for len(p) > 0 {
		if s.skip > 0 {
			n := min(s.skip, len(p))
			if s.Data != nil && s.started && s.header[3] == typeData {
				s.Data(s.stream(), p[:n])
			}
			s.skip, p = s.skip-n, p[n:]
			continue
		}
		n := copy(s.header[s.filled:], p)
		if s.filled, p = s.filled+n, p[n:]; s.filled == headerLen {
			s.beginFrame()
		}
	}
}

func (s *Scanner) stream() uint32 { return binary.BigEndian.Uint32(s.header[5:]) & MaxStreamID }

func (s *Scanner) beginFrame() {
	h := s.header
	s.filled, s.skip, s.started = 0, int(h[0])<<16|int(h[1])<<8|int(h[2]), true
	kind, flags, stream := h[3], h[4], s.stream()
	if s.Opened != nil && kind == typeHeaders {
		s.Opened(stream)
	}
	if s.Ended != nil && (kind == typeReset || kind <= typeHeaders && flags&flagEndStream != 0) {
		s.Ended(stream, kind == typeReset)
	}
	switch kind {
	case typeHeaders, typePushPromise, typeContinuation:
		s.inHeaderBlock = flags&flagEndHeaders == 0
	case typeGoAway:
		s.sawGoAway = true
	case typePing:
		if flags&flagAck != 0 {
			s.PingAcks++
		}
	}
}

// atGap says whether a GOAWAY or a PING may come next.
func (s *Scanner) atGap() bool { return s.started && s.filled == 0 && s.skip == 0 && !s.inHeaderBlock }
