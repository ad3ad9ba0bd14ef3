package natstest

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// Proxy is a TCP link that a test can break.
type Proxy struct {
	listener net.Listener
	copiers  sync.WaitGroup

	mu     sync.Mutex
	target string // empty refuses
	down   bool
	losing [2]bool // for new connections: towards the server, towards the client
	links  map[*pipe]bool
}

type pipe struct {
	ends   [2]net.Conn // server, client
	losing [2]atomic.Bool
}

// NewProxy forwards a free loopback port to target until the test ends.
func NewProxy(tb testing.TB, target string) *Proxy {
	tb.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	p := &Proxy{listener: listener, target: target, links: map[*pipe]bool{}}
	p.copiers.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.forward(client)
		}
	})
	tb.Cleanup(func() {
		listener.Close()
		p.Down()
		p.copiers.Wait()
	})
	return p
}

// Addr is the host and port that the proxy listens on.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// URL is Addr as a NATS URL.
func (p *Proxy) URL() string { return "nats://" + p.Addr() }

// Cut closes the open connections. New ones work.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for link := range p.links {
		link.close()
	}
}

// Down closes the open connections and refuses new ones, until Heal.
func (p *Proxy) Down() {
	p.mu.Lock()
	p.down = true
	p.mu.Unlock()
	p.Cut()
}

// BlackHole discards all traffic and closes nothing.
func (p *Proxy) BlackHole() { p.lose([2]bool{true, true}) }

// LoseReplies discards only what the server sends.
func (p *Proxy) LoseReplies() { p.lose([2]bool{false, true}) }

// Heal lets new connections work. Those that have lost bytes go on losing them.
func (p *Proxy) Heal() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.down, p.losing = false, [2]bool{}
}

func (p *Proxy) lose(directions [2]bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.losing = directions
	for link := range p.links {
		for to, lose := range directions {
			link.losing[to].Store(lose)
		}
	}
}

// Point sends new connections to target, or refuses them if that is empty.
func (p *Proxy) Point(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = target
}

func (p *Proxy) forward(client net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.down || p.target == "" {
		client.Close()
		return
	}
	server, err := net.Dial("tcp", p.target)
	if err != nil {
		client.Close()
		return
	}
	link := &pipe{ends: [2]net.Conn{server, client}}
	p.links[link] = true
	for to, lose := range p.losing {
		link.losing[to].Store(lose)
		p.copiers.Go(func() {
			link.copy(to)
			link.close()
			p.mu.Lock()
			defer p.mu.Unlock()
			delete(p.links, link)
		})
	}
}

func (l *pipe) copy(to int) {
	buf := make([]byte, 32<<10)
	for {
		n, err := l.ends[1-to].Read(buf)
		if err == nil && !l.losing[to].Load() {
			_, err = l.ends[to].Write(buf[:n])
		}
		if err != nil {
			return
		}
	}
}

func (l *pipe) close() {
	l.ends[0].Close()
	l.ends[1].Close()
}
