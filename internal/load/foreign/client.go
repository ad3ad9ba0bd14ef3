package foreign

import (
	"bufio"
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

//go:embed programs
var programs embed.FS

// Client is a client library, and our program that calls it.
type Client struct {
	Name string
	// GRPC says that it makes unary calls without TLS. The others send POSTs over TLS,
	// since Java speaks HTTP/2 without TLS only after an upgrade, which Go does not offer.
	GRPC bool

	command []string // without the program's file
	program string
	version []string // a command that prints the library's version
	install string
}

// The clients.
var (
	Node = Client{
		Name: "Node's http2", command: []string{"node"}, program: "http2.js",
		version: []string{"node", "--print", "process.versions.node"},
		install: "apt-get install nodejs",
	}
	GRPCJS = Client{
		Name: "grpc-js", GRPC: true, command: []string{"node"}, program: "grpc.js",
		version: []string{"node", "--print", "require('@grpc/grpc-js/package.json').version"},
		install: "run npm ci in internal/e2e/clients/npm, and set NODE_PATH to the full path of the node_modules that it makes",
	}
	Java = Client{
		// The flags make the JVM start sooner, and keep it from writing outside its folder.
		Name: "Java's HttpClient", command: []string{"java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"}, program: "Post.java",
		version: []string{"javac", "-J-XX:-UsePerfData", "--version"}, // running a source file takes a JDK
		install: "apt-get install default-jdk-headless",
	}
)

// Version returns the library's version, or an error that says how to install it.
func (c Client) Version(ctx context.Context) (string, error) {
	out, err := exec.CommandContext(ctx, c.version[0], c.version[1:]...).Output()
	if err != nil {
		return "", fmt.Errorf("%s is missing (%w): %s", c.Name, err, c.install)
	}
	return strings.TrimPrefix(strings.TrimSpace(string(out)), "javac "), nil
}

// Shape is how a program uses its library.
type Shape struct {
	// Connections is how many clients it makes, and Callers how many loops share each.
	Connections, Callers int
	// Think is the most that a loop waits between requests, for a random time.
	Think time.Duration
	// Timeout is how long it waits for an answer, before it counts a failure and goes on.
	Timeout time.Duration
}

// Result counts the requests that have ended.
type Result struct {
	OK, Failed int
	// Reasons counts the failures by the library's own words.
	Reasons map[string]int
}

// Process is a client's running program.
type Process struct {
	cmd    *exec.Cmd
	input  io.Writer
	stderr strings.Builder // only to be read once ended is closed
	paused chan struct{}
	ended  chan struct{}

	mu     sync.Mutex
	result Result
}

// Start runs the client's program, paused. It will send its requests to path at the
// relay, and trust only the certificate. The program's files go into dir.
func (c Client) Start(dir string, to *Relay, path string, trusted Certificate, shape Shape) (*Process, error) {
	dir, err := os.MkdirTemp(dir, "client")
	if err != nil {
		return nil, err
	}
	if err := os.CopyFS(dir, programs); err != nil {
		return nil, err
	}
	p := &Process{paused: make(chan struct{}, 1), ended: make(chan struct{}), result: Result{Reasons: map[string]int{}}}
	p.cmd = exec.Command(c.command[0], slices.Concat(c.command[1:], []string{
		filepath.Join(dir, "programs", c.program), "https://" + to.addr() + path, trusted.CertFile,
		strconv.Itoa(shape.Connections), strconv.Itoa(shape.Callers),
		strconv.FormatInt(shape.Think.Milliseconds(), 10), strconv.FormatInt(shape.Timeout.Milliseconds(), 10),
	})...)
	p.cmd.Stderr = &p.stderr
	if p.input, err = p.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	output, err := p.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	go p.read(output)
	return p, nil
}

func (p *Process) read(output io.Reader) {
	defer close(p.ended)
	for lines := bufio.NewScanner(output); lines.Scan(); {
		word, reason, _ := strings.Cut(lines.Text(), " ")
		p.mu.Lock()
		switch word {
		case "ok":
			p.result.OK++
		case "failed":
			p.result.Failed++
			p.result.Reasons[reason]++
		case "paused":
			p.paused <- struct{}{} // it has room: only Pause asks for this line
		}
		p.mu.Unlock()
	}
	_ = p.cmd.Wait() // any end before Close is an error, whatever the exit code
}

// Result returns the counts so far.
func (p *Process) Result() Result {
	p.mu.Lock()
	defer p.mu.Unlock()
	res := p.result
	res.Reasons = maps.Clone(res.Reasons)
	return res
}

// Call starts the loops, unless they are running, and returns once n more requests have ended.
func (p *Process) Call(ctx context.Context, n int) error {
	ended := func() int {
		res := p.Result()
		return res.OK + res.Failed
	}
	goal := ended() + n
	_, _ = io.WriteString(p.input, "call\n") // if the program has gone, the wait says why
	for ended() < goal {
		select {
		case <-time.After(10 * time.Millisecond):
		case <-p.ended:
			return p.crash()
		case <-ctx.Done():
			return fmt.Errorf("waiting for the client's requests: %w", ctx.Err())
		}
	}
	return nil
}

// Pause ends the loops, and returns once no request is under way. The connections stay open.
func (p *Process) Pause(ctx context.Context) error {
	_, _ = io.WriteString(p.input, "pause\n")
	select {
	case <-p.paused:
		return nil
	case <-p.ended:
		return p.crash()
	case <-ctx.Done():
		return fmt.Errorf("waiting for the client's last request: %w", ctx.Err())
	}
}

func (p *Process) crash() error {
	return errors.New("the client ended with " + p.cmd.ProcessState.String() + "\n" + p.stderr.String())
}

// Close kills the program.
func (p *Process) Close() {
	_ = p.cmd.Process.Kill()
	<-p.ended
}
