package httpcompat

import (
	"context"
	"errors"
	"net/http"
	"testing"

	"github.com/go-chi/chi/v5/middleware"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// tracing returns otelhttp's middleware, and a function that waits for its next span.
func tracing(t *testing.T) (func(http.Handler) http.Handler, func() sdk.ReadOnlySpan) {
	spans, seen := tracetest.NewSpanRecorder(), 0
	return otelhttp.NewMiddleware("server", otelhttp.WithTracerProvider(sdk.NewTracerProvider(sdk.WithSpanProcessor(spans)))),
		func() sdk.ReadOnlySpan {
			t.Helper()
			testkit.Until(t, "the span ends", func() bool { return len(spans.Ended()) > seen })
			seen++
			return spans.Ended()[seen-1]
		}
}

// outstay returns only after its timeout. Its span ends then, and not with its 504.
func outstay(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

func TestSpansAreNamedAfterAMountedMuxsPatterns(t *testing.T) {
	each(t, modes, func(t *testing.T, m mode) {
		mux := http.NewServeMux()
		mux.HandleFunc("GET /orders/{id}", hello)
		mux.HandleFunc("GET /slow/{id}", outstay)
		trace, nextSpan := tracing(t)
		s := start(t, m, nil, use(trace), route(fxhttp.Route{Pattern: "/", Handler: mux}), route(fxhttp.Route{Pattern: "/slow/", Handler: mux, Timeout: soon}))
		for path, name := range map[string]string{"/orders/7": "GET /orders/{id}", "/slow/7": "GET /slow/{id}", "/nowhere": "GET"} {
			s.get(path)
			if got := nextSpan().Name(); got != name {
				t.Errorf("the span of %s is %q, want %q", path, got, name)
			}
		}
	})
}

func TestRecordsAboutARequestCarryItsTraceAndID(t *testing.T) {
	each(t, []mode{http1, h2}, func(t *testing.T, m mode) {
		trace, nextSpan := tracing(t)
		brokenAuth := func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/middleware" {
					explode(w, r)
				}
				next.ServeHTTP(w, r)
			})
		}
		s := start(t, m, nil, use(trace, middleware.RequestID, brokenAuth),
			fx.Supply(fxdrain.LogFields(func(ctx context.Context) []zap.Field {
				return []zap.Field{zap.String("request_id", middleware.GetReqID(ctx))}
			})),
			handle("/crash", explode), route(fxhttp.Route{Pattern: "/slow", Handler: http.HandlerFunc(outstay), Timeout: soon}),
			route(fxhttp.Route{Pattern: "/fail", Handler: fxhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error {
				return errors.New("no database")
			})}))
		for path, message := range map[string]string{
			"/fail": "handler failed", "/crash": "handler panicked", "/slow": "request timed out", "/middleware": "handler panicked",
		} {
			r, _ := http.NewRequest(http.MethodGet, s.url(path), nil)
			r.Header.Set(middleware.RequestIDHeader, "id of "+path)
			read(s.client.Do(r))
			span := nextSpan().SpanContext()
			var fields map[string]any
			testkit.Until(t, "the log says "+message, func() bool {
				for _, record := range s.logs.FilterMessage(message).FilterField(zap.String("path", path)).All() {
					fields = record.ContextMap()
				}
				return fields != nil
			})
			if fields["trace_id"] != span.TraceID().String() || fields["span_id"] != span.SpanID().String() || fields["request_id"] != "id of "+path {
				t.Errorf("%s in the trace %s: logged %.300v", path, span.TraceID(), fields)
			}
		}
	})
}
