package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/fxgrace/fxgrace/internal/bench/measure"
	"github.com/fxgrace/fxgrace/internal/load/foreign"
)

// Routing catches up inside the delay, which is as long as the peers' sleep.
const deployDelay, deployLag = time.Second, 500 * time.Millisecond

// caller is a foreign client, its request, and the servers that take it: ours, then sleep-then-stop.
type caller struct {
	foreign.Client
	protocol, path, request string
	servers                 [2]server
}

var callers = []caller{
	{foreign.Node, "http2", "/orders", "5 ms POSTs", [2]server{ours, sleeper}},
	{foreign.GRPCJS, "grpc", "/shop.Orders/Place", "5 ms calls, retries off", [2]server{oursGRPC, sleeperGRPC}},
	{foreign.Java, "http2", "/payments", "500 ms POSTs", [2]server{ours, sleeper}},
}

// traffic is a shape of load, and its description.
type traffic struct {
	name string
	foreign.Shape
}

// The first two leave gaps between a connection's requests, short ones and long ones. The last leaves none.
var traffics = []traffic{
	{"2 connections, 1 caller each", foreign.Shape{Connections: 2, Callers: 1}},
	{"4 connections, 1 caller each, pausing up to 100 ms", foreign.Shape{Connections: 4, Callers: 1, Think: 100 * time.Millisecond}},
	{"1 connection, 4 callers, pausing up to 5 ms", foreign.Shape{Connections: 1, Callers: 4, Think: 5 * time.Millisecond}},
}

// rollout is what a client went through in a series of deploys.
type rollout struct {
	foreign.Result
	cameBack int // connections that were opened to an instance after its SIGTERM
	exits    measure.Sample
}

// clients runs all of a client's rollouts side by side, so that noise hits both servers alike.
func (b bench) clients() error {
	cert, err := foreign.NewCertificate(string(b.programs))
	if err != nil {
		return err
	}
	fmt.Printf("%d deploys for each figure, with routing %v behind, against `DRAIN_DELAY=%v` and a sleep as long:\n\n", b.deploys, deployLag, deployDelay)
	fmt.Println("| client | traffic | failed with fxgrace | failed with sleep-then-stop | connections that came back | ms to exit |")
	fmt.Println(strings.Repeat("| --- ", 6) + "|")
	var notes []string
	for _, c := range callers {
		if !slices.ContainsFunc(b.protocols, func(p protocol) bool { return p.name == c.protocol }) {
			continue
		}
		version, err := c.Version(context.Background())
		if err != nil {
			notes = append(notes, err.Error())
			continue
		}
		if err := b.build(c.servers[:]...); err != nil {
			return err
		}
		results, err := inParallel(2*len(traffics), func(i int) (rollout, error) { return b.rollOut(c, traffics[i/2], c.servers[i%2], cert) })
		if err != nil {
			return fmt.Errorf("%s: %w", c.Name, err)
		}
		reasons := [2]map[string]int{{}, {}}
		for i, t := range traffics {
			us, peer := results[2*i], results[2*i+1]
			fmt.Printf("| %s %s, %s | %s | %d of %d | %d of %d | %d against %d | %.0f against %.0f |\n", c.Name, version, c.request, t.name,
				us.Failed, us.Failed+us.OK, peer.Failed, peer.Failed+peer.OK, us.cameBack, peer.cameBack, us.exits.Median(), peer.exits.Median())
		}
		for i, r := range results {
			for reason, n := range r.Reasons {
				reasons[i%2]["`"+reason+"`"] += n
			}
		}
		for i, srv := range c.servers {
			if len(reasons[i]) > 0 {
				notes = append(notes, fmt.Sprintf("%s with %s: %s", c.Name, srv.name, list(reasons[i], "; ")))
			}
		}
	}
	fmt.Println()
	for _, note := range notes {
		fmt.Println("-", note)
	}
	fmt.Println()
	return nil
}

// rollOut keeps one client calling while instance after instance takes over from the last.
func (b bench) rollOut(c caller, t traffic, srv server, cert foreign.Certificate) (r rollout, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Duration(b.deploys+1)*time.Minute)
	defer cancel()
	current, err := b.start(ctx, srv, cert)
	if err != nil {
		return r, err
	}
	defer func() { current.kill() }()
	relay, err := foreign.NewRelay(current.addr)
	if err != nil {
		return r, err
	}
	defer relay.Close()
	t.Timeout = 5 * time.Second
	client, err := c.Start(string(b.programs), relay, c.path, cert, t.Shape)
	if err != nil {
		return r, err
	}
	defer client.Close()

	deploy := func(old, next *instance) error {
		defer old.kill()
		// With two requests for each loop, the client has made its connections.
		if err := client.Call(ctx, 2*t.Connections*t.Callers); err != nil {
			return err
		}
		time.Sleep(rand.N(deployLag)) // or the signal would always come just after a response
		opened, signalled := relay.Opened(), time.Now()
		if err := old.terminate(); err != nil {
			return err
		}
		time.Sleep(deployLag)
		r.cameBack += relay.Opened() - opened
		relay.Route(next.addr)
		err := old.wait()
		r.exits = append(r.exits, float64(time.Since(signalled).Milliseconds()))
		return err
	}
	for range b.deploys {
		next, err := b.start(ctx, srv, cert)
		if err != nil {
			return r, err
		}
		old := current
		current = next
		if err := deploy(old, next); err != nil {
			return r, err
		}
	}
	err = client.Pause(ctx)
	r.Result = client.Result()
	return r, err
}
