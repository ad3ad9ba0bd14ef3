package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"time"
)

const maxClients = 10_000

type config struct {
	command []string

	protocol protocol
	tls      bool

	method, path, body string
	bodyFile           string
	headerLines        []string
	header             http.Header
	clients, idle      int
	think, rtt         time.Duration
	stream             string // a path, or empty for none
	streams            int

	host        host
	port        int
	ready, live probe
	signal      stopSignal
	exitCode    int

	rounds                      int
	warmup, lag, grace, timeout time.Duration
	json                        bool
	patient                     bool // -timeout was given, so wait that long whatever the service answers
}

func defaults() config {
	return config{
		protocol: http1, path: "/", header: http.Header{}, clients: 20, idle: 1, streams: 10, rtt: 10 * time.Millisecond,
		host: "127.0.0.1", ready: "/health/ready", live: "/health/live", signal: stopSignal(syscall.SIGTERM),
		rounds: 3, warmup: 500 * time.Millisecond, lag: time.Second, grace: 30 * time.Second, timeout: time.Minute,
	}
}

func (c *config) flags() *flag.FlagSet {
	fs := flag.NewFlagSet("drill", flag.ContinueOnError)
	fs.SetOutput(io.Discard)
	fs.Var(&c.protocol, "protocol", "the `protocol`: http1, http2 or grpc")
	fs.BoolVar(&c.tls, "tls", false, "use TLS, and accept any certificate")
	fs.Func("request", "the `request` to send, such as 'POST /orders' or /shop.Orders/Place (default 'GET /', POST with -body, or gRPC's health check)", c.setRequest)
	fs.StringVar(&c.body, "body", "", "the request's `body`; JSON is sent as application/json")
	fs.StringVar(&c.bodyFile, "body-file", "", "a `file` that holds the body, such as an encoded protobuf message")
	fs.Func("header", "a request `header`, such as 'X-Tenant: 7'; repeat for more", func(line string) error {
		c.headerLines = append(c.headerLines, line) // checked later: flag's error would show a secret
		return nil
	})
	fs.IntVar(&c.clients, "clients", c.clients, "the `number` of keep-alive clients")
	fs.IntVar(&c.idle, "idle", c.idle, "the `number` of clients that make one request and then stay connected")
	fs.Func("stream", "the `path` of an event stream to hold open, or a gRPC method that streams; its clients reconnect at once", c.setStream)
	fs.IntVar(&c.streams, "streams", c.streams, "the `number` of clients of -stream")
	fs.Var((*duration)(&c.think), "think", "a client pauses between requests for a random `time` up to this")
	fs.Var((*duration)(&c.rtt), "rtt", "the simulated round-trip `time`; loopback alone hides the keep-alive race")

	fs.Var(&c.host, "host", "the loopback `address` that the service listens on, or localhost to try both")
	fs.IntVar(&c.port, "port", 0, "the `port` to use in place of a free one")
	fs.Var(&c.ready, "ready", "the readiness probe's `path`, grpc:NAME, or '' for none; grpc: with -protocol grpc")
	fs.Var(&c.live, "live", "the liveness probe's `path`, grpc:NAME, or '' for none; grpc:liveness with -protocol grpc")
	fs.Var(&c.signal, "signal", "the `signal` that asks the service to stop")
	fs.IntVar(&c.exitCode, "exit-code", 0, "the exit `code` of a clean stop; death by SIGTERM is 143")

	fs.IntVar(&c.rounds, "rounds", c.rounds, "the `number` of times to start and stop the service")
	fs.Var((*duration)(&c.warmup), "warmup", "the `time` under load before the signal")
	fs.Var((*duration)(&c.lag), "lag", "the `time` after the signal for which new connections are still opened")
	fs.Var((*duration)(&c.grace), "grace", "the `time` from the signal to SIGKILL")
	fs.Var((*duration)(&c.timeout), "timeout", "the longest `time` to wait for readiness, or for one response")
	fs.BoolVar(&c.json, "json", false, "print the report as JSON")
	return fs
}

func printUsage(w io.Writer) {
	fmt.Fprint(w, `Usage: drill [flags] -- command [argument ...]

Starts an HTTP or gRPC service with PORT set, stops it under load, and says
whether it lost anything. Exits 0 on a pass, 1 on a failure, 2 if it cannot run.

`)
	c := defaults()
	fs := c.flags()
	fs.SetOutput(w)
	fs.PrintDefaults()
}

func parseFlags(args []string) (config, error) {
	c := defaults()
	fs := c.flags()
	if err := fs.Parse(args); err != nil {
		return c, fmt.Errorf("%w (drill -h lists the flags)", err)
	}
	c.command = fs.Args()
	given := map[string]bool{}
	fs.Visit(func(f *flag.Flag) { given[f.Name] = true })
	c.patient = given["timeout"]
	if c.protocol == grpc {
		c.defaultToHealthService(given)
	}
	if c.stream == "" {
		if given["streams"] {
			return c, errors.New("-streams needs -stream, the path to hold open, as in -stream /events")
		}
		c.streams = 0
	}
	if err := c.completeRequest(); err != nil {
		return c, err
	}
	// In "-body two words -- ./myservice" the flags end early.
	if dashes := len(args) - len(c.command) - 1; dashes >= 0 && args[dashes] != "--" && slices.Contains(c.command, "--") {
		return c, errors.New("a word before the -- is not a flag: put quotes around a value that holds a space")
	}
	return c, c.validate()
}

// defaultToHealthService makes gRPC's health service the request and both probes, unless they were given.
func (c *config) defaultToHealthService(given map[string]bool) {
	if !given["request"] {
		c.path = healthCheck
	}
	if !given["ready"] {
		c.ready = "grpc:"
	}
	if !given["live"] {
		c.live = "grpc:liveness"
	}
}

func (c *config) validate() error {
	switch {
	case len(c.command) == 0:
		return errors.New("name the service to run, as in: drill -request 'GET /orders' -- ./myservice (drill -h lists the flags)")
	case c.rounds < 1:
		return errors.New("-rounds must be at least 1")
	case c.clients < 1 || c.clients > maxClients:
		return fmt.Errorf("-clients must be from 1 to %d", maxClients)
	case c.idle < 0 || c.idle > maxClients:
		return fmt.Errorf("-idle must be from 0 to %d", maxClients)
	case c.stream != "" && (c.streams < 1 || c.streams > maxClients):
		return fmt.Errorf("-streams must be from 1 to %d", maxClients)
	case c.port < 0 || c.port > 65535:
		return errors.New("-port must be from 1 to 65535")
	case c.exitCode < 0 || c.exitCode > 255:
		return errors.New("-exit-code must be from 0 to 255")
	case c.lag >= c.grace:
		return fmt.Errorf("-lag (%v) must be shorter than -grace (%v), or no service could pass", c.lag, c.grace)
	case 2*c.rtt >= c.timeout:
		return fmt.Errorf("-timeout (%v) must be more than twice -rtt (%v), or requests would time out on their way", c.timeout, c.rtt)
	}
	return nil
}

// duration is flag.Duration with an error that shows a valid value.
type duration time.Duration

func (d *duration) String() string { return time.Duration(*d).String() }

func (d *duration) Set(s string) error {
	parsed, err := time.ParseDuration(strings.TrimSpace(s))
	if err != nil || parsed < 0 || parsed > 24*time.Hour {
		return errors.New("give a time from 0 to 24h with its unit, such as 500ms or 30s")
	}
	*d = duration(parsed)
	return nil
}
