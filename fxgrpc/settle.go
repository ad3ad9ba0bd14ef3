package fxgrpc

import (
	"net"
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
	outgoing *frames.Writer
	pinged   atomic.Bool // firstPing awaits its answer
}

func (s *settlingConn) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	before := s.incoming
	s.incoming.Scan(p[:n])
	if s.incoming.SawHeaders && !before.SawHeaders {
		close(s.conn.used)
	}
	if s.incoming.PingAcks > before.PingAcks && s.pinged.Swap(false) {
		time.AfterFunc(frames.Settle, func() { s.outgoing.Insert(finalPing) })
	}
	return n, err
}

func (s *settlingConn) Write(p []byte) (int, error) {
	if event.Fired(s.conn.draining) {
		var swapped bool
		if p, swapped = s.outgoing.Swap(p, finalPing, firstPing); swapped {
			s.pinged.Store(true)
		}
	}
	return s.outgoing.Write(p)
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
	return &settlingConn{Conn: plain, conn: raw.(*conn), incoming: frames.FromClient(), outgoing: frames.NewWriter(plain)}, info, nil
}
