package fxdrain_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/trace"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
)

type requestID struct{}

func traced() context.Context {
	span := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{15: 1}, SpanID: trace.SpanID{7: 2}})
	return context.WithValue(trace.ContextWithSpanContext(context.Background(), span), requestID{}, "r-1")
}

func requestFields(ctx context.Context) []zap.Field {
	return []zap.Field{zap.String("request", ctx.Value(requestID{}).(string))}
}

func TestARecordCarriesItsContextsTraceAndTheAppsFields(t *testing.T) {
	all, logs := observer.New(zap.InfoLevel)
	errorsOnly, errorLogs := observer.New(zap.ErrorLevel)
	log := fxdrain.Logging{Zap: zap.New(zapcore.NewTee(all, errorsOnly), zap.AddCaller()), Fields: requestFields}.Logger("mine")
	log.Warn("traced", fxdrain.LogContext(traced()))
	log.With(fxdrain.LogContext(traced())).Warn("traced")
	log.Warn("the app's function panics", fxdrain.LogContext(context.Background()))

	for _, record := range logs.FilterMessage("traced").All() {
		if got := fmt.Sprint(record.ContextMap()); got != "map[request:r-1 span_id:0000000000000002 trace_id:00000000000000000000000000000001]" {
			t.Errorf("fields: %s", got)
		}
	}
	if logs.Len() != 3 || errorLogs.Len() != 0 || !strings.HasSuffix(logs.All()[0].Caller.File, "logging_test.go") {
		t.Errorf("logs: %v, and at the level of errors %v", logs.All(), errorLogs.All())
	}
}

// withRequest is a slog handler that reads the context, as apps write them.
type withRequest struct{ slog.Handler }

func (h withRequest) Handle(ctx context.Context, r slog.Record) error {
	if id, ok := ctx.Value(requestID{}).(string); ok {
		r.AddAttrs(slog.String("request", id))
	}
	return h.Handler.Handle(ctx, r)
}

func TestAnAppWithOnlySlogGetsTheRecordsInItsFormatAndAtItsLevel(t *testing.T) {
	var out bytes.Buffer
	var seq *fxdrain.Sequence
	app := fx.New(fx.NopLogger, fxdrain.Module, draintest.Option, fx.Populate(&seq),
		fx.Supply(slog.New(withRequest{slog.NewTextHandler(&out, &slog.HandlerOptions{Level: slog.LevelWarn})})),
		fx.Invoke(func(l fxdrain.Logging) { l.Logger("mine").Warn("a\nb", fxdrain.LogContext(traced())) }))
	if err := app.Start(t.Context()); err != nil {
		t.Fatal(err)
	}
	seq.Counter("jobs")
	seq.Stop(errors.New("postgres://app:hunter2@db is gone"))
	wantError(t, app.Stop(t.Context()), "is gone")
	for _, want := range []string{
		`level=WARN msg="a\nb" logger=mine trace_id=00000000000000000000000000000001 span_id=0000000000000002 request=r-1`,
		`level=ERROR msg="stopped with failures" logger=fxdrain cause="postgres://***@db is gone"`, "tallies.jobs.finished=0",
	} {
		if !strings.Contains(out.String(), want) || strings.Count(out.String(), "\n") != 2 {
			t.Errorf("the log lacks %s, or has too much:\n%s", want, &out)
		}
	}
}
