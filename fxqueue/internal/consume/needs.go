package consume

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// needs pauses a consumer while a check in Consumer.Needs is not up. A check goes
// down only after several runs, so a handler's failure has it run at once.
type needs struct {
	names    []string
	probes   *fxhealth.Probes    // nil without fxhealth.Module
	setPause func(reason string) // empty resumes
	recheck  time.Duration       // how often to run the suspect
	log      *zap.Logger
	wake     chan struct{} // tells watch of a suspect

	mu      sync.Mutex
	down    string    // a check that is not up
	suspect string    // a check that is up, and has just failed
	metAt   time.Time // when both last became empty
}

// open checks the names, and pauses the consumer before it can pull.
func (n *needs) open() error {
	if len(n.names) == 0 {
		return nil
	}
	if n.probes == nil {
		return errors.New("Consumer.Needs names checks, and the app has none: add fxhealth.Module")
	}
	status, _ := n.probes.Watch()
	for _, name := range n.names {
		if _, known := status.Checks[name]; !known {
			return fmt.Errorf("Consumer.Needs has %q, and the app's checks are %q: correct the name, or provide the check with fxhealth.AsCheck",
				name, slices.Sorted(maps.Keys(status.Checks)))
		}
	}
	n.follow(status)
	return nil
}

// watch follows the checks until stopping is closed or ctx ends.
func (n *needs) watch(ctx context.Context, stopping <-chan struct{}) {
	if len(n.names) == 0 {
		return
	}
	for logged, first := "", true; ; first = false {
		status, changed := n.probes.Watch()
		reason, suspect := n.follow(status)
		switch {
		case reason == logged:
		case reason == "":
			n.log.Info("consuming, now that every check in Needs is up")
		case first: // checks begin to run after consumers have started
			n.log.Info("waiting to consume", zap.String("reason", reason))
		default:
			n.log.Warn("paused consuming", zap.String("reason", reason))
		}
		logged = reason

		var again <-chan time.Time
		if suspect != "" {
			again = time.After(n.recheck)
		}
		select {
		case <-changed:
		case <-n.wake:
		case <-again:
			if n.probes.Recheck(ctx, suspect) {
				n.change(func() { n.suspect = "" })
			}
		case <-stopping:
			return
		case <-ctx.Done():
			return
		}
	}
}

// follow takes the checks' latest status. It returns why the consumer is paused, and the check to run again.
func (n *needs) follow(status fxhealth.Status) (reason, suspect string) {
	reason = n.change(func() {
		n.down = ""
		if i := slices.IndexFunc(n.names, func(name string) bool { return !status.Checks[name] }); i >= 0 {
			n.down = n.names[i]
		}
		if !status.Checks[n.suspect] {
			n.suspect = "" // it is down by now, and its own runs will bring it back
		}
		suspect = n.suspect
	})
	return reason, suspect
}

// change edits the state, and pauses or resumes the consumer to match.
func (n *needs) change(edit func()) (reason string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	was := n.unmet()
	edit()
	if name := n.unmet(); name != "" {
		reason = fmt.Sprintf("the check %q is not passing", name)
	} else if was != "" {
		n.metAt = time.Now()
	}
	n.setPause(reason)
	return reason
}

// unmet names a check that holds the consumer up, or is empty. The caller holds mu.
func (n *needs) unmet() string {
	if n.down != "" {
		return n.down
	}
	return n.suspect
}

// failedSince says whether a needed check has failed at any time since a handler began,
// so that the handler's failure is not its message's fault. It runs the checks to
// find out. During a stop they no longer run, and count as failed.
func (n *needs) failedSince(ctx context.Context, began time.Time) bool {
	if len(n.names) == 0 {
		return false
	}
	if n.unmetSince(began) {
		return true
	}
	for _, name := range n.names {
		if !n.probes.Recheck(ctx, name) {
			n.change(func() { n.suspect = name })
			wait.Signal(n.wake)
			return true
		}
	}
	return n.unmetSince(began) // the run for another failure may have seen an outage that is over by now
}

func (n *needs) unmetSince(t time.Time) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.unmet() != "" || n.metAt.After(t)
}
