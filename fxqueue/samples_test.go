package fxqueue_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func charge(ctx context.Context, m *fxqueue.Message, pay func(context.Context, []byte) (busy bool, err error)) error {
	if !json.Valid(m.Data) {
		return fxqueue.Permanent(errors.New("the order is not JSON"))
	}
	busy, err := pay(ctx, m.Data)
	if busy {
		return fxqueue.RetryAfter(errors.New("the bank is busy"), time.Minute)
	}
	return err
}

func export(ctx context.Context, m *fxqueue.Message, copyPage func(ctx context.Context, cursor string) (next string, err error)) error {
	for cursor := string(m.Progress); ; {
		next, err := copyPage(ctx, cursor)
		if err != nil || next == "" {
			return err
		}
		cursor = next
		if err := m.Checkpoint(ctx, []byte(cursor)); err != nil {
			return err
		}
	}
}

// wantSampleIsHere checks that the function that a page shows is the one that this file runs.
func wantSampleIsHere(t *testing.T, page, function string) {
	start := "func " + function + "("
	_, rest, _ := strings.Cut(string(must(os.ReadFile("../docs/"+page))), "```go\n"+start)
	sample, _, found := strings.Cut(rest, "```")
	if !found || !strings.Contains(string(must(os.ReadFile("samples_test.go"))), start+sample) {
		t.Errorf("the sample in %s is not the one that is tested", page)
	}
}

func TestTheSampleOfRetriesAcksNothingWhileTheBankIsBusy(t *testing.T) {
	s, b := setup(t)
	wantSampleIsHere(t, "retries.md", "charge")
	b.send(10)
	a := start(t, s.URL(), consume(billing(func(ctx context.Context, m *fxqueue.Message) error {
		return charge(ctx, m, func(context.Context, []byte) (busy bool, err error) { return true, nil })
	})))
	testkit.Until(t, "each is to be retried", func() bool { return a.logs.FilterMessageSnippet("will be retried").Len() >= 10 })
	if delay := a.awaitLog("will be retried")["delay"]; delay != time.Minute || b.info().NumAckPending != 10 {
		t.Errorf("%d messages wait, for %v", b.info().NumAckPending, delay)
	}
}

func TestTheSampleOfLongJobsResumesAfterAStopAndAFailure(t *testing.T) {
	s, b := setup(t)
	wantSampleIsHere(t, "queue.md", "export")
	b.send(1)
	g, pages := newGate(t), make(chan string, 10)
	var failed atomic.Bool
	c := impatient(func(ctx context.Context, m *fxqueue.Message) error {
		return export(ctx, m, func(ctx context.Context, cursor string) (string, error) {
			pages <- fmt.Sprint(len(cursor), "@", m.Attempt)
			switch {
			case len(cursor) == 1:
				ok(g.then(succeed)(ctx, m))
			case len(cursor) == 3 && !failed.Swap(true):
				return "", errDeclined
			case len(cursor) == 4:
				return "", nil
			}
			return cursor + "x", nil
		})
	})
	first := start(t, s.URL(), consume(c))
	testkit.Receive(t, g.entered)
	stopped := first.stopping()
	g.open()
	if ok(testkit.Receive(t, stopped)); len(pages) != 2 {
		t.Errorf("the stop came after %d pages", len(pages))
	}
	second := start(t, s.URL(), consume(c))
	b.awaitSettled()
	second.stop()
	close(pages)
	var got []string
	for page := range pages {
		got = append(got, page)
	}
	if fmt.Sprint(got) != "[0@1 1@1 2@1 3@1 3@2 4@2]" {
		t.Errorf("the pages and attempts were %v", got)
	}
	b.wantNothingKept()
}
