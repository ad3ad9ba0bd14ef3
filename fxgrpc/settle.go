package fxgrpc

import (
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/frames"
)

var (
	// grpcAdvisory is the first GOAWAY of GracefulStop.
	grpcAdvisory = frames.GoAway(frames.MaxStreamID, frames.NoError, []byte("graceful_stop")...)
	// finalPing follows grpcAdvisory, and the answer to it brings the final one.
	// That is undocumented, so TestAStreamThatFollowsTheAnswerToThePingIsServed holds grpc-go to it.
	finalPing = frames.Ping("\x01\x06\x01\x08\x00\x03\x03\x09")
)

// settlingConn follows the frames of a connection, above its credentials, for what grpc-go
// has no hook for. It knows which calls are open, and it times both GOAWAYs of a stop.
//
// It takes grpcAdvisory out, and sends ours just before the next response. A client that calls in
// a loop then knows before its next call; grpc-js fails one that it opens as a GOAWAY arrives.
// It sends finalPing once the answer to our ping is [frames.Settle] old, since the final GOAWAY
// would refuse a stream that the client was opening as it answered.
type settlingConn struct {
	net.Conn // what the credentials made of conn, so its bytes are not encrypted
	conn     *conn

	incoming frames.Scanner // only Read uses it
	outgoing *frames.Writer
	held     atomic.Bool // the advisory waits for a response
	answered bool        // the client has answered the advisory's ping; only Read uses it

	mu       sync.Mutex
	open     map[uint32]response // the calls, by stream ID
	last     uint32              // the highest that there has been
	idle     time.Time           // when the last call ended
	refusing bool                // it is being evicted, so grpc-go must see no more
}

// response is what has been written of a call's messages. Each begins with a flag and
// four bytes of length.
type response struct {
	sent, firstLength int64
	moved             time.Time // when sent last grew
}

const messageHeaderLen = 5

// isStream says whether a second message has begun. Nothing else on the wire tells a stream from a unary call.
func (r response) isStream() bool { return r.sent > messageHeaderLen+r.firstLength }

func newSettlingConn(plain net.Conn, c *conn) *settlingConn {
	s := &settlingConn{Conn: plain, conn: c, incoming: frames.FromClient(), open: map[uint32]response{}, idle: time.Now()}
	s.outgoing = frames.NewWriter(plain, frames.Hooks{Data: s.noteSent, Ended: func(stream uint32, _ bool) { s.noteEnd(stream) }})
	s.incoming.Data = c.backend.noteData
	s.incoming.Opened, s.incoming.Ended = s.noteCall, func(stream uint32, reset bool) {
		if reset { // otherwise only the request has ended
			s.noteEnd(stream)
		}
	}
	c.settling.Store(s)
	return s
}

func (s *settlingConn) noteCall(stream uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if stream <= s.last {
		return
	}
	if s.last == 0 {
		close(s.conn.used)
	}
	s.last, s.open[stream] = stream, response{}
}

func (s *settlingConn) noteSent(stream uint32, piece []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r, open := s.open[stream]
	if !open {
		return
	}
	for ; r.sent < messageHeaderLen && len(piece) > 0; r.sent, piece = r.sent+1, piece[1:] {
		if r.sent > 0 {
			r.firstLength = r.firstLength<<8 | int64(piece[0])
		}
	}
	r.sent, r.moved = r.sent+int64(len(piece)), time.Now()
	s.open[stream] = r
}

// hasOnlyStalledStreams says whether calls are open, and each is a stream of which nothing has been written for patience.
func (s *settlingConn) hasOnlyStalledStreams(patience time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.open {
		if !r.isStream() || time.Since(r.moved) < patience {
			return false
		}
	}
	return len(s.open) > 0
}

func (s *settlingConn) noteEnd(stream uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if delete(s.open, stream); len(s.open) == 0 {
		s.idle = time.Now()
	}
}

func (s *settlingConn) idleSince() (since time.Time, idle bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.idle, len(s.open) == 0
}

// refuseCalls prepares an idle connection to be closed, and says whether it was idle. Its GOAWAY
// tells the client that a call which crosses it was not handled, and is safe to send again.
func (s *settlingConn) refuseCalls() bool {
	s.mu.Lock()
	s.refusing = len(s.open) == 0
	refusing, last := s.refusing, s.last
	s.mu.Unlock()
	if refusing && event.Fired(s.conn.handshook) {
		_ = s.conn.SetWriteDeadline(time.Now().Add(frames.Settle)) // the accept loop is waiting
		s.outgoing.Insert(frames.GoAway(last, frames.NoError))
	}
	return refusing
}

func (s *settlingConn) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	acks := s.incoming.PingAcks
	if s.incoming.Scan(p[:n]); s.incoming.PingAcks > acks && s.outgoing.Inserted() && !s.answered {
		s.answered = true
		time.AfterFunc(frames.Settle, func() { s.outgoing.Insert(finalPing) })
	}
	s.mu.Lock()
	refusing := s.refusing
	s.mu.Unlock()
	if refusing {
		<-s.conn.closed // or grpc-go would close the connection before the GOAWAY is written
		return 0, net.ErrClosed
	}
	return n, err
}

func (s *settlingConn) Write(p []byte) (int, error) {
	if !event.Fired(s.conn.backend.draining) {
		return s.outgoing.Write(p)
	}
	rest, _ := s.outgoing.Cut(p, finalPing) // the two may come in different writes
	rest, found := s.outgoing.Cut(rest, grpcAdvisory)
	if found {
		wait := frames.Settle
		if since, idle := s.idleSince(); idle {
			wait = frames.Looping - time.Since(since)
		}
		s.held.Store(true)
		time.AfterFunc(wait, func() { s.queueAdvisory(); s.outgoing.Flush() })
	}
	if s.held.Load() && s.outgoing.HasHeaders(rest) {
		s.queueAdvisory()
	}
	if _, err := s.outgoing.Write(rest); err != nil {
		return 0, err
	}
	return len(p), nil
}

// queueAdvisory puts the advisory ahead of all that is written from now on.
func (s *settlingConn) queueAdvisory() {
	if s.held.Swap(false) {
		s.outgoing.Queue(frames.Advisory)
		close(s.conn.told)
	}
}

// SyscallConn lets channelz reach the socket.
func (s *settlingConn) SyscallConn() (syscall.RawConn, error) { return s.conn.SyscallConn() }

// settlingCredentials puts a settlingConn around what the app's credentials return.
type settlingCredentials struct {
	credentials.TransportCredentials
	none bool // the app has none, so its handlers must see no AuthInfo
}

// settling wraps the app's credentials, which may be nil.
func settling(c credentials.TransportCredentials) settlingCredentials {
	if c == nil {
		return settlingCredentials{insecure.NewCredentials(), true}
	}
	return settlingCredentials{c, false}
}

func (c settlingCredentials) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	plain, info, err := c.TransportCredentials.ServerHandshake(raw)
	if err != nil {
		return nil, nil, err
	}
	if c.none {
		info = nil
	}
	// A backend hands grpc-go nothing but a *conn.
	return newSettlingConn(plain, raw.(*conn)), info, nil
}
