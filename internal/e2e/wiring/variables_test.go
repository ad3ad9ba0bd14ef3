package wiring

import (
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxfatal"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxops"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/outbox"
	"github.com/fxgrace/fxgrace/fxqueue/queuetest"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// variables lists those of every module.
func variables() (names []string) {
	for _, options := range []any{
		fxdrain.Options{}, fxfatal.Options{}, fxhealth.Options{}, fxhttp.Options{}, fxhttp.AdminOptions{}, fxgrpc.Options{},
		fxqueue.Options{}, outbox.Options{}, fxops.Options{},
	} {
		for field := range reflect.TypeOf(options).Fields() {
			if name := strings.Trim(field.Tag.Get("env"), "-"); name != "" {
				names = append(names, name)
			}
		}
	}
	return names
}

func TestAMisspeltVariableDrawsAWarning(t *testing.T) {
	meant := map[string]string{
		"DRAIN_TIMOUT": "DRAIN_TIMEOUT", "DRIAN_DELAY": "DRAIN_DELAY", "drain_reserve": "DRAIN_RESERVE", "DRAIN_DELAY_SECONDS": "DRAIN_DELAY",
		"\ufeffDRAIN_SIGNALS": "DRAIN_SIGNALS", "DRAIN_TIMEOUT ": "DRAIN_TIMEOUT", "export DRAIN_DELAY": "DRAIN_DELAY",
		"QUEUE_MAX_ATTEMPT": "QUEUE_MAX_ATTEMPTS", "QUEUE_MAX_ATEMPT": "QUEUE_MAX_ATTEMPTS", "NATS_URI": "NATS_URL", "NATS_TOKNE": "NATS_TOKEN",
		"QUEUE_RETRY_MAX_DELAY": "QUEUE_MAX_RETRY_DELAY", "HTTP_MAX_INFLIGHT": "HTTP_MAX_IN_FLIGHT", "HTTP_ADDRESS": "HTTP_ADDR",
		"HTTP_MAX_CONNS": "HTTP_MAX_CONNECTIONS", "ADMIN_ADR": "ADMIN_ADDR", "GRPC-CALL-TIMEOUT": "GRPC_CALL_TIMEOUT",
		"HEALTH_FAILURE_TRESHOLD": "HEALTH_FAILURE_THRESHOLD", "TERMINATION_LOGS": "TERMINATION_LOG",
	}
	for typed := range meant {
		t.Setenv(typed, "hunter2")
	}
	got := warningsOf(t, fxfatal.Module, fxhealth.Module, fxhttp.Module, fxhttp.Admin, fxgrpc.Module, fxqueue.Module, queuetest.Start(t).Option())
	for typed, name := range meant {
		wantText(t, got, fmt.Sprintf("meant:%s variable:%s]", name, strings.ReplaceAll(typed, "\ufeff", `\ufeff`)))
	}
	if strings.Count(got, "\n") != len(meant) || strings.Contains(got, "hunter2") {
		t.Error(got)
	}
}

func TestTheVariablesOfOthersDrawNoWarning(t *testing.T) {
	others := strings.Fields(`PORT HOST HTTP_PROXY HTTPS_PROXY http_proxy NO_PROXY GRPC_PROXY grpc_proxy HTTP_HOST HTTP_TIMEOUT HTTP_AUTH
		GRPC_GO_LOG_SEVERITY_LEVEL GRPC_GO_LOG_VERBOSITY_LEVEL GRPC_TRACE GRPC_VERBOSITY GRPC_XDS_BOOTSTRAP GRPC_DIAL_TIMEOUT GRPC_ENFORCE_ALPN_ENABLED
		NATS_USER NATS_PASSWORD NATS_NKEY NATS_JWT NATS_SEED NATS_TIMEOUT NATS_CONTEXT NATS_COLOR NATS_SOCKS_PROXY NATS_HOST NATS_JS NATS_ID NATS_NAME
		QUEUE_URL QUEUE_NAME HEALTHCHECK_TIMEOUT TRAIN_TIMEOUT MAIN_TIMEOUT RPC_ADDR ADMIN_USER TERM TERMINFO NOTIFY_SOCKET LISTEN_FDS
		NOMAD_ADDR_http OTEL_EXPORTER_OTLP_TIMEOUT`)
	for _, service := range []string{"NATS", "HTTP", "GRPC", "ADMIN", "QUEUE", "HEALTH", "DRAIN", "OUTBOX", "KUBERNETES"} {
		for link := range strings.FieldsSeq("PORT SERVICE_HOST SERVICE_PORT SERVICE_PORT_HTTP PORT_4222_TCP PORT_4222_TCP_ADDR PORT_80_TCP_PORT PORT_80_TCP_PROTO") {
			others = append(others, service+"_"+link)
		}
	}
	for _, name := range append(others, variables()...) {
		t.Setenv(name, "1")
	}
	core, logs := observer.New(zap.WarnLevel)
	log := zap.New(core)
	settings.Warn(log, fxdrain.Options{})
	settings.Warn(log, fxfatal.Options{})
	settings.Warn(log, fxhealth.Options{})
	settings.Warn(log, fxhttp.Options{})
	settings.Warn(log, fxhttp.AdminOptions{})
	settings.Warn(log, fxgrpc.Options{})
	settings.Warn(log, fxqueue.Options{})
	settings.Warn(log, outbox.Options{})
	settings.Warn(log, fxops.Options{})
	for _, record := range logs.All() {
		t.Error(record.ContextMap())
	}
}

func TestADamagedValueIsExplainedAndNotShown(t *testing.T) {
	refused := func(name, value, cause string) {
		t.Setenv(name, value)
		defer t.Setenv(name, "")
		err := build()
		if wantText(t, err, name+" ", cause); strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("%s: the error shows the value: %v", name, err)
		}
	}
	for _, name := range append(variables(), "PORT") {
		refused(name, `"hunter2"`, "quotes")
	}
	for value, cause := range map[string]string{
		"hunter2 # prod": "comment", `'hunter2'`: "quotes", "“hunter2”": "quotes", `""`: "quotes",
		"hunter2\u00ad": "U+00AD", "hunter2\u200b": "U+200B", "hunter2\x1b[0m": "U+001B", "NATS_TOKEN=hunter2": "own name",
		"${SECRET}": "placeholder", "${SECRET:-hunter2}": "placeholder", "nats://hunter2:$(PASSWORD)@127.0.0.1": "placeholder",
		"$NATS_SECRET": "placeholder", "{{ .Values.hunter2 }}": "placeholder", "<no value>": "placeholder",
	} {
		refused("NATS_TOKEN", value, cause)
	}
}

