//go:build unix

// Outbox measures the relay on PostgreSQL, with its default durability: against a loop that
// publishes and deletes one row at a time, from commit to stream, and in memory.
package main

import (
	"bufio"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/metrics"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/outbox"
	"github.com/fxgrace/fxgrace/internal/bench/measure"
	"github.com/fxgrace/fxgrace/internal/bench/pgserver"
)

func check(err error) {
	if err != nil {
		panic(err) // not log.Fatal, which would leave the servers running
	}
}

func must[T any](v T, err error) T { check(err); return v }

var ctx = context.Background()

type bench struct {
	db  *sql.DB
	url string
	js  jetstream.JetStream
}

func main() {
	if len(os.Args) == 3 && os.Args[1] == "broker" {
		serveBroker(os.Args[2])
		return
	}
	dir, store := must(os.MkdirTemp("", "postgres")), must(os.MkdirTemp("", "broker"))
	defer os.RemoveAll(dir)
	defer os.RemoveAll(store)
	defer must(pgserver.Start(dir, ""))()

	// The broker has a process of its own, so that its heap is not measured.
	broker := exec.Command(must(os.Executable()), "broker", store)
	alive, out := must(broker.StdinPipe()), must(broker.StdoutPipe())
	check(broker.Start())
	defer func() { alive.Close(); _ = broker.Wait() }()
	url, _, err := bufio.NewReader(out).ReadLine()
	check(err)

	b := bench{db: must(sql.Open("pgx", "user=app dbname=postgres host="+dir)), url: string(url)}
	b.js = must(jetstream.New(must(nats.Connect(b.url))))
	_, stop := b.start() // makes the table
	stop()

	measure.Header()
	for _, subjects := range []int{1000, 10, 1} {
		measure.Compare(3,
			func() float64 { return b.rate(10_000, subjects, b.relay) },
			func() float64 { return b.rate(2_000, subjects, b.oneAtATime) },
		).AtLeast(fmt.Sprintf("events of 256 bytes a second, subjects: %d", subjects), 5)
	}
	fmt.Printf("\n| a quiet service | ms from commit to stream |\n| --- | --- |\n")
	fmt.Printf("| the transaction commits just after Add | %s |\n| it commits 200 to 300 ms later | %s |\n", b.latency(0), b.latency(200*time.Millisecond))
	fmt.Printf("\n| backlog | most live heap while it is relayed, MiB |\n| --- | --- |\n")
	for _, backlog := range []int{10_000, 100_000} {
		fmt.Printf("| %d | %.1f |\n", backlog, peakHeap(func() { b.rate(backlog, 1000, b.relay) }))
	}
}

func serveBroker(dir string) {
	s := must(server.NewServer(&server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, StoreDir: dir, NoLog: true, NoSigs: true}))
	s.Start()
	s.ReadyForConnections(time.Minute)
	fmt.Println(s.ClientURL())
	_, _ = io.Copy(io.Discard, os.Stdin) // until the parent has finished
	s.Shutdown()
}

func (b bench) start() (events *outbox.Outbox, stop func()) {
	app := fx.New(fx.NopLogger, fxdrain.Module, fxqueue.Module, outbox.Module, fx.Supply(b.db, zap.NewNop()), fx.Populate(&events),
		fx.Decorate(func(o fxqueue.Options) fxqueue.Options { o.URL = b.url; return o }))
	check(app.Start(ctx))
	return events, func() { check(app.Stop(ctx)) }
}

func (b bench) newStream() jetstream.Stream {
	_ = b.js.DeleteStream(ctx, "BENCH") // the first time there is none
	return must(b.js.CreateStream(ctx, jetstream.StreamConfig{Name: "BENCH", Subjects: []string{"bench.*"}}))
}

// rate is how many events a second empty takes from the table to the stream.
func (b bench) rate(events, subjects int, empty func()) float64 {
	stream := b.newStream()
	must(b.db.Exec(`TRUNCATE fxgrace_outbox`))
	must(b.db.Exec(`INSERT INTO fxgrace_outbox (subject, message_id, data)
		SELECT 'bench.' || i % $2, i, repeat('x', 256)::bytea FROM generate_series(1, $1::int) i`, events, subjects))
	began := time.Now()
	empty()
	elapsed := time.Since(began)
	if stored := must(stream.Info(ctx)).State.Msgs; stored != uint64(events) {
		panic(fmt.Sprintf("the stream has %d events of %d", stored, events))
	}
	return float64(events) / elapsed.Seconds()
}

// relay's time includes the app's start and stop.
func (b bench) relay() {
	_, stop := b.start()
	defer stop()
	for left := true; left; time.Sleep(5 * time.Millisecond) {
		check(b.db.QueryRow(`SELECT max(position) IS NOT NULL FROM fxgrace_outbox`).Scan(&left))
	}
}

// oneAtATime is the usual relay of one's own, without the lock that a second replica would need.
func (b bench) oneAtATime() {
	for {
		var (
			position    int64
			subject, id string
			data        []byte
		)
		err := b.db.QueryRow(`SELECT position, subject, message_id, data FROM fxgrace_outbox ORDER BY position LIMIT 1`).Scan(&position, &subject, &id, &data)
		if errors.Is(err, sql.ErrNoRows) {
			return
		}
		check(err)
		must(b.js.Publish(ctx, subject, data, jetstream.WithMsgID(id)))
		must(b.db.Exec(`DELETE FROM fxgrace_outbox WHERE position = $1`, position))
	}
}

// latency runs from the call of Commit to the time that the stream gives the message, by one machine's clock.
func (b bench) latency(hold time.Duration) (ms measure.Sample) {
	stream := b.newStream()
	events, stop := b.start()
	defer stop()
	const samples = 25
	for i := range samples {
		tx := must(b.db.Begin())
		check(events.Add(ctx, tx, fxqueue.Outgoing{Subject: "bench.1", Data: make([]byte, 256)}))
		time.Sleep(hold + hold/2*time.Duration(i)/samples)
		committed := time.Now()
		check(tx.Commit())
		time.Sleep(300 * time.Millisecond) // the relay is idle again by then
		m, err := stream.GetMsg(ctx, uint64(i+1))
		for ; errors.Is(err, jetstream.ErrMsgNotFound); m, err = stream.GetMsg(ctx, uint64(i+1)) {
			time.Sleep(10 * time.Millisecond)
		}
		ms = append(ms, must(m, err).Time.Sub(committed).Seconds()*1000)
	}
	return ms
}

// peakHeap is the most that any garbage collection found alive while f ran, in MiB.
func peakHeap(f func()) float64 {
	runtime.GC()
	done := make(chan struct{})
	peak := make(chan uint64)
	go func() {
		live, most := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}, uint64(0)
		for {
			select {
			case <-time.After(time.Millisecond):
				metrics.Read(live)
				most = max(most, live[0].Value.Uint64())
			case <-done:
				peak <- most
				return
			}
		}
	}()
	f()
	close(done)
	return float64(<-peak) / (1 << 20)
}
