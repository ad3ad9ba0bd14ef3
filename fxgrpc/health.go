package fxgrpc

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/internal/event"
)

const (
	healthService = "grpc.health.v1.Health"
	watchMethod   = healthpb.Health_Watch_FullMethodName

	livenessName  = "liveness"
	readinessName = "readiness"
)

// readiness says whether the app is ready, and gives a channel that is closed when that may have changed.
type readiness func() (ready bool, changed <-chan struct{})

func readyByProbes(probes *fxhealth.Probes) readiness {
	return func() (bool, <-chan struct{}) {
		now, changed := probes.Watch()
		return now.Ready, changed
	}
}

// readyOnceStarted is the readiness of an app without fxhealth.
func readyOnceStarted(seq *fxdrain.Sequence) readiness {
	return func() (bool, <-chan struct{}) {
		switch {
		case event.Fired(seq.Draining()):
			return false, nil
		case event.Fired(seq.Started()):
			return true, seq.Draining()
		}
		return false, seq.Started()
	}
}

// health is one backend's standard health service.
type health struct {
	healthpb.UnimplementedHealthServer

	ready    readiness
	services func() []string
	onCheck  func(context.Context)
	// draining is closed when the stop begins. The others are the backend's.
	draining, told, overdue <-chan struct{}
}

// register leaves out the app's unary interceptors, since a probe has no credentials
// to show them. The backend does the same for Watch.
func (h *health) register(server *grpc.Server) {
	desc := healthpb.Health_ServiceDesc
	desc.Methods = slices.Clone(desc.Methods)
	for i, unary := range desc.Methods {
		desc.Methods[i].Handler = func(impl any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			return unary.Handler(impl, ctx, func(request any) error { return h.receive(decode, request) }, nil)
		}
	}
	desc.Methods = append(desc.Methods, grpc.MethodDesc{MethodName: "Ready", Handler: h.serveReady})
	server.RegisterService(&desc, h)
}

// receive reads a call's request, unless the stop gives up on its client first.
// The read then ends with the call.
func (h *health) receive(read func(any) error, request any) error {
	result := make(chan error, 1)
	go func() { result <- read(request) }()
	select {
	case err := <-result:
		return err
	case <-h.overdue:
		return errDismissed
	}
}

// serveReady is our addition to the service, for a balancer that reads only a call's status
// code. To it Check says OK whether or not the app is ready. It does not read its request.
func (h *health) serveReady(any, context.Context, func(any) error, grpc.UnaryServerInterceptor) (any, error) { //nolint:revive // it is a grpc.MethodHandler
	if ready, _ := h.ready(); !ready {
		return nil, status.Error(codes.Unavailable, "not ready")
	}
	return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_SERVING}, nil
}

// readyNames are the names that follow readiness.
func (h *health) readyNames() []string {
	return append([]string{"", readinessName}, h.services()...)
}

func (h *health) status(name string) (healthpb.HealthCheckResponse_ServingStatus, <-chan struct{}) {
	if name == livenessName {
		return healthpb.HealthCheckResponse_SERVING, nil
	}
	if !slices.Contains(h.readyNames(), name) {
		return healthpb.HealthCheckResponse_SERVICE_UNKNOWN, nil
	}
	ready, changed := h.ready()
	if ready {
		return healthpb.HealthCheckResponse_SERVING, changed
	}
	return healthpb.HealthCheckResponse_NOT_SERVING, changed
}

func (h *health) Check(ctx context.Context, req *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	h.onCheck(ctx)
	now, _ := h.status(req.GetService())
	if now == healthpb.HealthCheckResponse_SERVICE_UNKNOWN {
		return nil, status.Errorf(codes.NotFound, "unknown service: ask for %q, %q or the full name of a service", readinessName, livenessName)
	}
	return &healthpb.HealthCheckResponse{Status: now}, nil
}

func (h *health) List(context.Context, *healthpb.HealthListRequest) (*healthpb.HealthListResponse, error) {
	list := &healthpb.HealthListResponse{Statuses: map[string]*healthpb.HealthCheckResponse{}}
	for _, name := range append(h.readyNames(), livenessName) {
		now, _ := h.status(name)
		list.Statuses[name] = &healthpb.HealthCheckResponse{Status: now}
	}
	return list, nil
}

// serveWatch sends each change of a status. A watch has no end of its own, so it
// ends, after a last look, when its client has been told to leave.
//
// Until then it does not show the stop. A client's balancer obeys a watch, and with one
// address it would fail every call though we still serve them, and would not reconnect.
func (h *health) serveWatch(stream grpc.ServerStream) error {
	var req healthpb.HealthCheckRequest
	if err := h.receive(stream.RecvMsg, &req); err != nil {
		return err
	}
	for sent := healthpb.HealthCheckResponse_UNKNOWN; ; {
		last := event.Fired(h.told)
		now, changed := h.status(req.GetService())
		if now == healthpb.HealthCheckResponse_NOT_SERVING && event.Fired(h.draining) && !last {
			now = cmp.Or(sent, healthpb.HealthCheckResponse_SERVING)
		}
		if now != sent {
			if err := stream.SendMsg(&healthpb.HealthCheckResponse{Status: now}); err != nil {
				return err
			}
			sent = now
		}
		if last {
			return errShuttingDown
		}
		select {
		case <-changed:
		case <-h.told:
		case <-stream.Context().Done():
			return status.FromContextError(stream.Context().Err()).Err()
		}
	}
}
