// Stops counts what fails when a server is stopped under load. It prints three tables,
// or those that are named:
//
//	go run -C internal/bench ./stops [flags] [peers] [clients] [thousand]
//
//	peers     the drill against fxgrace and its peers
//	clients   Node's, Java's and grpc-js's clients against fxgrace and against sleep-then-stop
//	thousand  the drill against fxgrace alone, for many stops
//
// The table of clients leaves out one that is not installed, and says how to install it.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
)

// server is a program and its argument.
type server struct{ name, program, mode string }

// protocol is a kind of request, and the servers that take it. Ours is the first.
type protocol struct {
	name    string
	request []string
	servers []server
}

var (
	ours        = server{"fxgrace", "fxserver", "fxgrace"}
	sleeper     = server{"fx, sleep 1 s, `Shutdown`", "fxserver", "sleep"}
	oursGRPC    = server{"fxgrace", "grpcserver", "fxgrace"}
	sleeperGRPC = server{"fx, sleep 1 s, `GracefulStop`", "grpcserver", "sleep"}

	post      = []string{"-request", "POST /orders", "-body", `{"item":"tea"}`}
	place     = []string{"-request", "/shop.Orders/Place", "-body", "\x0a\x03tea"} // PlaceRequest{item: "tea"}
	protocols = []protocol{
		{"http1", post, []server{ours, sleeper, {"fx, `Shutdown`", "fxserver", "shutdown"}, {"go-zero", "gozero", ""}}},
		{"http2", post, []server{ours, sleeper}},
		{"grpc", place, []server{oursGRPC, sleeperGRPC}},
	}
)

// An idle client would add its grace to each of our stops, and can fail no request.
var (
	// The delay is as long as the peers' sleeps. Routing catches up within it, and then after it.
	comparisons = []scenario{
		{flags: "-clients 20 -idle 0 -lag 500ms", delay: "1s"},
		{flags: "-clients 20 -idle 0 -lag 1500ms", delay: "1s"},
	}
	// Routing outlasts the delay and a whole quiet period, so each stop has to notice
	// that connections still come, and to retire those too.
	manyStops = scenario{flags: "-clients 12 -idle 0 -think 40ms -warmup 100ms -lag 1200ms", delay: "100ms"}
)

// bench is what the flags ask for.
type bench struct {
	programs
	protocols                          []protocol
	rounds, deploys, stops, sideBySide int
}

var tables = map[string]func(bench) error{"peers": bench.peers, "clients": bench.clients, "thousand": bench.thousand}

func main() {
	b := bench{protocols: protocols}
	flag.Func("protocols", "the `protocols` to run (default http1,http2,grpc)", b.choose)
	flag.IntVar(&b.rounds, "rounds", 10, "peers: stops of each server in each comparison")
	flag.IntVar(&b.deploys, "deploys", 20, "clients: stops of each server under each client")
	flag.IntVar(&b.stops, "stops", 1000, "thousand: stops on each protocol")
	// A stop mostly waits, and eight of them fill a core. More would only slow each other.
	flag.IntVar(&b.sideBySide, "side-by-side", 8*runtime.NumCPU(), "thousand: how many stops run at once")
	flag.Parse()
	names := flag.Args()
	if len(names) == 0 {
		names = []string{"peers", "clients", "thousand"}
	}
	if err := b.run(names); err != nil {
		log.Fatal(err)
	}
}

func (b *bench) choose(names string) error {
	b.protocols = nil
	for name := range strings.SplitSeq(names, ",") {
		i := slices.IndexFunc(protocols, func(p protocol) bool { return p.name == strings.TrimSpace(name) })
		if i < 0 {
			return fmt.Errorf("%q is not http1, http2 or grpc", name)
		}
		b.protocols = append(b.protocols, protocols[i])
	}
	return nil
}

func (b bench) run(names []string) error {
	if min(b.rounds, b.deploys, b.stops, b.sideBySide) < 1 {
		return errors.New("-rounds, -deploys, -stops and -side-by-side must be at least 1; to leave a table out, name the others")
	}
	for _, name := range names {
		if tables[name] == nil {
			return fmt.Errorf("there is no table %q: name peers, clients or thousand, after any flags", name)
		}
	}
	dir, err := os.MkdirTemp("", "stops")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	b.programs = programs(dir)
	for _, name := range names {
		if err := tables[name](b); err != nil {
			return err
		}
	}
	return nil
}

// peers runs a protocol's servers side by side, so that noise hits all alike.
func (b bench) peers() error {
	for _, s := range comparisons {
		printHeader(s.String())
		for _, proto := range b.protocols {
			if err := b.build(proto.servers...); err != nil {
				return err
			}
			results, err := inParallel(len(proto.servers), func(i int) ([]round, error) { return b.drill(s, proto, proto.servers[i], b.rounds) })
			if err != nil {
				return err
			}
			for i, srv := range proto.servers {
				printRow(proto.name, srv.name, results[i])
			}
		}
		fmt.Println()
	}
	return nil
}

// thousand shares many stops of ours between several drills.
func (b bench) thousand() error {
	drills := min(b.sideBySide, b.stops)
	printHeader(fmt.Sprintf("%v, %d side by side", manyStops, drills))
	for _, proto := range b.protocols {
		srv := proto.servers[0]
		if err := b.build(srv); err != nil {
			return err
		}
		results, err := inParallel(drills, func(i int) ([]round, error) { return b.drill(manyStops, proto, srv, (b.stops+i)/drills) })
		if err != nil {
			return err
		}
		printRow(proto.name, srv.name, slices.Concat(results...))
	}
	fmt.Println()
	return nil
}

func inParallel[T any](n int, run func(i int) (T, error)) ([]T, error) {
	results, errs := make([]T, n), make([]error, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { results[i], errs[i] = run(i) })
	}
	wg.Wait()
	return results, errors.Join(errs...)
}
