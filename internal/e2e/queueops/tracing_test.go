package queueops_test

import (
	"context"
	"fmt"
	"maps"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

const (
	theirTrace  = "0af7651916cd43dd8448eb211c80319c"
	theirParent = "00-" + theirTrace + "-b7ad6b7169203331-01"
)

type traces struct {
	*tracetest.SpanRecorder
	provider trace.TracerProvider
}

func newTraces() traces {
	recorder := tracetest.NewSpanRecorder()
	return traces{recorder, sdk.NewTracerProvider(sdk.WithSpanProcessor(recorder))}
}

func (r traces) option() fx.Option {
	return fx.Provide(func() trace.TracerProvider { return r.provider })
}

func (r traces) begin(t *testing.T) (context.Context, trace.SpanContext) {
	ctx, span := r.provider.Tracer("test").Start(t.Context(), "request")
	return ctx, span.SpanContext()
}

// await returns the first n ended spans with that name.
func (r traces) await(t *testing.T, name string, n int) (spans []sdk.ReadOnlySpan) {
	t.Helper()
	testkit.Until(t, fmt.Sprint(n, " spans are named ", name), func() bool {
		spans = nil
		for _, span := range r.Ended() {
			if span.Name() == name {
				spans = append(spans, span)
			}
		}
		return len(spans) >= n
	})
	return spans
}

func attributes(span sdk.ReadOnlySpan) map[string]string {
	all := map[string]string{}
	for _, a := range span.Attributes() {
		all[string(a.Key)] = fmt.Sprint(a.Value.AsInterface())
	}
	return all
}

func TestOneTraceRunsThroughRetriesAndReplay(t *testing.T) {
	t.Parallel()
	for name, publish := range map[string]func(*fxqueue.Client, context.Context, fxqueue.Outgoing) error{
		"Publish": func(c *fxqueue.Client, ctx context.Context, m fxqueue.Outgoing) error {
			_, err := c.Publish(ctx, m)
			return err
		},
		"PublishAsync": func(c *fxqueue.Client, ctx context.Context, m fxqueue.Outgoing) error {
			_, err := c.PublishAsync(ctx, m)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, inHandler := newTraces(), make(chan trace.SpanContext, 3)
			c := billing(func(ctx context.Context, m *fxqueue.Message) error {
				inHandler <- trace.SpanContextFromContext(ctx)
				switch m.Attempt {
				case 1:
					panic("boom")
				case 2:
					return fxqueue.Permanent(fmt.Errorf("postgres://app:hunter2@db: %w", errDeclined))
				}
				return nil
			})
			c.RetryDelay = time.Millisecond
			s := start(t, r.option(), consume(c))
			ctx, request := r.begin(t)
			s.check(publish(s.client, ctx, fxqueue.Outgoing{Subject: "orders.new", ID: "order-1", Data: []byte("pay")}))
			testkit.Until(t, "there is a letter", func() bool { return s.logs.FilterMessageSnippet("is now a dead letter").Len() > 0 })
			ctx, operator := r.begin(t)
			_, err := s.client.DeadLetters().ReplayAll(ctx, "ORDERS", "billing")
			s.check(err)

			send, runs := r.await(t, "send orders.>", 1)[0], r.await(t, "process orders.>", 3)
			want := map[string]string{
				"messaging.system": "nats", "messaging.operation.name": "send", "messaging.operation.type": "send",
				"messaging.destination.name": "orders.new", "messaging.message.id": "order-1", "messaging.message.body.size": "3",
				"messaging.destination.template": "orders.>",
			}
			if !send.Parent().Equal(request) || send.SpanKind() != trace.SpanKindProducer || !maps.Equal(attributes(send), want) {
				t.Errorf("the send has the parent %v and %v", send.Parent(), attributes(send))
			}
			for i, failure := range []string{"panic", "permanent", ""} {
				run, got := runs[i], attributes(runs[i])
				if run.Parent().SpanID() != send.SpanContext().SpanID() || run.SpanContext().TraceID() != request.TraceID() ||
					run.SpanKind() != trace.SpanKindConsumer || !run.SpanContext().Equal(<-inHandler) {
					t.Errorf("run %d is not the handler's span under the send", i+1)
				}
				if got["error.type"] != failure || (run.Status().Code == codes.Error) != (failure != "") ||
					got["messaging.consumer.group.name"] != "billing" || got["messaging.operation.type"] != "process" {
					t.Errorf("run %d has %v and %v", i+1, run.Status(), got)
				}
			}
			if got := runs[1].Status().Description; got != "postgres://***@db: declined" {
				t.Errorf("the status is %q", got)
			}
			if links := runs[2].Links(); len(links) != 2 || !links[1].SpanContext.Equal(operator) {
				t.Errorf("the replay has the links %v", links)
			}
			for _, message := range []string{"will be retried", "is now a dead letter", "replayed a dead letter"} {
				testkit.Until(t, "the log has "+message, func() bool { return s.logs.FilterMessageSnippet(message).Len() > 0 })
				if got := s.logs.FilterMessageSnippet(message).All()[0].ContextMap()["trace_id"]; got != request.TraceID().String() {
					t.Errorf("%q has the trace %v", message, got)
				}
			}
		})
	}
}

