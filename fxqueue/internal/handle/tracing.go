package handle

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// Scope names the instrumentation, for traces and metrics.
const Scope = "github.com/fxgrace/fxgrace/fxqueue"

// Attributes of OpenTelemetry's messaging conventions. Its semconv packages come
// and go with its releases, and importing one would pin users' version.
const (
	attrSystem        attribute.Key = "messaging.system"
	attrOperationName attribute.Key = "messaging.operation.name"
	attrOperationType attribute.Key = "messaging.operation.type"
	attrDestination   attribute.Key = "messaging.destination.name"
	attrTemplate      attribute.Key = "messaging.destination.template"
	attrGroup         attribute.Key = "messaging.consumer.group.name"
	attrMessageID     attribute.Key = "messaging.message.id"
	attrBodySize      attribute.Key = "messaging.message.body.size"
	attrErrorType     attribute.Key = "error.type"
)

// Tracing carries traces in message headers. A nil *Tracing does nothing.
//
// A subject may hold an ID, so a span is named for a pattern in the app's code that
// the subject matches, which the conventions call the destination's template.
type Tracing struct {
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator
	declared   []string // the subjects of the app's streams
}

// NewTracing returns nil without a provider. Without a propagator it uses W3C trace context.
func NewTracing(provider trace.TracerProvider, propagator propagation.TextMapPropagator, declared []string) *Tracing {
	if provider == nil {
		return nil
	}
	if propagator == nil {
		propagator = propagation.TraceContext{}
	}
	return &Tracing{tracer: provider.Tracer(Scope), propagator: propagator, declared: declared}
}

// extract returns ctx with the trace that header carries, if any.
func (t *Tracing) extract(ctx context.Context, header nats.Header) context.Context {
	if t == nil {
		return ctx
	}
	return t.propagator.Extract(ctx, headerCarrier(header))
}

// StartSend starts the span of a publish and writes it into msg's header. It
// returns ctx with the span, and the function that ends it.
func (t *Tracing) StartSend(ctx context.Context, msg *nats.Msg) (_ context.Context, end func(error)) {
	if t == nil {
		return ctx, func(error) {}
	}
	if !trace.SpanContextFromContext(ctx).IsValid() {
		ctx = t.extract(ctx, msg.Header) // as when an outbox relays a message that has its trace already
	}
	name, attributes := describe("send", subject.FirstMatch(t.declared, msg.Subject), msg.Subject, msg.Header, msg.Data)
	ctx, span := t.tracer.Start(ctx, name, trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(attributes...))
	carrier := headerCarrier(msg.Header)
	carrier.delete("tracestate") // a copied one belongs to the copied traceparent
	t.propagator.Inject(ctx, carrier)
	return ctx, func(err error) { endSpan(span, err) }
}

// startProcess starts a handler's span in the message's trace. filter is the consumer's.
func (t *Tracing) startProcess(ctx context.Context, origin Origin, filter []string, m *Message) (context.Context, trace.Span) {
	template := cmp.Or(origin.Subscription, subject.FirstMatch(filter, m.Subject), subject.FirstMatch(t.declared, m.Subject), origin.Stream)
	name, attributes := describe("process", template, m.Subject, m.Header, m.Data)
	if group := cmp.Or(origin.Consumer, origin.Queue); group != "" {
		attributes = append(attributes, attrGroup.String(group))
	}
	if origin.Stream != "" {
		attributes = append(attributes, attribute.String("fxgrace.queue.stream", origin.Stream), attribute.Int64("fxgrace.queue.sequence", int64(m.Sequence)),
			attribute.Int("fxgrace.queue.attempt", m.Attempt), attribute.Bool("fxgrace.queue.replay", origin.Replay))
	}

	// The conventions ask for a link to the send, even where it is the parent too.
	var links []trace.Link
	caller := trace.SpanContextFromContext(ctx) // of a replay
	ctx = t.extract(ctx, m.Header)
	if send := trace.SpanContextFromContext(ctx); !send.Equal(caller) {
		links = append(links, trace.Link{SpanContext: send})
		if caller.IsValid() {
			links = append(links, trace.Link{SpanContext: caller})
		}
	}
	return t.tracer.Start(ctx, name, trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(attributes...), trace.WithLinks(links...))
}

// describe returns a span's name and first attributes. With no template, the name is the operation alone.
func describe(operation, template, destination string, header nats.Header, data []byte) (name string, attributes []attribute.KeyValue) {
	attributes = append(make([]attribute.KeyValue, 0, 12),
		attrSystem.String("nats"), attrOperationName.String(operation), attrOperationType.String(operation),
		attrDestination.String(validText(destination)), attrBodySize.Int(len(data)))
	if id := header.Get(jetstream.MsgIDHeader); id != "" {
		attributes = append(attributes, attrMessageID.String(validText(id)))
	}
	if template = validText(template); template == "" {
		return operation, attributes
	}
	return operation + " " + template, append(attributes, attrTemplate.String(template))
}

// validText protects the export: OTLP refuses a whole batch for one string that is not UTF-8.
func validText(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

func endSpan(span trace.Span, err error) {
	if err != nil {
		span.SetAttributes(attrErrorType.String(errorType(err)))
	}
	if err != nil && !IsSnooze(err) {
		span.SetStatus(codes.Error, validText(redact.Error(err).Error()))
	}
	span.End()
}

// errorTypes are the results of errorType.
var errorTypes = [...]string{"panic", "permanent", "snooze", "retry_after", "timeout", "_OTHER"}

// errorType sorts errors into a few kinds, since a label may not have many values.
func errorType(err error) string {
	_, delayed := RetryDelayOf(err)
	switch {
	case usercode.IsCrash(err):
		return "panic"
	case IsPermanent(err):
		return "permanent"
	case IsSnooze(err):
		return "snooze"
	case delayed:
		return "retry_after"
	case errors.Is(err, context.DeadlineExceeded):
		return "timeout"
	default:
		return "_OTHER"
	}
}

// headerCarrier ignores the case of names. NATS keeps it, and other clients
// write Traceparent as well as traceparent.
type headerCarrier nats.Header

func (h headerCarrier) Get(key string) string {
	if values := h[key]; len(values) > 0 {
		return values[0]
	}
	for name, values := range h {
		if len(values) > 0 && strings.EqualFold(name, key) {
			return values[0]
		}
	}
	return ""
}

func (h headerCarrier) Set(key, value string) {
	h.delete(key)
	h[key] = []string{value}
}

func (h headerCarrier) Keys() []string { return slices.Collect(maps.Keys(h)) }

func (h headerCarrier) delete(key string) {
	maps.DeleteFunc(h, func(name string, _ []string) bool { return strings.EqualFold(name, key) })
}
