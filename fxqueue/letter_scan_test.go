package fxqueue_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// format1Part is a part as the first release wrote it, for the message at sequence.
func format1Part(sequence, part, parts int, body string) *nats.Msg {
	return &nats.Msg{Subject: "DEAD_LETTERS.ORDERS.billing", Data: []byte(body), Header: nats.Header{
		"Fxgrace-Format": {"1"}, "Fxgrace-Letter": {fmt.Sprintf("ORDERS.billing.%d.1700000000000000000", sequence)},
		"Fxgrace-Part": {fmt.Sprint(part)}, "Fxgrace-Parts": {fmt.Sprint(parts)}, "Fxgrace-Stream": {"ORDERS"}, "Fxgrace-Consumer": {"billing"},
		"Fxgrace-Sequence": {fmt.Sprint(sequence)}, "Fxgrace-Subject": {"orders.new"}, "Fxgrace-Attempts": {"10"}, "Fxgrace-Error": {"declined"},
	}}
}

func (b *broker) storePart(sequence, part, parts int, body string) {
	must(b.PublishMsg(b.t.Context(), format1Part(sequence, part, parts, body)))
}

// storeLetters stores whole letters whose data are the numbers from 0.
func (b *broker) storeLetters(n int) {
	b.eventually("the stream is made", func(ctx context.Context) error { _, err := b.CreateStream(ctx, deadLetters); return err })
	for i := range n {
		part := format1Part(i+1, 1, 1, fmt.Sprint("NATS/1.0\r\n\r\n", i))
		if i == 0 {
			// A cluster's node may not know of the stream yet, and a publish that is repeated for that loses its place.
			must(b.PublishMsg(b.t.Context(), part, jetstream.WithRetryAttempts(200)))
			continue
		}
		must(b.PublishMsgAsync(part))
		if i%1000 == 999 || i == n-1 {
			testkit.Receive(b.t, b.PublishAsyncComplete())
		}
	}
}

func (a *app) eachLetter(filter fxqueue.LetterFilter, limit int, visit func(fxqueue.Letter)) {
	for after := ""; ; {
		page := must(a.client.DeadLetters().List(a.t.Context(), filter, after, limit))
		for _, l := range page.Letters {
			visit(l)
		}
		if after = page.Next; after == "" {
			return
		}
	}
}

func (a *app) letters(state fxqueue.LetterState) (all []fxqueue.Letter) {
	a.eachLetter(fxqueue.LetterFilter{State: state}, 0, func(l fxqueue.Letter) { all = append(all, l) })
	return all
}

func TestEachLetterIsListedOnceHoweverItsPartsAndThePagesFall(t *testing.T) {
	s, b := setup(t)
	must(b.CreateStream(t.Context(), deadLetters))
	random := rand.New(rand.NewPCG(1, 2))
	var parts []*nats.Msg
	want := map[uint64]string{}
	for sequence := 1; sequence <= 25; sequence++ {
		count, data := 1+random.IntN(4), ""
		missing := 0
		if count > 1 && sequence%3 == 0 {
			missing = 1 + random.IntN(count)
		}
		for part := 1; part <= count; part++ {
			body := fmt.Sprint(sequence, "/", part, " ")
			if data += body; part == 1 {
				body = "NATS/1.0\r\n\r\n" + body
			}
			if part != missing {
				parts = append(parts, format1Part(sequence, part, count, body))
			}
		}
		if want[uint64(sequence)] = data; missing > 0 {
			want[uint64(sequence)] = "incomplete"
		}
	}
	random.Shuffle(len(parts), func(i, j int) { parts[i], parts[j] = parts[j], parts[i] })
	for _, part := range parts {
		must(b.PublishMsg(t.Context(), part))
	}

	a := start(t, s.URL(), options(patient))
	data := map[string]string{} // by ID, since each Get is a scan
	for _, limit := range []int{1, 4, 25, 1000} {
		got := map[uint64]string{}
		a.eachLetter(fxqueue.LetterFilter{}, limit, func(l fxqueue.Letter) {
			if l.State != fxqueue.LetterComplete {
				got[l.Sequence] += string(l.State)
				return
			}
			if data[l.ID] == "" {
				data[l.ID] = string(must(a.client.DeadLetters().Get(t.Context(), l.ID)).Data)
			}
			got[l.Sequence] += data[l.ID]
		})
		if !maps.Equal(got, want) {
			t.Errorf("pages of %d gave %v\nwant %v", limit, got, want)
		}
	}
}

