package foreign

import (
	"context"
	"io"
	"net"
	"sync"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
)

// roundTrip is long enough for a request to cross a GOAWAY, as it does on a real network.
const roundTrip = 10 * time.Millisecond

// Relay is one loopback address in front of a service's instances. It routes
// connections and not requests, and passes on their bytes unread.
type Relay struct {
	listener *net.TCPListener
	cancel   context.CancelFunc
	running  sync.WaitGroup

	mu     sync.Mutex
	router *load.Router
}

// NewRelay returns a relay that sends connections to addr, a loopback IP address and port.
func NewRelay(addr string) (*Relay, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	r := &Relay{listener: listener, cancel: cancel, router: load.NewRouter(addr, roundTrip)}
	r.running.Go(func() {
		for {
			client, err := listener.AcceptTCP()
			if err != nil {
				return
			}
			r.running.Go(func() { r.carry(ctx, client) })
		}
	})
	return r, nil
}

func (r *Relay) addr() string { return r.listener.Addr().String() }

// Route sends new connections to addr. Those that are open stay where they are.
func (r *Relay) Route(addr string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.router = load.NewRouter(addr, roundTrip)
}

// Opened returns how many connections have gone to the instance that gets them now.
func (r *Relay) Opened() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.router.Opened()
}

// dial holds the lock, so that an instance gets no connection once Route has returned.
func (r *Relay) dial(ctx context.Context) (net.Conn, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.router.Dial(ctx)
}

// carry returns when the client has closed. It passes on the server's close as a close,
// and its reset or refusal as a reset.
func (r *Relay) carry(ctx context.Context, client *net.TCPConn) {
	defer client.Close()
	defer context.AfterFunc(ctx, func() { _ = client.Close() })()
	server, err := r.dial(ctx)
	if err != nil {
		_ = client.SetLinger(0)
		return
	}
	var answers sync.WaitGroup
	answers.Go(func() {
		if _, err := io.Copy(client, server); err == nil {
			_ = client.CloseWrite()
			return
		}
		_ = client.SetLinger(0)
		_ = client.Close()
	})
	_, _ = io.Copy(server, client)
	_ = server.Close()
	answers.Wait()
}

// Close ends the relay and its connections.
func (r *Relay) Close() {
	_ = r.listener.Close()
	r.cancel()
	r.running.Wait()
}
