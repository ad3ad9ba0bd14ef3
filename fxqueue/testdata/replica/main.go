// Replica is a service whose messages tell it what to do, for tests that need real processes.
//
// The first line of a message is "ID ACTION MILLISECONDS". The handler notes
// "began ID", sleeps that long and then acts:
//
//	ok       notes "handled ID" and succeeds
//	fail     notes "failed ID" and fails
//	flaky    fails at its first attempt, and is ok on later ones
//	job      does a hundred steps, noting "step N" before each checkpoint, and is then ok
//	stuck    makes the same checkpoint on every run, and is then ok
//	exit     exits
//	panic    panics in a goroutine of its own
//	oom      allocates memory without end
//
// CONSUMERS lists the durables of the stream ORDERS, each of which takes the
// subjects orders.NAME.>. WORKERS, ACK_WAIT and MAX_ACK_PENDING configure them.
// DATABASE names a file: while it is missing, handlers fail, and no check shows
// that. With BROKEN, every message is an exit.
// With HOLD_AT, a job notes "held ID" after that many steps of each run, and
// waits for a stop before their last checkpoint.
// Replicas append their notes, with their process ID and the time, to the file JOURNAL.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"github.com/caarlos0/env/v11"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxqueue"
)

type service struct {
	Consumers     []string      `env:"CONSUMERS" envDefault:"billing"`
	Workers       int           `env:"WORKERS"`
	AckWait       time.Duration `env:"ACK_WAIT" envDefault:"1s"`
	MaxAckPending int           `env:"MAX_ACK_PENDING"`
	Database      string        `env:"DATABASE"`
	Broken        bool          `env:"BROKEN"`
	HoldAt        int           `env:"HOLD_AT"`
	Journal       string        `env:"JOURNAL,required"`

	journal *os.File
	seq     *fxdrain.Sequence
}

func main() {
	s, err := env.ParseAs[service]()
	if err == nil {
		s.journal, err = os.OpenFile(s.Journal, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	}
	if err != nil {
		log.Fatal(err)
	}
	fx.New(fx.NopLogger, fxdrain.Module, fxhealth.Module, fxqueue.Module, fx.Provide(fxqueue.AsConsumers(s.consumers)),
		fx.Invoke(func(seq *fxdrain.Sequence) {
			go func() {
				<-seq.Started()
				fmt.Println("replica started")
			}()
		})).Run()
}

func (s service) consumers(seq *fxdrain.Sequence) (all []fxqueue.Consumer) {
	s.seq = seq
	for _, name := range s.Consumers {
		all = append(all, fxqueue.Consumer{
			Stream: "ORDERS", Name: name, Workers: s.Workers, Handle: s.handle,
			Config: jetstream.ConsumerConfig{FilterSubject: "orders." + name + ".>", AckWait: s.AckWait, MaxAckPending: s.MaxAckPending},
		})
	}
	return all
}

func (s service) query() (err error) {
	if s.Database != "" {
		_, err = os.Stat(s.Database)
	}
	return err
}

var hoard [][]byte

func (s service) handle(ctx context.Context, m *fxqueue.Message) error {
	var id, action string
	var milliseconds time.Duration
	line, _, _ := bytes.Cut(m.Data, []byte("\n"))
	if _, err := fmt.Sscan(string(line), &id, &action, &milliseconds); err != nil {
		return fxqueue.Permanent(err)
	}
	s.note("began", id)
	time.Sleep(milliseconds * time.Millisecond)
	if err := s.query(); err != nil && action != "fail" {
		s.note("unavailable", id)
		return err
	}
	if err := s.work(ctx, m, id, action); err != nil {
		return err
	}
	switch {
	case action == "fail", action == "flaky" && m.Attempt == 1:
		s.note("failed", id)
		return errors.New("declined")
	case action == "exit", s.Broken:
		os.Exit(3)
	case action == "panic":
		go panic("nobody recovers this")
		select {}
	case action == "oom":
		for {
			hoard = append(hoard, make([]byte, 256<<20)) // never touched, so it costs only address space
		}
	}
	s.note("handled", id)
	return nil
}

func (s service) work(ctx context.Context, m *fxqueue.Message, id, action string) error {
	if action == "stuck" {
		return m.Checkpoint(ctx, []byte{1})
	}
	// The progress has a byte for each step that is done.
	for first, step := len(m.Progress), len(m.Progress); action == "job" && step < 100; step++ {
		s.note("step", strconv.Itoa(step))
		if step+1-first == s.HoldAt {
			s.note("held", id)
			<-s.seq.Draining()
		}
		if err := m.Checkpoint(ctx, make([]byte, step+1)); err != nil {
			return err
		}
	}
	return nil
}

func (s service) note(event, id string) {
	if _, err := fmt.Fprintln(s.journal, event, id, os.Getpid(), time.Now().UnixMilli()); err != nil {
		log.Fatal(err)
	}
}
