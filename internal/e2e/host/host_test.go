//go:build unix

package host

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
	"github.com/fxgrace/fxgrace/internal/socket"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// started is what fx logs once every OnStart hook has returned. A signal before that fails the start.
const started = "RUNNING"

func TestOnAHost(t *testing.T) {
	bin := testkit.Build(t, "./service")
	for name, test := range map[string]func(*testing.T, string){
		"restarts on a held socket fail nothing":           restartsFailNothing,
		"a held socket is served while old clients retire": servedWhileOldClientsRetire,
		"a client that is slow to send is served":          slowClientIsServed,
		"each ListenStream of a unit is served":            bothSocketsAreServed,
		"a socket that cannot be served fails the start":   unusableSockets,
		"idle clients do not use up the descriptors":       idleClientsMakeRoom,
		"a cap above the descriptor limit fails the start": capAboveTheLimit,
		"the binary probes its own service":                binaryProbesItself,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, bin)
		})
	}
}

// client is one HTTP/1.1 connection, which never retries.
type client struct {
	net.Conn
	t *testing.T
	r *bufio.Reader
}

func dial(t *testing.T, addr string) *client {
	t.Helper()
	c, err := net.DialTimeout("tcp", addr, testkit.Patience)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	_ = c.SetDeadline(time.Now().Add(testkit.Patience))
	return &client{c, t, bufio.NewReader(c)}
}

func (c *client) send(path string) *client {
	c.t.Helper()
	if _, err := fmt.Fprintf(c, "GET %s HTTP/1.1\r\nHost: test\r\n\r\n", path); err != nil {
		c.t.Fatal(err)
	}
	return c
}

// answer returns the body of a 200.
func (c *client) answer() string {
	c.t.Helper()
	resp, err := http.ReadResponse(c.r, nil)
	if err != nil {
		c.t.Fatal(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != http.StatusOK {
		c.t.Fatalf("got %s %q (error: %v)", resp.Status, body, err)
	}
	return string(body)
}

// manager holds two sockets as systemd does: it never accepts on them, and passes
// them to one process at a time.
type manager struct {
	t           *testing.T
	bin         string
	http, admin string
	sockets     []*os.File
}

func newManager(t *testing.T, bin string) *manager {
	m := &manager{t: t, bin: bin}
	for _, addr := range []*string{&m.http, &m.admin} {
		// Plain TCP, like systemd's. net.Listen's is multipath, which socket.Quiesce cannot harm.
		l, err := socket.Listen("127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		defer l.Close()
		f, err := l.(*net.TCPListener).File()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = f.Close() })
		*addr, m.sockets = l.Addr().String(), append(m.sockets, f)
	}
	return m
}

func (m *manager) launch(env ...string) *testkit.Process {
	cmd := exec.Command("sh", "-c", `LISTEN_PID=$$ exec "$0"`, m.bin)
	cmd.ExtraFiles = m.sockets
	cmd.Env = append(testkit.Env("LISTEN_FDS=2", "LISTEN_FDNAMES=http:admin", "HTTP_ADDR=systemd:http", "ADMIN_ADDR=systemd:admin"), env...)
	return testkit.StartCmd(m.t, cmd)
}

func (m *manager) start(env ...string) *testkit.Process {
	p := m.launch(env...)
	p.Await(started)
	return p
}

func wantCleanExit(t *testing.T, p *testkit.Process) {
	t.Helper()
	if code := p.Wait(); code != 0 {
		t.Fatalf("the exit code is %d", code)
	}
}

// latencies times the requests of several runs.
type latencies struct {
	mu      sync.Mutex
	longest time.Duration
}

func (l *latencies) watch(cfg load.Config) load.Config {
	var began sync.Map
	cfg.Body = func(n int) []byte {
		began.Store(n, time.Now())
		return []byte("{}")
	}
	cfg.OnResponse = func(r load.Response) {
		at, _ := began.LoadAndDelete(r.N)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.longest = max(l.longest, time.Since(at.(time.Time)))
	}
	return cfg
}

func (l *latencies) takeLongest() (longest time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	longest, l.longest = l.longest, 0
	return longest
}

func restartsFailNothing(t *testing.T, bin string) {
	restarts := 5
	if testkit.Soak() {
		restarts = 50
	}
	const h2c = "HTTP_UNENCRYPTED_HTTP2=true"
	m := newManager(t, bin)
	p := m.start(h2c)

	var waits latencies
	var runs []*load.Run
	for _, cfg := range []load.Config{
		{Addr: m.http, Method: http.MethodPost, Clients: 10, Trickle: 10 * time.Millisecond},
		{Addr: m.http, Method: http.MethodPost, Clients: 8, HTTP2: true},
		{Addr: m.admin, Path: "/health/live", Header: http.Header{"Connection": {"close"}}}, // as probes are sent
	} {
		cfg.Think, cfg.Jitter, cfg.RoundTrip = 10*time.Millisecond, 20*time.Millisecond, 10*time.Millisecond
		run, err := load.Start(t.Context(), waits.watch(cfg))
		if err != nil {
			t.Fatal(err)
		}
		defer run.Stop()
		runs = append(runs, run)
	}
	awaitTraffic := func() {
		for _, run := range runs {
			before := run.Result().OK
			testkit.Until(t, "the clients are served", func() bool { return run.Result().OK >= before+5 })
		}
	}

	var stalls []time.Duration // each restart's longest wait, less the service's own start
	for range restarts {
		awaitTraffic()
		waits.takeLongest()
		p.Signal(syscall.SIGTERM)
		wantCleanExit(t, p)
		began := time.Now()
		p = m.start(h2c)
		startup := time.Since(began)
		awaitTraffic()
		stalls = append(stalls, waits.takeLongest()-startup)
	}
	for _, run := range runs {
		result := run.Stop()
		if t.Log(result); result.Failed > 0 {
			t.Fail()
		}
	}
	// A busy machine can hold up any one restart, so the test judges the median.
	slices.Sort(stalls)
	if t.Logf("over %d restarts the longest wait beyond the start had a median of %v and a maximum of %v",
		restarts, stalls[restarts/2], stalls[restarts-1]); stalls[restarts/2] > time.Second {
		t.Fail()
	}
}

func servedWhileOldClientsRetire(t *testing.T, bin string) {
	m := newManager(t, bin)
	// Neither wait may be sat out.
	p := m.start("DRAIN_TIMEOUT=10h", "DRAIN_DELAY=1h", "HTTP_IDLE_GRACE=1h")
	old := dial(t, m.http)
	first := old.send("/").answer()
	p.Signal(syscall.SIGTERM)
	p.Await("service: stopping")
	for range 20 {
		c := dial(t, m.http)
		if pid := c.send("/").answer(); pid != first {
			t.Errorf("process %s answered, not %s", pid, first)
		}
		_ = c.Close()
	}
	old.send("/").answer()
	wantCleanExit(t, p)

	waiting := dial(t, m.http).send("/")
	if m.start(); waiting.answer() == first {
		t.Error("the old process answered")
	}
}

// slowClientIsServed has a client connect at the last moment, and lose its CPU or a packet.
func slowClientIsServed(t *testing.T, bin string) {
	m := newManager(t, bin)
	p := m.start("DRAIN_TIMEOUT=10h", "HTTP_IDLE_GRACE=1h")
	old := dial(t, m.http)
	old.send("/").answer()
	p.Signal(syscall.SIGTERM)
	p.Await("service: stopping")
	slow, next := dial(t, m.http), dial(t, m.http)
	next.send("/").answer() // so slow has been accepted too
	_ = next.Close()
	_ = old.Close() // the server now lets go of the socket

	_ = slow.SetReadDeadline(time.Now().Add(2 * time.Second))
	if _, err := slow.r.Peek(1); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the connection ended before its request: %v", err)
	} else {
		_ = slow.SetReadDeadline(time.Now().Add(testkit.Patience))
		slow.send("/").answer()
	}
	_ = slow.Close()
	wantCleanExit(t, p)
}

