package fxdrain

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/fxerror"
	"github.com/fxgrace/fxgrace/internal/redact"
)

const (
	// readyPoll is how often the conditions of Sequence.ReadyWhen are read until they hold.
	readyPoll = 10 * time.Millisecond
	// remindInterval is how often a start that goes on renews its status and asks for startExtension.
	remindInterval = 500 * time.Millisecond
	startExtension = 30 * time.Second
	// exitTime is what a stop asks for beyond Options.Timeout.
	exitTime = 5 * time.Second
	// maxStatus keeps a message inside the 4 KiB that systemd reads.
	maxStatus = 1024
)

// notifySystemd tells systemd what the start waits for, when the app is ready and why it
// stops, and feeds its watchdog, until the function that it returns is called.
func notifySystemd(s *Sequence) (stop func()) {
	if s.test || os.Getenv("NOTIFY_SOCKET") == "" {
		return func() {}
	}
	n := &notifier{seq: s, quit: make(chan struct{})}
	var wg sync.WaitGroup
	wg.Go(n.followSequence)
	wg.Go(n.feedWatchdog)
	return func() {
		close(n.quit)
		s.briefly(wg.Wait)
	}
}

// notifier has two goroutines, which notifySystemd starts and awaits. It only reads the Sequence.
type notifier struct {
	seq    *Sequence
	quit   chan struct{}
	warned sync.Once
}

func (n *notifier) followSequence() {
	n.awaitReady()
	why := n.seq.progress.awaitStop().name
	n.send(daemon.SdNotifyStopping, extension(n.seq.opts.Timeout+exitTime), status("stopping: "+why))
}

// awaitReady returns when the app is ready or a stop has begun. Meanwhile it keeps systemd
// from timing the start out: fx.StartTimeout bounds the hooks, and killing an app that waits
// for its database or its cache only makes it begin again.
func (n *notifier) awaitReady() {
	var reminded time.Time
	for p := n.seq.progress; !event.Fired(p.draining); {
		if n.seq.wasReady() {
			n.send(daemon.SdNotifyReady, status("ready"))
			return
		}
		if time.Since(reminded) >= remindInterval {
			reminded = time.Now()
			n.send(extension(startExtension), status(n.whyNotReady()))
		}
		select {
		case <-time.After(readyPoll):
		case <-p.draining:
		}
	}
}

func (n *notifier) whyNotReady() string {
	if !event.Fired(n.seq.progress.started) {
		return "starting: " + placeInStart(n.seq.progress)
	}
	var reasons []string
	for _, explain := range n.seq.explanations.all() {
		reasons = append(reasons, explain()...)
	}
	return strings.TrimSuffix("not ready: "+strings.Join(reasons, "; "), ": ")
}

// extension asks for d from now. systemd ignores it if its own timeout ends later.
func extension(d time.Duration) string {
	return fmt.Sprintf("EXTEND_TIMEOUT_USEC=%d", d.Microseconds())
}

// status makes any text safe as the line that "systemctl status" shows. A new line would begin a command.
func status(text string) string {
	text = strings.ReplaceAll(strings.Join(strings.Fields(text), " "), "\x00", "")
	return "STATUS=" + strings.ToValidUTF8(text[:min(len(text), maxStatus)], "")
}

// statusOnFailure is the fx.ErrorHook that tells systemd why fx.New failed, as it does for a
// bad variable. Such an app never starts, so it has no notifier.
type statusOnFailure struct{}

func (statusOnFailure) HandleError(err error) {
	if !testing.Testing() {
		_, _ = daemon.SdNotify(false, status("cannot start: "+redact.Error(fxerror.Cause(err)).Error())) // fx logs the error too
	}
}

// feedWatchdog says what the live probe says: that the process still runs.
func (n *notifier) feedWatchdog() {
	timeout, err := daemon.SdWatchdogEnabled(false)
	n.warn(err)
	for timeout > 0 {
		n.send(daemon.SdNotifyWatchdog)
		select {
		case <-time.After(timeout / 3):
		case <-n.quit:
			return
		}
	}
}

func (n *notifier) send(lines ...string) {
	_, err := daemon.SdNotify(false, strings.Join(lines, "\n"))
	n.warn(err)
}

func (n *notifier) warn(err error) {
	if err != nil {
		n.warned.Do(func() {
			n.seq.log.Warn("systemd cannot be notified: check NOTIFY_SOCKET and WATCHDOG_USEC", zap.Error(err))
		})
	}
}
