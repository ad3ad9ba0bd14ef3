package queueops_test

import (
	"context"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

type meters struct{ *sdk.ManualReader }

func newMeters() meters { return meters{sdk.NewManualReader()} }

func (m meters) option() fx.Option {
	return fx.Provide(func() metric.MeterProvider { return sdk.NewMeterProvider(sdk.WithReader(m.ManualReader)) })
}

func (m meters) read(t *testing.T) map[string]int64 {
	var all metricdata.ResourceMetrics
	if err := m.Collect(t.Context(), &all); err != nil {
		t.Fatal(err)
	}
	values := map[string]int64{}
	for _, scope := range all.ScopeMetrics {
		for _, instrument := range scope.Metrics {
			if scope.Scope.Name != "github.com/fxgrace/fxgrace/fxqueue" {
				continue
			}
			note := func(labels attribute.Set, value int64) {
				values[instrument.Name+"{"+labels.Encoded(attribute.DefaultEncoder())+"}"] = value
			}
			switch data := instrument.Data.(type) {
			case metricdata.Sum[int64]:
				for _, point := range data.DataPoints {
					note(point.Attributes, point.Value)
				}
			case metricdata.Gauge[int64]:
				for _, point := range data.DataPoints {
					note(point.Attributes, point.Value)
				}
			case metricdata.Histogram[float64]:
				for _, point := range data.DataPoints {
					note(point.Attributes, int64(point.Count))
				}
			}
		}
	}
	return values
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	m, entered := newMeters(), make(chan struct{})
	c := billing(func(_ context.Context, m *fxqueue.Message) error {
		switch m.Sequence {
		case 1:
			return errDeclined
		case 7:
			close(entered)
			<-t.Context().Done()
		}
		return nil
	})
	c.MaxAttempts, c.RetryDelay = 3, time.Millisecond
	s := start(t, consume(c), m.option())
	s.send(6)
	const labels = "{consumer=billing,stream=ORDERS}"
	testkit.Until(t, "there is a dead letter", func() bool { return m.read(t)["fxgrace.queue.dead_lettered"+labels] > 0 })
	s.send(1)
	testkit.Receive(t, entered)
	if _, err := s.client.Publish(t.Context(), fxqueue.Outgoing{Subject: "nowhere"}); err == nil || !strings.Contains(err.Error(), "no stream") {
		t.Fatalf("a publish to no stream gave %v", err)
	}

	s.send(2) // which wait behind the seventh, on the server or in hand
	const process = "messaging.consumer.group.name=billing,messaging.destination.name=ORDERS,messaging.operation.name=process,messaging.system=nats}"
	const lag, pending = "fxgrace.queue.consumer.lag" + labels, "fxgrace.queue.consumer.pending_acks" + labels
	const age = "fxgrace.queue.consumer.oldest_age" + labels
	const stored = "fxgrace.queue.dead_letters.stored" + labels
	var got map[string]int64
	// A scrape leaves that gauge out if the server is slow to count the letters.
	readWhole := func() (counted bool) { got = m.read(t); _, counted = got[stored]; return counted }
	testkit.Until(t, "the server's counts arrive", func() bool { return readWhole() && got[lag]+got[pending] == 3 && got[pending] > 0 && got[age] > 0 })
	want := map[string]int64{
		stored:                                  1,
		"messaging.process.duration{" + process: 5, "messaging.process.duration{error.type=_OTHER," + process: 3,
		"fxgrace.queue.handled" + labels: 5, "fxgrace.queue.failed" + labels: 3, "fxgrace.queue.retried" + labels: 2,
		"fxgrace.queue.dead_lettered" + labels: 1, "fxgrace.queue.in_flight" + labels: 1, "fxgrace.queue.publish_failed{}": 1,
		"fxgrace.queue.lost" + labels: 0,
	}
	for state := range strings.FieldsSeq("starting paused stalled outage degraded failing stopping disabled") {
		want["fxgrace.queue.consumer.status{consumer=billing,state="+state+",stream=ORDERS}"] = 0
	}
	want["fxgrace.queue.consumer.status{consumer=billing,state=consuming,stream=ORDERS}"] = 1
	if want[lag], want[pending], want[age] = got[lag], got[pending], got[age]; !maps.Equal(got, want) {
		t.Errorf("got %v\nwant %v", got, want)
	}

	_, err := s.client.DeadLetters().DiscardAll(t.Context(), fxqueue.LetterFilter{Stream: "ORDERS", Consumer: "billing"})
	s.check(err)
	if testkit.Until(t, "the letters are counted", readWhole); got[stored] != 0 {
		t.Errorf("after a discard, %d are stored", got[stored])
	}
}

func TestMessagesThatTheStreamRemovesAreCounted(t *testing.T) {
	t.Parallel()
	m := newMeters()
	c := billing(func(context.Context, *fxqueue.Message) error { return nil })
	c.Stream = "LIMITED"
	s := start(t, consume(c), m.option(), fx.Provide(fxqueue.AsStream(func() fxqueue.Stream {
		return fxqueue.Stream{Config: jetstream.StreamConfig{Name: "LIMITED", Subjects: []string{"limited"}, MaxMsgs: 2}}
	})), fx.Invoke(func(lc fx.Lifecycle, client *fxqueue.Client) {
		lc.Append(fx.StartHook(func() error { return client.Pause("LIMITED", "billing") }))
	}))
	for range 5 {
		_, err := s.client.Publish(t.Context(), fxqueue.Outgoing{Subject: "limited"})
		s.check(err)
	}
	testkit.Until(t, "three are counted", func() bool { return m.read(t)["fxgrace.queue.lost{consumer=billing,stream=LIMITED}"] == 3 })
}

func TestDroppedMessagesAreCounted(t *testing.T) {
	t.Parallel()
	m, entered := newMeters(), make(chan struct{}, 101)
	s := start(t, m.option(),
		fx.Decorate(func(fxdrain.Options) fxdrain.Options {
			return fxdrain.Options{Timeout: 10500 * time.Millisecond, Reserve: 10 * time.Second}
		}),
		subscribe(fxqueue.Subscription{
			Subject: "quotes.*", Queue: "quoters", MaxPending: 5, Timeout: -1,
			Handle: func(ctx context.Context, _ *fxqueue.Message) ([]byte, error) {
				entered <- struct{}{}
				<-ctx.Done()
				return nil, ctx.Err()
			},
		}))
	const dropped = "fxgrace.queue.dropped{queue=quoters,subscription=quotes.*}"
	s.check(s.client.Conn().Publish("quotes.tea", nil))
	testkit.Receive(t, entered)
	for range 100 {
		s.check(s.client.Conn().Publish("quotes.tea", nil))
	}
	testkit.Until(t, "the overflow is counted", func() bool { return m.read(t)[dropped] == 95 })
	if err := s.Stop(context.Background()); err == nil || m.read(t)[dropped] != 101 {
		t.Errorf("%d dropped, and the stop gave %v", m.read(t)[dropped], err)
	}
}
