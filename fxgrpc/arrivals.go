package fxgrpc

import (
	"context"
	"sync"

	"google.golang.org/grpc/peer"

	"github.com/fxgrace/fxgrace/internal/serve"
)

// arrivals decides which calls show, during a stop, that routing still sends new
// connections here. A nil *arrivals, which is the early backend's, notes nothing.
type arrivals struct {
	serve.Arrivals

	mu sync.Mutex
	// grpc-go makes one Peer for each connection. False is one that has made a single health check.
	counted map[*peer.Peer]bool
}

func newArrivals() *arrivals { return &arrivals{counted: map[*peer.Peer]bool{}} }

// noteCall counts a connection's first call.
func (a *arrivals) noteCall(ctx context.Context) { a.note(ctx, false) }

// noteHealthCheck counts a connection's second check. A prober connects for each
// one, wherever routing points, and must not keep the listener open.
func (a *arrivals) noteHealthCheck(ctx context.Context) { a.note(ctx, true) }

func (a *arrivals) note(ctx context.Context, mayBeProbe bool) {
	if a == nil {
		return
	}
	p, _ := peer.FromContext(ctx)
	a.mu.Lock()
	defer a.mu.Unlock()
	switch counted, seen := a.counted[p]; {
	case mayBeProbe && !seen:
		a.counted[p] = false
	case !counted:
		a.counted[p] = true
		a.Note()
	}
}
