// Scenario is a service that misbehaves as $SCENARIO says, for the tests of
// signals and exit codes.
package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxfatal"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
)

func main() {
	name := os.Getenv("SCENARIO")
	mark(fmt.Sprint("pid ", os.Getpid()))
	var logger *zap.Logger
	app := fx.New(
		fxdrain.Module, fxfatal.Module,
		fx.Provide(newLogger),
		fx.WithLogger(func(l *zap.Logger) fxevent.Logger { return &fxevent.ZapLogger{Logger: l} }),
		fx.Module("first", fx.Invoke(func(lc fx.Lifecycle, l *zap.Logger) {
			lc.Append(fx.StopHook(func() { mark("pool closed"); l.Info("last words") }))
		})),
		in(fxdrain.Readiness, fx.StopHook(func() { mark("unready") })),
		scenarios[name], fx.Populate(&logger),
	)
	if !strings.HasPrefix(name, "no-run") {
		app.Run()
		return
	}
	if err := app.Start(context.Background()); err != nil {
		logger.Fatal("no start", zap.Error(err))
	}
	if name == "no-run-wait" {
		os.Exit((<-app.Wait()).ExitCode)
	}
	if name == "no-run-fatal" {
		defer func() { _ = app.Stop(context.Background()) }()
		logger.Fatal("in main")
	}
	hang()
}

