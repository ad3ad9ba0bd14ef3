package fxdrain

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
	"unicode"

	"github.com/fxgrace/fxgrace/internal/settings"
)

// echoWindow is how soon after a SIGINT another counts as the same one. Wrappers
// such as timeout and npm pass on a Ctrl-C that the terminal has already sent to
// the whole process group.
const echoWindow = 200 * time.Millisecond

var signalNames = map[os.Signal]string{syscall.SIGTERM: "SIGTERM", os.Interrupt: "SIGINT", syscall.SIGHUP: "SIGHUP", syscall.SIGQUIT: "SIGQUIT"}

// parseSignals returns SIGTERM and the signals that the list makes the same.
func parseSignals(list string) ([]os.Signal, error) {
	signals := []os.Signal{syscall.SIGTERM}
	for word := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		before := len(signals)
		for sig, name := range signalNames {
			if name == "SIG"+strings.TrimPrefix(strings.ToUpper(word), "SIG") {
				signals = append(signals, sig)
			}
		}
		if len(signals) == before {
			return nil, fmt.Errorf("fxdrain: Signals (DRAIN_SIGNALS) has %s: use any of INT, HUP and QUIT, with commas between them", settings.Quote(word))
		}
	}
	return signals, nil
}

// signalHandler turns signals and fx's calls into the stop, in the order that they came.
type signalHandler struct {
	progress *progress
	budget   *budget
	exit     *lastResort
	queue    chan os.Signal

	// Only the goroutine that listen starts uses these.
	signalled, hurried bool
	lastInterrupt      time.Time
}

func newSignalHandler(p *progress, b *budget, r *lastResort) *signalHandler {
	return &signalHandler{progress: p, budget: b, exit: r, queue: make(chan os.Signal, 8)}
}

// stopRequest is app.Stop, queued behind the signals.
type stopRequest struct {
	ctx     context.Context
	handled chan struct{}
}

func (stopRequest) Signal()        {}
func (stopRequest) String() string { return "app.Stop or fx.Shutdowner" }

// listen handles signals until the function that it returns is called. fx listens
// too, but only after the start, and only for one signal.
func (h *signalHandler) listen(s *Sequence) (stop func()) {
	likeTerm, _ := parseSignals(s.opts.Signals) // validated with the options
	// Without a listener, writing to a log pipe whose reader has gone kills the
	// process. Ctrl-C on "service | tee" would never drain.
	brokenPipe := make(chan os.Signal, 1)
	if !s.test {
		signal.Notify(h.queue, append([]os.Signal{os.Interrupt}, likeTerm...)...)
		signal.Notify(brokenPipe, syscall.SIGPIPE)
	}
	announceHurry := func() {
		s.briefly(func() { s.log.Info("hurrying: running work is cancelled now, and one more SIGINT exits at once") })
	}
	quit, gone := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(gone)
		for {
			select {
			case <-quit:
				return
			case sig := <-h.queue:
				if req, ok := sig.(stopRequest); ok {
					h.onRequest(req)
				} else if h.onSignal(sig, !slices.Contains(likeTerm, sig)) {
					announceHurry()
				}
			}
		}
	}()
	return func() {
		close(quit)
		<-gone
		// A signalled process goes on catching signals, or a repeat would decide its exit code.
		if !h.signalled || testing.Testing() {
			signal.Stop(h.queue)
			signal.Stop(brokenPipe)
		}
	}
}

func (h *signalHandler) onRequest(req stopRequest) {
	defer close(req.handled)
	h.exit.mainKnowsAfter(req.ctx)
	if !h.progress.beginStop(cause{name: req.String(), ctx: req.ctx}) {
		h.budget.obey(req.ctx)
	}
}

// onSignal says whether the signal hurried the stop. interactive marks a Ctrl-C.
func (h *signalHandler) onSignal(sig os.Signal, interactive bool) (hurried bool) {
	if interactive {
		if time.Since(h.lastInterrupt) < echoWindow {
			return false
		}
		h.lastInterrupt = time.Now()
	}
	h.signalled = true
	began := h.progress.beginStop(cause{name: signalNames[sig], skipDelay: interactive})
	if interactive && !began {
		if h.hurried {
			exit()
		}
		h.hurried, hurried = true, true
		h.budget.hurry()
	}
	h.exit.atTimeout(exit) // even if main knows, since fx still logs after the last hook
	return hurried
}

// requestStop begins the stop for fx. If a signal woke fx, that signal must be
// handled first, or it would pass for a second one that came during the stop.
func (h *signalHandler) requestStop(ctx context.Context) {
	// This returns only once a signal being delivered has reached every channel.
	signal.Stop(make(chan os.Signal))
	req := stopRequest{ctx: ctx, handled: make(chan struct{})}
	select {
	case h.queue <- req:
	case <-h.progress.done:
	}
	select {
	case <-req.handled:
	case <-h.progress.done:
	}
}
