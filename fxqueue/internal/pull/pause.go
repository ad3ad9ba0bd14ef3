package pull

import (
	"slices"
	"strings"
	"sync"

	"github.com/fxgrace/fxgrace/fxqueue/internal/ledger"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// PauseCause is one of the independent things that can pause a consumer.
type PauseCause int

// The causes. The feed sets the unexported ones itself.
const (
	PausedByRequest PauseCause = iota
	PausedByNeeds
	pausedOnServer
	pausedByDenial
	pausedByStop
	pauseCauses
)

// pauses holds the reasons why a consumer is paused. While there is one, the
// ledger starts no message, and the source hands them back and pulls no more.
type pauses struct {
	ledger  *ledger.Ledger[Message]
	changed chan struct{} // wakes the source

	mu      sync.Mutex
	reasons [pauseCauses]string // empty for a cause that does not apply
}

// set pauses for a reason, or with an empty one lifts that cause's pause.
func (p *pauses) set(cause PauseCause, reason string) (changed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.reasons[cause] == reason {
		return false
	}
	p.reasons[cause] = reason
	p.ledger.Suspend(p.reasons != [pauseCauses]string{})
	wait.Signal(p.changed)
	return true
}

// reason joins the reasons that hold, and so is empty unless the consumer is paused.
func (p *pauses) reason() string {
	p.mu.Lock()
	reasons := p.reasons
	p.mu.Unlock()
	return strings.Join(slices.DeleteFunc(reasons[:], func(reason string) bool { return reason == "" }), "; ")
}