func TestLettersThatCannotBeReplayedAreToldApartAndRemoved(t *testing.T) {
	s, b := setup(t)
	forgetful := deadLetters
	forgetful.Duplicates = 100 * time.Millisecond
	must(b.CreateStream(t.Context(), forgetful))
	b.storePart(1, 2, 2, "its first part was evicted")
	b.storePart(2, 1, 2, "NATS/1.0\r\n\r\nits copy stopped halfway")
	b.storePart(3, 1, 1, "NATS/1.0\r\n\r\nwhole")
	b.storePart(4, 1, 1, "damaged")
	foreign := format1Part(5, 1, 1, "NATS/1.0\r\n\r\nforeign")
	foreign.Header.Set("Fxgrace-Domain", "hub")
	must(b.PublishMsg(t.Context(), foreign))
	var l ledger
	a := start(t, s.URL(), consume(billing(l.handle)), timers(func(t *fxqueue.Timers) { t.Letters.Write = 0 }))
	testkit.Until(t, "the stream has forgotten the parts' IDs", func() bool {
		info := b.stream("DEAD_LETTERS")
		return info.TimeStamp.Sub(info.State.LastTime) > forgetful.Duplicates
	})
	letters, c := a.client.DeadLetters(), a.console()

	var states []fxqueue.LetterState
	for _, letter := range append(a.letters(""), a.letters(fxqueue.LetterForeign)...) {
		if states = append(states, letter.State); letter.State != fxqueue.LetterComplete {
			wantError(t, letters.Replay(t.Context(), letter.ID), letter.Problem)
		}
		if len(must(letters.Get(t.Context(), letter.ID)).Data) == 0 {
			t.Errorf("%+v shows no data", letter)
		}
	}
	if got := fmt.Sprint(states); got != "[complete unreadable incomplete incomplete foreign]" {
		t.Errorf("the states are %s", got)
	}

	discarded := c.call("DELETE /dead-letters?state=unreadable", 200).Discarded
	result := c.call("POST /dead-letters/replay?stream=ORDERS&consumer=billing", 200)
	discarded += c.call("DELETE /dead-letters?state=incomplete", 200).Discarded
	a.wantReplayed(0, succeed)
	discarded += c.call("DELETE /dead-letters?state=foreign", 200).Discarded
	if got := fmt.Sprint(result.Replayed, result.Incomplete, discarded, l.order, b.stream("DEAD_LETTERS").State.Msgs); got != "1 2 4 [whole] 0" {
		t.Errorf("replayed, incomplete, discarded, handled, left: %s", got)
	}
}

// The stream evicted a first part, and a later attempt stored the whole message again.
func TestAReplayRemovesTheSpareParts(t *testing.T) {
	for _, cause := range []string{"declined", "quarantined without being run"} {
		t.Run(cause, func(t *testing.T) {
			s, b := setup(t)
			must(b.CreateStream(t.Context(), deadLetters))
			for _, part := range []*nats.Msg{format1Part(1, 2, 2, "b"), format1Part(1, 1, 2, "NATS/1.0\r\n\r\na"), format1Part(1, 2, 2, "b")} {
				part.Header.Set("Fxgrace-Error", cause)
				must(b.PublishMsg(t.Context(), part))
			}
			a := start(t, s.URL())
			_, err := a.replayWith(reject)
			if n := b.stream("DEAD_LETTERS").State.Msgs; err == nil || n != 3 {
				t.Fatalf("a failed replay left %d of 3 parts: %v", n, err)
			}
			var l ledger
			result, err := a.replayWith(l.handle)
			if got := fmt.Sprint(result, l.order, b.stream("DEAD_LETTERS").State.Msgs, err); got != "{1 0 0 0} [ab] 0 <nil>" {
				t.Errorf("result, handled, left, error: %s", got)
			}
		})
	}
}

