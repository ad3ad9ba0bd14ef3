package fxgrpc

import (
	"bytes"
	"net"
	"slices"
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
	// finalPing follows grpc-go's first GOAWAY, and the answer to it brings the final one.
	// That is undocumented, so TestAStreamThatFollowsTheAnswerToThePingIsServed holds grpc-go to it.
	finalPing = frames.Ping("\x01\x06\x01\x08\x00\x03\x03\x09")
	// firstPing is ours. grpc-go ignores the answer to it.
	firstPing = frames.Ping("draining")
)

// settlingConn delays grpc-go's final GOAWAY, which would refuse a stream that the
// client was opening as it answered the ping. It sends firstPing in place of
// finalPing, and finalPing once the answer is [frames.Settle] old.
type settlingConn struct {
	net.Conn // what the credentials made of conn, so its bytes are not encrypted
	conn     *conn

	incoming frames.Scanner // only Read uses it
	pinged   atomic.Bool    // firstPing awaits its answer

	mu       sync.Mutex // held during each write
	outgoing frames.Scanner
	due      bool // finalPing goes out at the next gap between frames
}

func (s *settlingConn) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	before := s.incoming
	s.incoming.Scan(p[:n])
	if s.incoming.SawHeaders && !before.SawHeaders {
		close(s.conn.used)
	}
	if s.incoming.PingAcks > before.PingAcks && s.pinged.Swap(false) {
		time.AfterFunc(frames.Settle, s.settled)
	}
	return n, err
}

func (s *settlingConn) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if event.Fired(s.conn.draining) {
		p = s.swapPing(p)
	}
	n, err := s.Conn.Write(p)
	if s.outgoing.Scan(p[:n]); err == nil {
		s.pingIfDue()
	}
	return n, err
}

// swapPing returns p, or a copy with firstPing for finalPing. It needs mu.
func (s *settlingConn) swapPing(p []byte) []byte {
	before, after, found := bytes.Cut(p, finalPing)
	if !found {
		return p
	}
	ahead := s.outgoing
	if ahead.Scan(before); !ahead.AtGap() {
		return p // those bytes are part of a message
	}
	s.pinged.Store(true)
	return slices.Concat(before, firstPing, after)
}

func (s *settlingConn) settled() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.due = true
	s.pingIfDue()
}

// pingIfDue needs mu.
func (s *settlingConn) pingIfDue() {
	if !s.due || !s.outgoing.AtGap() {
		return
	}
	s.due = false
	if _, err := s.Conn.Write(finalPing); err != nil {
		_ = s.conn.Close() // nothing can follow half a frame
	}
}

// SyscallConn lets channelz reach the socket.
func (s *settlingConn) SyscallConn() (syscall.RawConn, error) { return s.conn.SyscallConn() }

// settlingCredentials puts a settlingConn around what the app's credentials return.
type settlingCredentials struct {
	credentials.TransportCredentials
	none bool // the app has none, so its handlers must see no AuthInfo
}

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
	return &settlingConn{Conn: plain, conn: raw.(*conn), incoming: frames.FromClient()}, info, nil
}
