package fxqueue_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

const progressStream = "DEAD_LETTERS_PROGRESS"

// wantNothingKept waits until no record and no progress is left.
func (b *broker) wantNothingKept() {
	b.t.Helper()
	testkit.Until(b.t, "the records and the progress are deleted", func() bool {
		return b.stream(historyStream).State.Msgs+b.stream(progressStream).State.Msgs == 0
	})
}

func (b *broker) progressSubject(sequence uint64) string {
	return strings.Replace(b.recordSubject(sequence), historyStream, progressStream, 1)
}

// puppet is a handler that a test drives, one run at a time.
type puppet struct {
	t     *testing.T
	began chan *fxqueue.Message
	calls chan func(context.Context, *fxqueue.Message)
	ends  chan error
}

func newPuppet(t *testing.T) *puppet {
	return &puppet{t, make(chan *fxqueue.Message, 10), make(chan func(context.Context, *fxqueue.Message)), make(chan error)}
}

func (p *puppet) consumer() fxqueue.Consumer {
	c := impatient(func(ctx context.Context, m *fxqueue.Message) error {
		for p.began <- m; ; {
			select {
			case call := <-p.calls:
				call(ctx, m)
			case err := <-p.ends:
				return err
			case <-p.t.Context().Done():
				return nil
			}
		}
	})
	c.Timeout = time.Hour
	return c
}

// resumes waits for the next run, and checks its progress.
func (p *puppet) resumes(want string) {
	p.t.Helper()
	m := testkit.Receive(p.t, p.began)
	if string(m.Progress) != want || want == "" && m.Progress != nil {
		p.t.Fatalf("delivery %d has the progress %.20q, want %.20q", m.Deliveries, m.Progress, want)
	}
}

func (p *puppet) checkpoint(progress string) error {
	result := make(chan error)
	p.calls <- func(ctx context.Context, m *fxqueue.Message) { result <- m.Checkpoint(ctx, []byte(progress)) }
	return <-result
}

// Replicas of different versions share this format: the test must never change.
func TestProgressFormat1(t *testing.T) {
	t.Parallel()
	t.Run("is written", func(t *testing.T) {
		s, b := setup(t)
		p := newPuppet(t)
		b.send(1)
		start(t, s.URL(), consume(p.consumer()))
		p.resumes("")
		ok(p.checkpoint("\x00page\r\n7"))
		got := must(must(b.Stream(t.Context(), progressStream)).GetLastMsgForSubject(t.Context(), b.progressSubject(1)))
		if string(got.Data) != "\x00page\r\n7" || got.Header.Get("Fxgrace-Format") != "1" || got.Header.Get("Fxgrace-Delivery") != "1" {
			t.Errorf("the checkpoint is %q, with %v", got.Data, got.Header)
		}
		if c := b.stream(progressStream).Config; c.MaxAge != 0 || c.MaxMsgsPerSubject != 1 || c.Discard != jetstream.DiscardNew {
			t.Errorf("the stream is %+v", c)
		}
		p.ends <- fxqueue.Snooze(time.Millisecond)
		p.resumes("\x00page\r\n7")
		record := must(must(b.Stream(t.Context(), historyStream)).GetLastMsgForSubject(t.Context(), b.recordSubject(1)))
		if string(record.Data) != `{"format":1,"delivery":1,"state":"ended","failures":0,"crashes":0}` ||
			record.Header.Get("Fxgrace-Progress") != "true" || record.Header.Get("Fxgrace-Snoozed") != "true" {
			t.Errorf("the record is %s, with %v", record.Data, record.Header)
		}
	})
	for _, format := range []string{"1", "2"} {
		t.Run("is read, unless it is newer", func(t *testing.T) {
			s, b := setup(t)
			b.send(1)
			b.bounce(1)
			b.makeHistory(func(*jetstream.StreamConfig) {})
			must(b.CreateStream(t.Context(), jetstream.StreamConfig{Name: progressStream, Subjects: []string{progressStream + ".>"}, MaxMsgsPerSubject: 1}))
			must(b.PublishMsg(t.Context(), &nats.Msg{
				Subject: b.recordSubject(1), Header: nats.Header{"Fxgrace-Progress": {"true"}},
				Data: []byte(`{"format":1,"delivery":1,"state":"ended","failures":0,"crashes":0}`),
			}))
			must(b.PublishMsg(t.Context(), &nats.Msg{
				Subject: b.progressSubject(1), Header: nats.Header{"Fxgrace-Format": {format}, "Fxgrace-Delivery": {"1"}}, Data: []byte("page 7"),
			}))
			p := newPuppet(t)
			a := start(t, s.URL(), consume(p.consumer()))
			if format == "1" {
				p.resumes("page 7")
			} else if a.awaitLog("its progress cannot be read"); len(p.began) > 0 {
				t.Error("the job was started again from nothing")
			}
		})
	}
}