func TestAnOddValueThatMayBeMeantIsKept(t *testing.T) {
	for _, token := range []string{`"abc`, `a"b"`, `'abc"`, "$2a$11$abc", "$SYS", "a$(b", "abc==", "=abc", "#abc", "{abc}", "pässwörd"} {
		t.Setenv("NATS_TOKEN", "\ufeff"+token+"\r\n")
		var o fxqueue.Options
		if err := build(fx.Populate(&o)); err != nil || o.Token != token {
			t.Errorf("%q became %q: %v", token, o.Token, err)
		}
	}
}

// A secret that is pasted into the wrong variable may be refused or taken, but is never shown.
func TestASecretInTheWrongVariableIsNotShown(t *testing.T) {
	for _, name := range append(variables(), "PORT") {
		if strings.HasPrefix(name, "NATS_") || strings.HasPrefix(name, "QUEUE_") {
			continue // fxqueue's tests have these, and a broker
		}
		t.Run(name, func(t *testing.T) {
			for _, addr := range []string{"HTTP_ADDR", "ADMIN_ADDR", "GRPC_ADDR"} {
				t.Setenv(addr, "127.0.0.1:0")
			}
			if name == "PORT" {
				t.Setenv("HTTP_ADDR", "")
			}
			t.Setenv("DRAIN_DELAY", "0s")
			t.Setenv("TERMINATION_LOG", os.DevNull)
			t.Setenv(name, "postgres://app:hunter2@127.0.0.1:5432/orders")
			core, logs := observer.New(zap.DebugLevel)
			app := fx.New(fx.NopLogger, fx.Supply(zap.New(core)), fxdrain.Module, fxfatal.Module, fxhealth.Module, fxhttp.Module, fxhttp.Admin, fxgrpc.Module)
			shown := fmt.Sprint(app.Start(t.Context()), app.Stop(t.Context()), build())
			for _, record := range logs.All() {
				shown += fmt.Sprintln(record.Message, record.ContextMap())
			}
			if i := strings.Index(shown, "hunter2"); i >= 0 {
				t.Error(shown[max(i-200, 0):])
			}
		})
	}
}
