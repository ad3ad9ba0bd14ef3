package fxgrpc

import (
	"reflect"
	"strings"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/meters"
	"github.com/fxgrace/fxgrace/internal/settings"
	"github.com/fxgrace/fxgrace/internal/wiring"
)

// Module serves the services registered on [*Server], and the health service.
// It provides [Options] and [*Server]. A service that is provided, and that no function
// takes in order to register it, fails the start.
var Module = fx.Module("fxgrpc",
	fxdrain.In(fxdrain.Servers),
	fx.Provide(newOptions, provideServer),
	wiring.Options[Options](),
	wiring.ReceivesKind(isService, "register this gRPC service on *fxgrpc.Server in an fx.Invoke", "beside it"),
	fx.Invoke(func(lc fx.Lifecycle, s *Server) {
		if !s.listener.Held() {
			lc.Append(fx.StartStopHook(s.listen, s.drain))
		}
	}),
	// Nothing is routed to a socket that systemd holds, so it stops with no delay, as consumers do.
	fx.Module("systemd", fxdrain.In(fxdrain.Consumers), fx.Invoke(func(lc fx.Lifecycle, s *Server) {
		if s.listener.Held() {
			lc.Append(fx.StartStopHook(s.listen, s.drain))
		}
	})),
)

// isService recognises a service by the Unimplemented…Server that protoc's code has it embed.
func isService(t reflect.Type) bool {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	switch t.Kind() {
	case reflect.Struct:
		for field := range t.Fields() {
			if field.Anonymous && strings.HasPrefix(field.Name, "Unimplemented") && strings.HasSuffix(field.Name, "Server") {
				return true
			}
		}
	case reflect.Interface:
		for method := range t.Methods() {
			if strings.HasPrefix(method.Name, "mustEmbedUnimplemented") {
				return true
			}
		}
	}
	return false
}

type params struct {
	fx.In

	Options  Options
	Sequence *fxdrain.Sequence
	Logging  fxdrain.Logging
	Probes   *fxhealth.Probes `optional:"true"`
	Meters   meters.Providers
}

func provideServer(p params) (*Server, error) {
	ready := readyOnceStarted(p.Sequence)
	if p.Probes != nil {
		p.Probes.MarkServed()
		ready = readyByProbes(p.Probes)
	}
	log := p.Logging.Logger("fxgrpc")
	settings.Warn(log, p.Options)
	s, err := newServer(p.Options, p.Sequence, ready, log)
	if err != nil {
		if p.Options.Listener != nil {
			_ = p.Options.Listener.Close() // err is what matters
		}
		return nil, err
	}
	p.Sequence.OnOutcome(func(fxdrain.Report) { s.releaseIfUnstarted() })
	return s, p.Meters.Each(s.calls.observe)
}
