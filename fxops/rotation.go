package fxops

import (
	"net/http"
	"sync"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxhealth"
)

// rotation lets an operator fail the ready probe, until told otherwise or restarted.
// The instance still serves what reaches it, and still consumes.
type rotation struct {
	probes *fxhealth.Probes
	log    *zap.Logger

	mu      sync.Mutex
	release func() // nil while in rotation
}

func (r *rotation) handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /rotation/out", r.takeOut)
	mux.HandleFunc("POST /rotation/in", r.putBack)
	return mux
}

func (r *rotation) takeOut(w http.ResponseWriter, req *http.Request) {
	r.mu.Lock()
	if r.release == nil {
		r.release = r.probes.Hold("taken out of rotation by an operator")
	}
	r.mu.Unlock()
	r.log.Info("taken out of rotation", zap.String("by", req.RemoteAddr))
	w.WriteHeader(http.StatusNoContent)
}

func (r *rotation) putBack(w http.ResponseWriter, req *http.Request) {
	r.mu.Lock()
	if r.release != nil {
		r.release()
		r.release = nil
	}
	r.mu.Unlock()
	r.log.Info("put back into rotation", zap.String("by", req.RemoteAddr))
	w.WriteHeader(http.StatusNoContent)
}
