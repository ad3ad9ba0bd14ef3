package logging

import (
	"context"
	"slices"

	"go.opentelemetry.io/otel/trace"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// Context carries ctx to the logger. Encoders skip the field itself.
func Context(ctx context.Context) zap.Field {
	return zap.Field{Key: "context", Type: zapcore.SkipType, Interface: ctx}
}

func contextIn(fields []zap.Field) (context.Context, bool) {
	for _, f := range fields {
		if ctx, ok := f.Interface.(context.Context); ok && f.Type == zapcore.SkipType {
			return ctx, true
		}
	}
	return nil, false
}

// expand adds to a record's fields those that its context stands for: the app's
// own, and the IDs of the trace unless the app logs them itself.
func expand(fields []zap.Field, appFields func(context.Context) []zap.Field) []zap.Field {
	ctx, ok := contextIn(fields)
	if !ok {
		return fields
	}
	own := fieldsOfApp(ctx, appFields)
	fields = slices.Concat(fields, own)
	logsTrace := slices.ContainsFunc(own, func(f zap.Field) bool { return f.Key == "trace_id" })
	if span := trace.SpanContextFromContext(ctx); span.IsValid() && !logsTrace {
		fields = append(fields, zap.Stringer("trace_id", span.TraceID()), zap.Stringer("span_id", span.SpanID()))
	}
	return fields
}

// fieldsOfApp keeps the record when appFields panics, as it would on a type assertion
// of a value that this context lacks. The record may be the only trace of a failure.
func fieldsOfApp(ctx context.Context, appFields func(context.Context) []zap.Field) (fields []zap.Field) {
	if appFields == nil {
		return nil
	}
	defer func() {
		if v := recover(); v != nil {
			fields = []zap.Field{zap.Any("logFieldsPanic", v)}
		}
	}()
	return appFields(ctx)
}
