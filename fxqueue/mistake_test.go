package fxqueue_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue"
)

func TestAFilterThatCannotMatchDrawsAWarning(t *testing.T) {
	s, b := setup(t)
	for _, stream := range []jetstream.StreamConfig{
		{Name: "JOBS", Subjects: []string{"cron", "jobs.*.run"}},
		{Name: "MIRROR", Mirror: &jetstream.StreamSource{Name: "ORDERS"}},
		{Name: "SOURCED", Subjects: []string{"own"}, Sources: []*jetstream.StreamSource{{Name: "ORDERS"}}},
		{Name: "RENAMED", Subjects: []string{"in.>"}, SubjectTransform: &jetstream.SubjectTransformConfig{Source: "in.>", Destination: "out.>"}},
	} {
		must(b.CreateStream(t.Context(), stream))
	}
	for i, tt := range []struct {
		stream, filter string
		warnings       int
	}{
		{"ORDERS", "order.new", 1}, {"ORDERS", "orders", 1}, {"JOBS", "jobs.a", 1}, {"JOBS", "jobs.a.run.>", 1},
		{"ORDERS", "", 0}, {"ORDERS", "orders.a.b", 0}, {"ORDERS", "*.new", 0}, {"JOBS", "jobs.>", 0}, {"JOBS", "jobs.a.*", 0},
		{"MIRROR", "orders.new", 0}, {"SOURCED", "orders.new", 0}, {"RENAMED", "out.a", 0},
	} {
		c := fxqueue.Consumer{Stream: tt.stream, Name: fmt.Sprint("c", i), Handle: succeed, Config: jetstream.ConsumerConfig{FilterSubject: tt.filter}}
		a := start(t, s.URL(), consume(c))
		if got := a.logs.FilterMessageSnippet("a filter matches none").Len(); got != tt.warnings {
			t.Errorf("%q on %s drew %d warnings", tt.filter, tt.stream, got)
		}
		a.seq.Stop(nil) // so that they do not wait for their pulls in turn
	}
}

func TestAMessageIsNotGivenUpToADeadLetterStreamThatDropsLetters(t *testing.T) {
	s, b := setup(t)
	must(b.CreateStream(t.Context(), jetstream.StreamConfig{Name: "DEAD_LETTERS", Subjects: []string{"DEAD_LETTERS.>"}, Retention: jetstream.InterestPolicy}))
	b.send(1)
	c := billing(reject)
	c.RetryDelay = 50 * time.Millisecond
	a := start(t, s.URL(), consume(c))
	if logged := a.awaitLog("dead letter"); !strings.Contains(fmt.Sprint(logged["copyError"]), "interest retention") {
		t.Fatalf("the log has %v", logged)
	}
	a.awaitState(fxqueue.StateDegraded)
	must(b.CreateConsumer(t.Context(), "DEAD_LETTERS", jetstream.ConsumerConfig{Durable: "archive"}))
	b.awaitSettled()
	b.wantLetters(1)
}

func TestReplayPointsOutAMistypedName(t *testing.T) {
	s, _ := setup(t)
	a := start(t, s.URL(), consume(billing(succeed)))
	letters := a.client.DeadLetters()
	if result, err := letters.ReplayAll(t.Context(), "ORDERS", "billing"); result != (fxqueue.ReplayResult{}) || err != nil {
		t.Errorf("with no letters, the replay gave %+v: %v", result, err)
	}
	for stream, name := range map[string]string{"ORDERS": "biling", "ORDER": "billing"} {
		_, err := letters.ReplayAll(t.Context(), stream, name)
		wantError(t, err, "no such consumer", stream, name)
	}
}

func TestUpdateWithMustExistChangesADurableButMakesNone(t *testing.T) {
	s, b := setup(t)
	c := billing(succeed)
	c.Update, c.MustExist, c.Config.Description = true, true, "changed"
	wantError(t, newApp(t, s.URL(), consume(c)).Start(t.Context()), "consumer not found")
	must(b.CreateConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "billing"}))
	start(t, s.URL(), consume(c))
	if got := b.info().Config.Description; got != "changed" {
		t.Errorf("the description is %q", got)
	}
}
