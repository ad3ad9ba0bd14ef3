package conns

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/frames"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// OfferHTTP2 returns a copy of config as net/http would serve it: checked for HTTP/2's
// cipher suites, and offering HTTP/2 and HTTP/1.1 unless GODEBUG turns the first off.
//
// Only ServeTLS makes that check and reads that setting, so it is run on a listener
// with no connections. It registers "h2" in TLSNextProto if HTTP/2 is on.
func OfferHTTP2(config *tls.Config) (*tls.Config, error) {
	trial := &http.Server{TLSConfig: &tls.Config{
		MinVersion: config.MinVersion, CipherSuites: config.CipherSuites,
		Certificates: make([]tls.Certificate, 1), // or ServeTLS would look for files
	}}
	if err := trial.ServeTLS(&singleListener{taken: true}, "", ""); !errors.Is(err, io.EOF) {
		return nil, err
	}
	config = config.Clone()
	config.NextProtos = slices.Clone(config.NextProtos)
	for _, protocol := range []string{"h2", "http/1.1"} {
		if !slices.Contains(config.NextProtos, protocol) {
			config.NextProtos = append(config.NextProtos, protocol)
		}
	}
	if trial.TLSNextProto["h2"] == nil {
		config.NextProtos = slices.DeleteFunc(config.NextProtos, func(p string) bool { return p == "h2" })
	}
	return config, nil
}

// tlsStater is a *tls.Conn, or a user's wrapper that net/http would take for one.
type tlsStater interface{ ConnectionState() tls.ConnectionState }

// negotiate passes a new connection to the http.Server for its protocol. It runs in the
// accept loop, so whatever has to wait for the client is done in a goroutine.
func (s *Server) negotiate(c *Conn) {
	if _, secure := c.Conn.(tlsStater); !secure && s.config.TLS == nil && !s.config.UnencryptedHTTP2 {
		handOver(s.http1, c.forHTTP1())
		return
	}
	// This is set first, so that it cannot undo the deadline by which closeIfIdle wakes a read.
	if timeout := s.handshakeTimeout(); timeout > 0 {
		_ = c.socket.SetDeadline(time.Now().Add(timeout))
	}
	// The drain waits for this goroutine through c, which it hands over or finishes.
	var http2 bool
	go usercode.Call(func() (err error) {
		http2, err = s.learnProtocol(c)
		return err
	}, func(err error) {
		if usercode.IsCrash(err) { // in a callback of the TLSConfig
			s.config.Log.Error("a TLS handshake panicked", zap.Error(redact.Error(err)), usercode.Stack(err))
		}
		if err != nil {
			c.finish()
			return
		}
		_ = c.socket.SetDeadline(time.Time{})
		if http2 {
			handOver(s.http2, newHTTP2Conn(c))
		} else {
			handOver(s.http1, c.forHTTP1())
		}
	})
}

// handshakeTimeout is the shorter of the read timeouts, as in net/http. It is negative if both are lifted.
func (s *Server) handshakeTimeout() time.Duration {
	headers, whole := s.config.ReadHeaderTimeout, s.config.ReadTimeout
	if headers < 0 || whole < 0 {
		return max(headers, whole)
	}
	return min(headers, whole)
}

// learnProtocol does the TLS handshake, if any, and says whether the client speaks HTTP/2.
func (s *Server) learnProtocol(c *Conn) (http2 bool, err error) {
	if s.config.TLS != nil {
		c.Conn = tls.Server(c.Conn, s.config.TLS())
	}
	switch secure := c.Conn.(type) {
	case *tls.Conn:
		return s.handshake(c, secure)
	case tlsStater:
		c.tls = new(secure.ConnectionState())
		return false, nil
	default:
		return peekPreface(c)
	}
}

// handshake does what net/http would, with the same context for the TLSConfig's callbacks
// and the same log records, and returns an error for a connection that is not to be served.
func (s *Server) handshake(c *Conn, secure *tls.Conn) (http2 bool, err error) {
	ctx := context.WithValue(context.WithValue(s.config.Context, http.ServerContextKey, s.http1), http.LocalAddrContextKey, c.LocalAddr())
	if err := secure.HandshakeContext(ctx); err != nil {
		if record, ok := errors.AsType[tls.RecordHeaderError](err); ok && record.Conn != nil && isUpper(record.RecordHeader[0]) {
			err = errors.New("client sent an HTTP request to an HTTPS server")
			_, _ = io.WriteString(record.Conn, "HTTP/1.0 400 Bad Request\r\n\r\nClient sent an HTTP request to an HTTPS server.\n")
		}
		if c.phase.load() != closed {
			s.http1.ErrorLog.Printf("http: TLS handshake error from %s: %v", c.RemoteAddr(), err)
		}
		return false, err
	}
	c.tls = new(secure.ConnectionState())
	switch protocol := c.tls.NegotiatedProtocol; protocol {
	case "", "http/1.1", "http/1.0":
		return false, nil
	case "h2":
		if !adequateForHTTP2(c.tls) {
			_, _ = secure.Write(frames.GoAway(0, frames.InadequateSecurity))
			return false, errors.New("the cipher suite is too weak for HTTP/2")
		}
		return true, nil
	default: // such as an ACME challenge, which needs only the handshake
		return false, fmt.Errorf("the protocol %q is not served", protocol)
	}
}

// isUpper tells the first letter of an HTTP method from the type of a TLS record.
func isUpper(b byte) bool { return 'A' <= b && b <= 'Z' }

// adequateForHTTP2 is RFC 9113, 9.2: TLS 1.3, or 1.2 with an ephemeral key and an AEAD cipher.
func adequateForHTTP2(state *tls.ConnectionState) bool {
	suite := tls.CipherSuiteName(state.CipherSuite)
	aead := strings.Contains(suite, "_GCM_") || strings.Contains(suite, "_CHACHA20_")
	return state.Version >= tls.VersionTLS13 || strings.HasPrefix(suite, "TLS_ECDHE_") && aead
}

// peekPreface reads until the client's first bytes either are HTTP/2's preface or cannot be.
func peekPreface(c *Conn) (http2 bool, err error) {
	buf := make([]byte, len(frames.ClientPreface))
	for n := 0; n < len(buf); {
		more, err := c.Read(buf[n:])
		if n += more; !strings.HasPrefix(frames.ClientPreface, string(buf[:n])) {
			c.peeked = buf[:n]
			return false, nil
		}
		if err != nil {
			return false, err
		}
	}
	c.peeked = buf
	return true, nil
}

// handOver has server serve one connection, in a goroutine of its own.
func handOver(server *http.Server, nc net.Conn) {
	l := &singleListener{conn: nc}
	if _ = server.Serve(l); !l.taken { // the server has been shut down
		connBehind(nc).finish()
	}
}

// singleListener yields one connection. http.Server has no other way to be given one.
type singleListener struct {
	conn  net.Conn
	taken bool
}

func (l *singleListener) Accept() (net.Conn, error) {
	if l.taken {
		return nil, io.EOF
	}
	l.taken = true
	return l.conn, nil
}

func (l *singleListener) Close() error   { return nil }
func (l *singleListener) Addr() net.Addr { return l.conn.LocalAddr() }