func TestSpanNamesDoNotGrowWithSubjects(t *testing.T) {
	t.Parallel()
	r, succeed := newTraces(), func(context.Context, *fxqueue.Message) error { return nil }
	filtered, undeclared := billing(succeed), fxqueue.Consumer{Stream: "JOBS", Name: "run", Handle: succeed}
	filtered.Config.FilterSubjects = []string{"orders.eu.*", "orders.us.*"}
	s := start(t, r.option(), consume(filtered), consume(undeclared), fx.Invoke(func(lc fx.Lifecycle, c *fxqueue.Client) {
		lc.Append(fx.StartHook(func(ctx context.Context) error {
			_, err := c.JetStream().CreateStream(ctx, jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.*"}})
			return err
		}))
	}))
	for i := range 200 {
		for _, prefix := range []string{"orders.us.", "jobs."} {
			_, err := s.client.Publish(t.Context(), fxqueue.Outgoing{Subject: fmt.Sprint(prefix, i)})
			s.check(err)
		}
	}
	testkit.Until(t, "all are handled", func() bool { return len(r.Ended()) == 800 })
	names, subjects := map[string]int{}, map[string]bool{}
	for _, span := range r.Ended() {
		names[span.Name()]++
		subjects[attributes(span)["messaging.destination.name"]] = true
	}
	if !maps.Equal(names, map[string]int{"send orders.>": 200, "process orders.us.*": 200, "send": 200, "process JOBS": 200}) || len(subjects) != 400 {
		t.Errorf("%d subjects are in spans of %d names: %.200s", len(subjects), len(names), fmt.Sprint(names))
	}
}

func TestASubscriptionJoinsTheTraceOfAnotherClient(t *testing.T) {
	t.Parallel()
	r := newTraces()
	s := start(t, r.option(), subscribe(fxqueue.Subscription{
		Subject: "quotes.*", Handle: func(context.Context, *fxqueue.Message) ([]byte, error) { return nil, nil },
	}))
	for _, header := range []nats.Header{{"Traceparent": {theirParent}}, {"traceparent": {"damaged"}}, nil} {
		_, err := s.client.Conn().RequestMsg(&nats.Msg{Subject: "quotes.\xff", Header: header}, testkit.Patience)
		s.check(err)
	}
	runs := r.await(t, "process quotes.*", 3)
	if runs[0].SpanContext().TraceID().String() != theirTrace || runs[1].Parent().IsValid() || runs[2].Parent().IsValid() {
		t.Errorf("the parents are %v, %v and %v", runs[0].Parent(), runs[1].Parent(), runs[2].Parent())
	}
	if got := attributes(runs[0])["messaging.destination.name"]; got != "quotes.\uFFFD" {
		t.Errorf("the destination is %q", got)
	}
}

// receiving is a consumer that passes on each message's header.
func receiving(headers chan<- nats.Header) fx.Option {
	return consume(billing(func(_ context.Context, m *fxqueue.Message) error {
		headers <- m.Header
		return nil
	}))
}

func TestACopiedTraceHeaderCountsOnlyOutsideASpan(t *testing.T) {
	t.Parallel()
	r, headers := newTraces(), make(chan nats.Header, 2)
	s := start(t, r.option(), receiving(headers))
	inSpan, request := r.begin(t)
	copied := nats.Header{"Traceparent": {theirParent}}
	for i, ctx := range []context.Context{inSpan, t.Context()} {
		_, err := s.client.Publish(ctx, fxqueue.Outgoing{Subject: "orders.new", Header: copied})
		s.check(err)
		want := []string{request.TraceID().String(), theirTrace}[i]
		if got := testkit.Receive(t, headers); len(got) != 2 || got.Get("traceparent")[3:35] != want {
			t.Errorf("the header is %v, want the trace %s", got, want)
		}
	}
}

func TestTheGraphsPropagatorIsUsed(t *testing.T) {
	t.Parallel()
	r, tenants := newTraces(), make(chan string, 1)
	s := start(t, r.option(), fx.Provide(func() propagation.TextMapPropagator { return propagation.Baggage{} }),
		consume(billing(func(ctx context.Context, m *fxqueue.Message) error {
			tenants <- baggage.FromContext(ctx).Member("tenant").Value() + m.Header.Get("traceparent")
			return nil
		})))
	bag, err := baggage.Parse("tenant=acme")
	s.check(err)
	_, err = s.client.Publish(baggage.ContextWithBaggage(t.Context(), bag), fxqueue.Outgoing{Subject: "orders.new"})
	if s.check(err); testkit.Receive(t, tenants) != "acme" {
		t.Error("the handler did not get the baggage alone")
	}
}

func TestWithoutAProviderNothingIsAdded(t *testing.T) {
	t.Parallel()
	headers := make(chan nats.Header, 1)
	s := start(t, receiving(headers))
	ctx, _ := newTraces().begin(t)
	_, err := s.client.Publish(ctx, fxqueue.Outgoing{Subject: "orders.new"})
	s.check(err)
	if got := testkit.Receive(t, headers); len(got) != 1 {
		t.Errorf("the header is %v", got)
	}
}

func TestAFailedAsynchronousPublishEndsItsSpanAndLogsItsTrace(t *testing.T) {
	t.Parallel()
	r := newTraces()
	s := start(t, r.option())
	ctx, request := r.begin(t)
	outcome, err := s.client.PublishAsync(ctx, fxqueue.Outgoing{Subject: "nowhere"})
	if s.check(err); testkit.Receive(t, outcome) == nil || r.await(t, "send", 1)[0].Status().Code != codes.Error {
		t.Error("the publish did not fail in its span")
	}
	if got := s.logs.FilterMessageSnippet("asynchronous publish failed").All()[0].ContextMap()["trace_id"]; got != request.TraceID().String() {
		t.Errorf("the record has the trace %v", got)
	}
}