var scenarios = map[string]fx.Option{
	"idle":            fx.Options(),
	"no-run":          upon(func(s *fxfatal.Supervisor) { s.Fail(errors.New("broken")) }),
	"no-run-wait":     upon(func(s *fxfatal.Supervisor) { s.Fail(errors.New("broken")) }),
	"no-run-fatal":    fx.Options(),
	"no-run-no-start": in(fxdrain.Resources, fx.StartHook(func() error { return errors.New("broken") })),
	"flood-in-stop": fx.Options(upon(func(s fx.Shutdowner) { _ = s.Shutdown() }), fx.Invoke(func(lc fx.Lifecycle, l *zap.Logger) {
		lc.Append(fx.StopHook(func() { l.Info(strings.Repeat("x", 8<<20)) }))
	})),
	"server": in(fxdrain.Servers, fx.StopHook(func() { mark("server drained") })),
	"patient": in(fxdrain.Servers, fx.StopHook(func(ctx context.Context) {
		<-ctx.Done()
		mark(fmt.Sprint("cancelled: ", context.Cause(ctx)))
	})),
	"stuck-pool": in(fxdrain.Resources, fx.StopHook(closeLeakyPool)),
	"stuck-handler": fx.Options(fxhttp.Module, in(fxdrain.Resources, fx.StopHook(closeLeakyPool)),
		fx.Provide(fxhttp.AsRoute(func() fxhttp.Route {
			return fxhttp.Route{Pattern: "GET /stuck", Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { mark("handling"); hang() })}
		})),
		announceAddress),
	"slow-start":    in(fxdrain.Resources, fx.StartHook(func(ctx context.Context) error { mark("migrating"); <-ctx.Done(); return ctx.Err() })),
	"start-timeout": fx.Options(fx.StartTimeout(5*time.Second), in(fxdrain.Resources, fx.StartHook(hang))),
	"shutdowner":    upon(func(s fx.Shutdowner) { _ = s.Shutdown(fx.ExitCode(3)) }),
	"flood":         upon(func(l *zap.Logger) { l.Info(strings.Repeat("x", 8<<20)) }),
	"fatal": fx.Invoke(func(s *fxfatal.Supervisor, l *zap.Logger) {
		s.Go("worker", func(context.Context) error {
			<-poked
			l.Fatal("no disk")
			mark("Fatal returned")
			return nil
		})
	}),
	"fatal-in-constructor": fx.Invoke(func(l *zap.Logger) { l.Fatal("no config") }),
	"fail-in-stop": fx.Invoke(func(lc fx.Lifecycle, s *fxfatal.Supervisor) {
		lc.Append(fx.StopHook(func() { s.Fail(errors.New("broken")) }))
	}),
	"unsupervised": upon(func(*fxfatal.Supervisor) { panic("nobody recovers this") }),
	"map-race": upon(func(*fxfatal.Supervisor) {
		m := map[int]int{}
		for range 2 {
			go func() {
				for i := range 1 << 30 {
					m[i%1000] = i
				}
			}()
		}
	}),
	"once": fx.Invoke(func(s *fxfatal.Supervisor) {
		s.Once("migrate", func(ctx context.Context) error {
			mark("migrating")
			select {
			case <-poked:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		})
	}),
	"dead-collector": fx.Options(
		fx.Invoke(func(s *fxfatal.Supervisor) { s.Once("migrate", func(context.Context) error { return nil }) }),
		fx.Module("tracing", fxdrain.In(fxdrain.Telemetry), fx.Invoke(func(lc fx.Lifecycle) {
			provider := sdk.NewTracerProvider(sdk.WithBatcher(deadCollector{}))
			_, span := provider.Tracer("scenario").Start(context.Background(), "start")
			span.End()
			lc.Append(fx.StopHook(provider.Shutdown))
		}))),
	"slow-request": in(fxdrain.Servers, fx.StopHook(func(ctx context.Context) error {
		select {
		case <-poked:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	})),
	"warming": fx.Options(fxhealth.Module, fx.Invoke(func(p *fxhealth.Probes, s *fxfatal.Supervisor) {
		release := p.Hold("warming")
		go func() {
			<-poked
			release()
			<-poked
			s.Fail(errors.New("broken\nREADY=1"))
		}()
	})),
	"check-down": fx.Options(fxhealth.Module, fx.Provide(fxhealth.AsCheck(func() fxhealth.Check {
		return fxhealth.Check{Name: "db", Run: func(context.Context) error { return errors.New("refused") }}
	}))),
	"checked": fx.Options(fxhealth.Module, fxhttp.Module, announceAddress, fx.Provide(fxhealth.AsCheck(func() fxhealth.Check {
		return fxhealth.Check{Name: "db", Run: func(ctx context.Context) error {
			mark("checking")
			time.Sleep(50 * time.Millisecond) // as a round trip would
			return ctx.Err()
		}}
	}))),
}

var announceAddress = fx.Module("announce", fxdrain.In(fxdrain.Readiness), fx.Invoke(func(lc fx.Lifecycle, s *fxhttp.Server) {
	lc.Append(fx.StartHook(func() { mark("address " + s.Addr().String()) }))
}))

// poked is how a test says "now".
var poked = func() chan os.Signal {
	ch := make(chan os.Signal, 1)
	signal.Notify(ch, syscall.SIGHUP)
	return ch
}()

func upon[T any](act func(T)) fx.Option {
	return fx.Invoke(func(v T) {
		go func() { <-poked; act(v) }()
	})
}

func in(phase fxdrain.Phase, h fx.Hook) fx.Option {
	return fx.Module("scenario", fxdrain.In(phase), fx.Invoke(func(lc fx.Lifecycle) { lc.Append(h) }))
}

// deadCollector is an exporter that retries for as long as it may, as the OTLP ones do.
type deadCollector struct{ sdk.SpanExporter }

func (deadCollector) ExportSpans(ctx context.Context, _ []sdk.ReadOnlySpan) error {
	<-ctx.Done()
	return ctx.Err()
}

func closeLeakyPool() { mark("closing the leaky pool"); hang() }

func hang() { time.Sleep(time.Hour) }

// mark writes to $MARKS, for when the output is broken, and else to the output.
func mark(event string) {
	if os.Getenv("MARKS") == "" {
		fmt.Println("mark:", event)
		return
	}
	f, err := os.OpenFile(os.Getenv("MARKS"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		panic(err)
	}
	defer f.Close()
	fmt.Fprintln(f, event)
}

func newLogger(s *fxfatal.Supervisor) *zap.Logger {
	out := zapcore.Lock(os.Stderr)
	if os.Getenv("BUFFERED") != "" {
		out = &zapcore.BufferedWriteSyncer{WS: out, FlushInterval: time.Hour}
	}
	core := zapcore.NewCore(zapcore.NewJSONEncoder(zap.NewProductionEncoderConfig()), out, zap.InfoLevel)
	return zap.New(core, s.FatalHook(), zap.Hooks(func(e zapcore.Entry) error {
		if e.Message == "started" { // fx's last word on the start
			mark("running")
		}
		return nil
	}))
}