func TestAReplicaThatHasLostAJobLeavesItsSuccessorAlone(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name                     string
		before                   string // the progress that the first replica has made
		checkpoints, successorOK bool
	}{
		{name: "at its first checkpoint", checkpoints: true},
		{name: "at a later one", before: "1", checkpoints: true},
		{name: "after the successor has finished", before: "1", checkpoints: true, successorOK: true},
		{name: "when it fails"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s, b := setup(t)
			deliveries := must(b.Conn().SubscribeSync("$JS.ACK.>"))
			b.send(1)
			old, next := newPuppet(t), newPuppet(t)
			first := start(t, s.URL(), consume(old.consumer()))
			old.resumes("")
			if c.before != "" {
				ok(old.checkpoint(c.before))
			}
			// A NAK in its name does at once what AckWait would do to a silent replica. Its one worker is busy, so it has no pull open.
			ok(b.Conn().Publish(must(deliveries.NextMsg(testkit.Patience)).Subject, []byte("-NAK")))
			ok(first.client.Pause("ORDERS", "billing"))
			second := start(t, s.URL(), consume(next.consumer()))
			next.resumes(c.before)
			ok(next.checkpoint("2"))
			if c.successorOK {
				next.ends <- nil
				b.wantNothingKept()
			}

			err := errDeclined
			if c.checkpoints {
				err = old.checkpoint("stale")
				wantError(t, err, "another replica")
			}
			old.ends <- err
			first.awaitLog(map[bool]string{true: "is left to it", false: "will be retried"}[c.checkpoints])
			if first.stop(); c.successorOK {
				b.wantNothingKept()
				return
			}
			if delivered := b.info().Delivered.Consumer; c.checkpoints && delivered != 2 {
				t.Errorf("the message was delivered %d times", delivered)
			}
			stopped := second.stopping()
			next.ends <- errDeclined
			ok(testkit.Receive(t, stopped))
			start(t, s.URL(), consume(next.consumer()))
			next.resumes("2")
		})
	}
}

func TestProgressOutlivesItsRecord(t *testing.T) {
	s, b := setup(t)
	b.makeHistory(func(c *jetstream.StreamConfig) { c.MaxAge = 100 * time.Millisecond })
	b.send(1)
	p := newPuppet(t)
	a := start(t, s.URL(), consume(p.consumer()))
	p.resumes("")
	ok(p.checkpoint("half"))
	testkit.Until(t, "the record has expired", func() bool { return b.stream(historyStream).State.Msgs == 0 })
	stopped := a.stopping()
	p.ends <- errDeclined
	ok(testkit.Receive(t, stopped))
	start(t, s.URL(), consume(p.consumer()))
	p.resumes("half")
	p.ends <- nil
	b.wantNothingKept()
}

func TestProgressIsLimitedAndSurvivesTheLossOfItsStreamOrDurable(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	b.bounce(5)
	p, largest := newPuppet(t), strings.Repeat("x", 64<<10)
	a := start(t, s.URL(), consume(p.consumer()))
	p.resumes("")
	ok(p.checkpoint("first"))
	ok(b.DeleteStream(t.Context(), progressStream))
	ok(p.checkpoint(largest))
	wantError(t, p.checkpoint(largest+"x"), "65537 bytes", "limit of 65536")
	p.ends <- errDeclined
	p.resumes(largest)
	stopped := a.stopping()
	p.ends <- errDeclined
	ok(testkit.Receive(t, stopped))

	// The new durable counts from 1, and what the old one left is no successor's.
	ok(b.DeleteConsumer(t.Context(), "ORDERS", "billing"))
	start(t, s.URL(), consume(p.consumer()))
	p.resumes("")
	ok(p.checkpoint("again"))
}

func TestTheProgressOfAMessageThatEndedOtherwiseIsSweptUp(t *testing.T) {
	s, b := setup(t)
	b.send(2)
	p := newPuppet(t)
	start(t, s.URL(), consume(p.consumer()), timers(func(t *fxqueue.Timers) { t.History.Sweep = time.Millisecond }))
	p.resumes("")
	ok(p.checkpoint("gone"))
	p.ends <- fxqueue.Snooze(time.Hour)
	p.resumes("")
	ok(p.checkpoint("alive"))
	ok(must(b.Stream(t.Context(), "ORDERS")).Purge(t.Context(), jetstream.WithPurgeSequence(2)))
	testkit.Until(t, "only one is left", func() bool { ok(p.checkpoint("alive")); return b.stream(progressStream).State.Msgs == 1 })
	if left := must(must(b.Stream(t.Context(), progressStream)).GetLastMsgForSubject(t.Context(), b.progressSubject(2))); !bytes.Equal(left.Data, []byte("alive")) {
		t.Errorf("%q is left", left.Data)
	}
}

func TestACheckpointThatCannotBeStoredSaysWhy(t *testing.T) {
	t.Parallel()
	const users = `authorization { users: [{user: admin, password: admin}, {user: app, password: app, permissions: {publish: {deny: [%q]}}}] }`
	const account = `accounts { A { jetstream: {max_streams: 3}, users: [{user: admin, password: admin}, {user: app, password: app}] } }`
	for _, c := range []struct {
		config   string
		disabled bool
		want     string
	}{
		{config: fmt.Sprintf(users, progressStream+".>"), want: "let the user publish to DEAD_LETTERS_PROGRESS.>"},
		{config: fmt.Sprintf(users, "$JS.API.STREAM.CREATE."+historyStream), want: noHistory},
		{config: account, want: "make room for the stream"},
		{config: account, disabled: true, want: "QUEUE_DISABLE_HISTORY"},
	} {
		t.Run(c.want, func(t *testing.T) {
			t.Parallel()
			s, p := natstest.StartConfig(t, c.config), newPuppet(t)
			newBroker(t, "nats://admin:admin@"+s.Addr(), orders).send(1)
			start(t, "nats://app:app@"+s.Addr(), consume(p.consumer()), options(func(o *fxqueue.Options) { o.DisableHistory = c.disabled }))
			p.resumes("")
			err := p.checkpoint("half")
			if wantError(t, err, c.want); fxqueue.IsSnooze(err) || errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("%v is no refusal", err)
			}
		})
	}
}
