// Package load is the project's load generator. Its clients are as unforgiving
// as a client can be, so that whatever a server drops shows up as a failure.
//
// An HTTP/1.1 client keeps one connection until a response says
// "Connection: close". It never retries and never watches its idle socket.
// An HTTP/2 or gRPC client keeps one until a GOAWAY, and never sends a stream
// again, not even one that the server refused. An event stream's client
// reconnects as soon as its stream ends.
package load

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"
)

// Config describes a run. Only Addr is required.
type Config struct {
	// Addr is a loopback IP address and a port.
	Addr string
	// Method and Path default to GET and /. Path may hold a query.
	Method, Path string
	Header       http.Header
	// Body returns the body of request n, counted from 1. It is called concurrently.
	Body func(n int) []byte
	// OnResponse gets each whole response, whatever its status. It is called concurrently.
	OnResponse func(Response)

	// Clients is how many requests can be under way at once. Default 1.
	Clients int
	// Think is a client's pause after each request, and Jitter the most that a
	// random amount, drawn from Seed, adds to it.
	Think, Jitter time.Duration
	Seed          uint64
	// RoundTrip, give or take half, holds back each write, so that a request can
	// cross a close on its way, as it does on a real network.
	RoundTrip time.Duration
	// Ramp is the time over which the clients' starts are spread.
	Ramp time.Duration
	// Trickle is the pause of one more client, which opens a new connection for
	// each request. Zero is no such client.
	Trickle time.Duration
	// Idle is how many more clients make one request at the start, and then hold
	// their connections without using them.
	Idle int
	// Streams is how many more clients hold a response from StreamPath open, each on a
	// connection of its own. With GRPC that is a server-streaming method, which gets an
	// empty message. StreamPath defaults to Path.
	Streams    int
	StreamPath string
	// OnDeparture is told each time that the server ends one of those streams, or the
	// HTTP/2 connection of some of the Clients. It is called concurrently.
	OnDeparture func(Departure)

	// HTTP2 selects HTTP/2, with four clients on each connection.
	HTTP2 bool
	// GRPC makes each request a unary call, over HTTP/2, of the method that Path
	// names. The bodies of requests and responses are then bare messages.
	GRPC bool
	// TLS encrypts the connections. Its ServerName defaults to the host of Addr.
	TLS *tls.Config

	// Timeout bounds one request. Default 1 minute.
	Timeout time.Duration
	// MaxRequests and MaxDuration bound the run. Defaults 10 million and 10 minutes.
	MaxRequests int
	MaxDuration time.Duration
}

// Response is the answer to request N.
type Response struct {
	N      int
	Status int
	Header http.Header
	Body   []byte
	// Close says that the server ended this HTTP/1.1 connection with the response.
	Close bool
}

func (c Config) withDefaults() Config {
	if c.GRPC {
		c.HTTP2, c.Method = true, http.MethodPost
	}
	if c.TLS != nil && c.TLS.ServerName == "" {
		c.TLS = c.TLS.Clone()
		c.TLS.ServerName, _, _ = net.SplitHostPort(c.Addr)
	}
	c.Method = cmp.Or(c.Method, http.MethodGet)
	c.Path = cmp.Or(c.Path, "/")
	c.StreamPath = cmp.Or(c.StreamPath, c.Path)
	c.Clients = cmp.Or(c.Clients, 1)
	c.Timeout = cmp.Or(c.Timeout, time.Minute)
	c.MaxRequests = cmp.Or(c.MaxRequests, 10_000_000)
	c.MaxDuration = cmp.Or(c.MaxDuration, 10*time.Minute)
	if c.Body == nil {
		c.Body = func(int) []byte { return nil }
	}
	if c.OnDeparture == nil {
		c.OnDeparture = func(Departure) {}
	}
	return c
}

func (c Config) validate() error {
	if err := checkLoopback(c.Addr); err != nil {
		return err
	}
	// Appended to Addr, a path such as "@host/" would name another server.
	for _, path := range []string{c.Path, c.StreamPath} {
		if !strings.HasPrefix(path, "/") {
			return fmt.Errorf("load: the path %q does not start with /", path)
		}
	}
	if min(c.Clients, c.Idle, c.Streams, c.MaxRequests) < 0 || min(c.Think, c.Jitter, c.RoundTrip, c.Ramp, c.Trickle, c.Timeout, c.MaxDuration) < 0 {
		return errors.New("load: counts and durations cannot be negative")
	}
	return nil
}

func checkLoopback(hostPort string) error {
	// A name is refused too: it could resolve to anything.
	if addr, err := netip.ParseAddrPort(hostPort); err != nil || !addr.Addr().IsLoopback() {
		return fmt.Errorf("load: Addr %q is not a loopback IP address and port, such as 127.0.0.1:8080", hostPort)
	}
	return nil
}
