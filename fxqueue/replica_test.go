package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/internal/testkit"
)

const replicaStarted = "replica started"

// deployment starts processes of testdata/replica that share a broker and a journal.
type deployment struct {
	t       *testing.T
	command []string
	env     []string
	journal string
}

func newDeployment(t *testing.T, bin, url string, env ...string) *deployment {
	d := &deployment{t: t, command: []string{bin}, journal: filepath.Join(t.TempDir(), "journal")}
	d.env = append([]string{
		"NATS_URL=" + url, "JOURNAL=" + d.journal, "DRAIN_DELAY=0s", "DRAIN_TIMEOUT=50s", "NATS_CONNECT_TIMEOUT=1m",
		"QUEUE_RETRY_DELAY=10ms", "QUEUE_MAX_RETRY_DELAY=100ms",
	}, env...)
	return d
}

func (d *deployment) start() *testkit.Process {
	cmd := exec.Command(d.command[0], d.command[1:]...)
	cmd.Env = testkit.Env(d.env...)
	return testkit.StartCmd(d.t, cmd)
}

// stop wants exit 0 from a replica, once it has started.
func (d *deployment) stop(replica *testkit.Process) {
	d.t.Helper()
	replica.Await(replicaStarted)
	if replica.Signal(syscall.SIGTERM); replica.Wait() != 0 {
		d.t.Fatalf("a stop exited with %d", replica.Wait())
	}
}

// note is one line of the journal.
type note struct {
	event, id, pid string
	at             time.Time
}

func (d *deployment) notes() (notes []note) {
	text, err := os.ReadFile(d.journal)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for line := range strings.Lines(string(must(text, err))) {
		if fields := strings.Fields(line); strings.HasSuffix(line, "\n") {
			n := note{event: fields[0], id: fields[1], pid: fields[2]}
			if len(fields) > 3 { // which the previous release's replica leaves out
				n.at = time.UnixMilli(must(strconv.ParseInt(fields[3], 10, 64)))
			}
			notes = append(notes, n)
		}
	}
	return notes
}

// tally counts an event for each message.
func (d *deployment) tally(event string) map[string]int {
	counts := map[string]int{}
	for _, n := range d.notes() {
		if n.event == event {
			counts[n.id]++
		}
	}
	return counts
}

func (d *deployment) awaitHandled(messages int) {
	d.t.Helper()
	testkit.Until(d.t, fmt.Sprint(messages, " messages are handled"), func() bool { return len(d.tally("handled")) >= messages })
}

// instruct stores a message for testdata/replica.
func (b *broker) instruct(subject, id, action string, milliseconds int, padding ...byte) {
	b.t.Helper()
	msg := &nats.Msg{Subject: subject, Data: append(fmt.Appendln(nil, id, action, milliseconds), padding...)}
	b.eventually("a message is stored", func(ctx context.Context) error {
		_, err := b.PublishMsg(ctx, msg, jetstream.WithMsgID(id))
		return err
	})
}

// finished says whether the durables have delivered messages, and have nothing left to deliver or
// to wait for. One that has delivered none may be so new that it has yet to count what is pending.
func (b *broker) finished(names ...string) bool {
	for _, name := range names {
		c, err := b.Consumer(b.t.Context(), "ORDERS", name)
		if err != nil {
			return false
		}
		if info := c.CachedInfo(); info.Delivered.Consumer == 0 || info.NumPending > 0 || info.NumAckPending > 0 {
			return false
		}
	}
	return true
}

// ackFloor returns the sequence up to which a durable's messages are settled, or zero if it cannot say.
func (b *broker) ackFloor(name string) uint64 {
	c, err := b.Consumer(b.t.Context(), "ORDERS", name)
	if err != nil {
		return 0
	}
	return c.CachedInfo().AckFloor.Stream
}

// deadLetterErrors returns the error of each dead letter, by the first word of its data.
func (b *broker) deadLetterErrors() map[string]string {
	b.t.Helper()
	letters := map[string]string{}
	for sequence := range b.stream("DEAD_LETTERS").State.LastSeq {
		b.eventually("a dead letter is read", func(ctx context.Context) error {
			stream, err := b.Stream(ctx, "DEAD_LETTERS")
			if err != nil {
				return err
			}
			part, err := stream.GetMsg(ctx, sequence+1)
			if err == nil && part.Header.Get("Fxgrace-Part") == "1" {
				_, data, _ := strings.Cut(string(part.Data), "\r\n\r\n")
				id, _, _ := strings.Cut(data, " ")
				letters[id] = part.Header.Get("Fxgrace-Error")
			}
			return err
		})
	}
	return letters
}