// Its writer may be about to store the last part and give up the message. Nothing is deleted, so no crash can lose it.
func TestALetterThatMayStillBeWrittenIsNotDiscarded(t *testing.T) {
	s, b := setup(t)
	must(b.CreateStream(t.Context(), deadLetters))
	b.storePart(1, 1, 2, "NATS/1.0\r\n\r\nan ")
	a := start(t, s.URL())
	c := a.console()
	refusal := c.call("DELETE /dead-letters/"+a.letters("")[0].ID, 409).Error
	if n := c.call("DELETE /dead-letters?state=incomplete", 200).Discarded; n != 0 || !strings.Contains(refusal, "can be discarded in") {
		t.Errorf("%d were discarded, and the refusal is %q", n, refusal)
	}
	b.storePart(1, 2, 2, "order")
	var l ledger
	if a.wantReplayed(1, l.handle); fmt.Sprint(l.order) != "[an order]" {
		t.Errorf("handled %v", l.order)
	}
}

func TestAStaleIDDiscardsNothing(t *testing.T) {
	s, b := setup(t)
	must(b.CreateStream(t.Context(), deadLetters))
	b.storePart(1, 1, 2, "NATS/1.0\r\n\r\n")
	a := start(t, s.URL())
	wantKept := func(id, since string) {
		t.Helper()
		if err := a.client.DeadLetters().Discard(t.Context(), id); !errors.Is(err, fxqueue.ErrLetterNotFound) || len(a.letters(fxqueue.LetterComplete)) != 1 {
			t.Errorf("after %s, the old ID gave %v", since, err)
		}
	}
	id := a.letters("")[0].ID
	b.storePart(1, 2, 2, "the rest")
	wantKept(id, "the copy was finished")

	id = a.letters("")[0].ID
	ok(b.DeleteStream(t.Context(), "DEAD_LETTERS"))
	must(b.CreateStream(t.Context(), deadLetters))
	b.storePart(2, 1, 1, "NATS/1.0\r\n\r\n")
	wantKept(id, "the stream was made again")
}

func TestAReplayedLetterThatCannotBeDeletedIsNamed(t *testing.T) {
	s, b := setup(t)
	must(b.CreateStream(t.Context(), jetstream.StreamConfig{Name: "DEAD_LETTERS", Subjects: deadLetters.Subjects, DenyDelete: true}))
	b.storePart(1, 1, 1, "NATS/1.0\r\n\r\n")
	a := start(t, s.URL(), consume(billing(succeed)))
	id := a.letters("")[0].ID
	wantError(t, a.client.DeadLetters().Replay(t.Context(), id), id, "was handled, but is still stored", "not permitted")
}

// It does not run in parallel, since it weighs the whole heap. LETTERS sets their number.
func TestManyLettersAreListedInOnePageOfMemory(t *testing.T) {
	if !testkit.Soak() {
		t.Skip("set SOAK=1")
	}
	s, b := alone(t)
	count := "100000"
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		count = "30000" // each takes a millisecond
	}
	n := must(strconv.Atoi(cmp.Or(os.Getenv("LETTERS"), count)))
	b.storeLetters(n)
	a := start(t, s.URL(), options(patient))

	// The server shares the heap, and its caches come and go. So weigh only what the listing allocated.
	inUse := func() (bytes int64) {
		runtime.GC()
		records := make([]runtime.MemProfileRecord, 100_000)
		count, _ := runtime.MemProfile(records, false)
		for _, record := range records[:count] {
			for frames, more := runtime.CallersFrames(record.Stack()), true; more; {
				var frame runtime.Frame
				if frame, more = frames.Next(); frame.Function == "github.com/fxgrace/fxgrace/fxqueue.(*DeadLetters).List" {
					bytes += record.InUseBytes()
					break
				}
			}
		}
		return bytes
	}
	var listed uint64
	var most int64
	a.eachLetter(fxqueue.LetterFilter{}, 1000, func(l fxqueue.Letter) {
		if listed++; l.Sequence != listed {
			t.Fatalf("letter %d is in place %d", l.Sequence, listed)
		}
		if listed%uint64(n/4) == 0 {
			most = max(most, inUse())
		}
	})
	t.Logf("listed %d letters with at most %d KiB in use", listed, most>>10)
	if listed != uint64(n) || most > 3<<20 {
		t.Fail()
	}
}
