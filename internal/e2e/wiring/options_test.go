package wiring

import (
	"slices"
	"testing"
	"time"

	"go.uber.org/fx"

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

func same[T any]() fx.Option { return fx.Decorate(func(o T) T { return o }) }

func TestADecoratorThatCannotReachItsModuleFailsTheStart(t *testing.T) {
	for name, decorator := range map[string]fx.Option{
		"fxdrain.Options": same[fxdrain.Options](), "fxfatal.Options": same[fxfatal.Options](), "fxhealth.Options": fx.Replace(fxhealth.Options{}),
		"fxhttp.Options": same[fxhttp.Options](), "fxhttp.AdminOptions": same[fxhttp.AdminOptions](), "fxgrpc.Options": same[fxgrpc.Options](),
		"fxqueue.Options": same[fxqueue.Options](), "outbox.Options": same[outbox.Options](), "fxops.Options": same[fxops.Options](),
	} {
		wantText(t, build(fx.Module("config", decorator)), name, `"config"`, "fx.New")
		if err := build(decorator); err != nil {
			t.Error(err)
		}
	}
	if got := warningsOf(t, fx.Module("api", fxhttp.Module, same[fxhttp.Options]()), same[fxqueue.Options]()); got != "" {
		t.Error(got)
	}
}

func TestAReplacementThatTurnsAWaitOffFailsTheStart(t *testing.T) {
	for want, replace := range map[string]fx.Option{
		"Delay":                               fx.Replace(fxdrain.Options{Timeout: time.Minute}),
		"QuietPeriod, IdleGrace, StreamGrace": fx.Replace(fxhttp.Options{Addr: "127.0.0.1:0"}),
		"StreamGrace":                         fx.Decorate(func() fxgrpc.Options { return fxgrpc.Options{QuietPeriod: time.Second} }),
	} {
		wantText(t, build(replace), "replaced whole", "turns off "+want, "fx.Decorate")
		if err := build(replace, draintest.Option); err != nil {
			t.Errorf("a test has no requests to lose: %v", err)
		}
	}
	if err := build(fx.Replace(fxdrain.Options{Delay: time.Second}), fx.Decorate(func(o fxhttp.Options) fxhttp.Options { o.IdleGrace = 0; return o })); err != nil {
		t.Error(err)
	}
}

func TestATestOverridesOptionsThatTheServiceDecorates(t *testing.T) {
	testOverride(t, "(DRAIN_SIGNALS)", func(o *fxdrain.Options) *string { return &o.Signals })
	testOverride(t, "", func(o *fxfatal.Options) *string { return &o.TerminationLog })
	testOverride(t, "(HEALTH_LIVE_PATH)", func(o *fxhealth.Options) *string { return &o.LivePath })
	testOverride(t, "HTTP_TLS_", func(o *fxhttp.Options) *string { return &o.TLSCertFile })
	testOverride(t, "", func(o *fxhttp.AdminOptions) *string { return &o.Addr })
	testOverride(t, "", func(o *fxgrpc.Options) *string { return &o.Addr })
	testOverride(t, "(NATS_JS_DOMAIN)", func(o *fxqueue.Options) *string { return &o.Domain })
	testOverride(t, "ADMIN_TOKEN", func(o *fxops.Options) *string { return &o.Token })
	testOverride(t, "(OUTBOX_TABLE)", func(o *outbox.Options) *string { return &o.Table })

	wantText(t, build(draintest.Override(func(*time.Duration) {})), "time.Duration is not the options")
}

// testOverride has the service give a field a bad value, and then has tests mend it and spoil it again.
// refusal is in the module's error for the bad value, if the module checks that before the start.
func testOverride[T any](t *testing.T, refusal string, field func(*T) *string) {
	t.Helper()
	const bad = "by service"
	var seen []string
	service := fx.Decorate(func(o T) T { *field(&o) = bad; return o })
	set := func(value string) fx.Option {
		return draintest.Override(func(o *T) { seen, *field(o) = append(seen, *field(o)), value })
	}
	first, mend, spoil := set("first"), set(""), set(bad)
	if err := build(mend, service, fx.Module("helper", first)); err != nil || !slices.Equal(seen, []string{bad, "first"}) {
		t.Errorf("%T: the overrides were given %q: %v", *new(T), seen, err)
	}
	if refusal != "" {
		wantText(t, build(spoil), refusal)
	}
}
