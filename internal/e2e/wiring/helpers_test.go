package wiring

import (
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxfatal"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxops"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/outbox"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// build builds an app with every module. It is not started, so it opens no port and dials no broker.
func build(options ...fx.Option) error {
	return fx.New(fx.NopLogger, fx.Supply(zap.NewNop(), new(sql.DB)), fxdrain.Module, fxfatal.Module, fxhealth.Module, fxhttp.Module, fxops.Module,
		fxgrpc.Module, fxqueue.Module, outbox.Module, fx.Options(options...)).Err()
}

// warningsOf starts and stops an app, and returns its warnings, one on a line.
func warningsOf(t *testing.T, options ...fx.Option) (warnings string) {
	t.Helper()
	core, logs := observer.New(zap.WarnLevel)
	app := fx.New(fx.NopLogger, fx.Supply(zap.New(core)), fxdrain.Module, draintest.Option, fx.Options(options...))
	if err := errors.Join(app.Start(t.Context()), app.Stop(t.Context())); err != nil {
		t.Fatal(err)
	}
	var lines strings.Builder
	for _, record := range logs.All() {
		fmt.Fprintln(&lines, record.Message, record.ContextMap())
	}
	return lines.String()
}

func wantText(t *testing.T, got any, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(got), part) {
			t.Errorf("%q is missing from: %v", part, got)
		}
	}
}