func bothSocketsAreServed(t *testing.T, bin string) {
	m := newManager(t, bin)
	for range 2 { // the first process must leave both open
		waiting := []*client{dial(t, m.http).send("/"), dial(t, m.admin).send("/")}
		p := m.start("LISTEN_FDNAMES=http:http", "ADMIN_ADDR=127.0.0.1:0")
		for _, c := range waiting {
			c.answer()
			_ = c.Close()
		}
		p.Signal(syscall.SIGTERM)
		wantCleanExit(t, p)
	}
}

func unusableSockets(t *testing.T, bin string) {
	m := newManager(t, bin)
	wantFailure := func(want string, env ...string) {
		p := m.launch(env...)
		if p.Await(want); p.Wait() == 0 {
			t.Errorf("the exit code is 0 after %q", want)
		}
	}
	wantFailure(`no socket named "web", only ["http" "admin"]`, "HTTP_ADDR=systemd:web")
	wantFailure(`socket "http" already has a server`, "ADMIN_ADDR=systemd:http")

	datagrams, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer datagrams.Close()
	if m.sockets[0], err = datagrams.File(); err != nil {
		t.Fatal(err)
	}
	defer m.sockets[0].Close()
	wantFailure("give its unit ListenStream")
}

func startLimited(t *testing.T, bin string, env ...string) (p *testkit.Process, addr, admin string) {
	addr, admin = testkit.FreeAddr(t), testkit.FreeAddr(t)
	cmd := exec.Command("sh", "-c", `ulimit -n 256 && exec "$0"`, bin)
	cmd.Env = testkit.Env(append(env, "HTTP_ADDR="+addr, "ADMIN_ADDR="+admin)...)
	return testkit.StartCmd(t, cmd), addr, admin
}

func idleClientsMakeRoom(t *testing.T, bin string) {
	p, addr, admin := startLimited(t, bin)
	p.Await(started)
	for i := range 400 {
		if c := dial(t, addr); i < 300 { // the others stay silent
			c.send("/").answer()
		}
	}
	for range 40 {
		dial(t, admin).send("/health/live").answer()
	}
	dial(t, addr).send("/health/live").answer()
	dial(t, addr).send("/pool").answer()
	if p.Await("at the connection limit"); strings.Contains(p.Output(), "too many open files") {
		t.Error("the process ran out of descriptors")
	}
}

func capAboveTheLimit(t *testing.T, bin string) {
	p, _, _ := startLimited(t, bin, "HTTP_MAX_CONNECTIONS=1000")
	if p.Await("HTTP_MAX_CONNECTIONS) must be below the process's limit of 256"); p.Wait() == 0 {
		t.Error("the exit code is 0")
	}
}

func binaryProbesItself(t *testing.T, bin string) {
	p, addr, admin := startLimited(t, bin, "DRAIN_TIMEOUT=10h", "DRAIN_DELAY=1h")
	check := func() *testkit.Process {
		cmd := exec.Command(bin, "healthcheck")
		cmd.Env = testkit.Env("HTTP_ADDR="+addr, "ADMIN_ADDR="+admin)
		return testkit.StartCmd(t, cmd)
	}
	p.Await(started)
	testkit.Until(t, "the check passes", func() bool { return check().Wait() == 0 })
	p.Signal(syscall.SIGTERM)
	p.Await("service: stopping")
	failed := check()
	if failed.Await("draining"); failed.Wait() != 1 {
		t.Error("the check passed during the stop")
	}
}
