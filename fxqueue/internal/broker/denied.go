package broker

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

const (
	// deniedFor is how long a denial is remembered. A reload of the server's
	// configuration can grant the right without any sign to us.
	deniedFor = time.Minute
	// maxDenials bounds what is remembered, since subjects can hold IDs.
	maxDenials = 1024
)

type operation string

const (
	opPublish   operation = "publish"
	opSubscribe operation = "subscribe"
)

// DeniedError names a right that the NATS user lacks.
type DeniedError struct {
	operation operation
	// Subject is what was denied, without the JetStream domain.
	Subject string
	grant   string // the subject to put in the user's permissions
}

func (e *DeniedError) Error() string {
	return fmt.Sprintf("the NATS user lacks the right to %s to %q: add it to the user's permissions", e.operation, e.grant)
}

func (e *DeniedError) Unwrap() error { return nats.ErrPermissionViolation }

// IsDenied says whether err holds a *DeniedError.
func IsDenied(err error) bool { return errors.As(err, new(*DeniedError)) }

var violation = regexp.MustCompile(`Permissions Violation for (Publish|Subscription) to ("(?:[^"\\]|\\.)*")`)

// parseDenial reads an asynchronous error of the connection. It returns nil for other errors.
func parseDenial(err error) *DeniedError {
	match := violation.FindStringSubmatch(fmt.Sprint(err))
	if match == nil {
		return nil
	}
	name, err := strconv.Unquote(match[2])
	if err != nil {
		return nil
	}
	denied := &DeniedError{operation: opSubscribe, Subject: name, grant: name}
	if match[1] == "Publish" {
		denied.operation = opPublish
	}
	if strings.HasPrefix(name, "$JS.ACK.") {
		denied.grant = "$JS.ACK.>" // each ack has a subject of its own
	}
	return denied
}

// denials tells callers that the server refused what they sent. The server does
// not answer such a request. It sends an error that names only the subject, so
// callers say beforehand which subjects they use. The zero value is ready.
type denials struct {
	mu       sync.Mutex
	watchers map[*denialWatcher]struct{}
	seen     map[string]denial // the latest for each missing right
	inbox    *DeniedError      // set if no request can get its reply
}

type denial struct {
	err *DeniedError
	at  time.Time
}

type denialWatcher struct {
	operation operation
	patterns  []string
	notify    func(*DeniedError)
}

func (w *denialWatcher) wants(e *DeniedError) bool {
	if w.operation == opSubscribe { // whose denial names its subject, wildcards and all
		return e.operation == opSubscribe && slices.Contains(w.patterns, e.Subject)
	}
	return e.operation == opPublish && subject.MatchesAny(w.patterns, e.Subject)
}

// OnDeniedPublish calls notify for each denied publish to a subject that matches
// pattern, until stop is called. notify must not block, and takes over the duty
// to report the denial.
func (l *Link) OnDeniedPublish(pattern string, notify func(*DeniedError)) (stop func()) {
	return l.denials.watch(&denialWatcher{opPublish, []string{pattern}, notify})
}

// OnDeniedSubscribe is OnDeniedPublish for a subscription to exactly that pattern.
func (l *Link) OnDeniedSubscribe(pattern string, notify func(*DeniedError)) (stop func()) {
	return l.denials.watch(&denialWatcher{opSubscribe, []string{pattern}, notify})
}

// OfPublish says whether a publish was denied. Watchers of publishes also hear of a denied reply inbox.
func (e *DeniedError) OfPublish() bool { return e.operation == opPublish }

func (d *denials) watch(w *denialWatcher) (stop func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.watchers == nil {
		d.watchers = map[*denialWatcher]struct{}{}
	}
	d.watchers[w] = struct{}{}
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.watchers, w)
	}
}

// guard runs a call that sends requests to the subjects, and cuts it short if one is denied.
func (d *denials) guard(ctx context.Context, subjects []string, call func(context.Context) error) error {
	if len(subjects) == 0 {
		return call(ctx)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer d.watch(&denialWatcher{opPublish, subjects, func(e *DeniedError) { cancel(e) }})()
	if err := d.inboxError(); err != nil {
		return err
	}
	err := call(ctx)
	if cause := context.Cause(ctx); err != nil && IsDenied(cause) {
		return cause
	}
	return err
}

// report tells the watchers of a denial. If it is of the inbox that replies
// come to, it ends every request. report says whether the denial should be
// logged: nobody was watching for it, and it is not a repeat.
func (d *denials) report(e *DeniedError, ofInbox bool) (unreported bool) {
	var told []*denialWatcher
	right := e.Error()
	d.mu.Lock()
	if d.seen == nil || len(d.seen) >= maxDenials {
		d.seen = map[string]denial{}
	}
	_, repeat := d.seen[right]
	d.seen[right] = denial{e, time.Now()}
	if ofInbox {
		d.inbox = e
	}
	for w := range d.watchers {
		if w.wants(e) || ofInbox && w.operation == opPublish {
			told = append(told, w)
		}
	}
	d.mu.Unlock()

	for _, w := range told {
		w.notify(e)
	}
	return len(told) == 0 && !repeat
}

// RecentDenial returns the denial of a publish to one of the subjects within the last
// minute, or nil. Periodic and optional calls check it, and skip their turn.
func (l *Link) RecentDenial(subjects ...string) error {
	d := &l.denials
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, seen := range d.seen {
		if seen.err.operation == opPublish && time.Since(seen.at) < deniedFor && subject.MatchesAny(subjects, seen.err.Subject) {
			return seen.err
		}
	}
	return nil
}

// inboxError is not nil while the user may not subscribe to the replies to its requests.
func (d *denials) inboxError() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.inbox == nil {
		return nil
	}
	return d.inbox
}

// reset forgets the denials of a link that has ended. The next may have other rights.
func (d *denials) reset() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.seen, d.inbox = nil, nil
}

// apiSubject is the subject of a JetStream API call, as a denial names it.
func apiSubject(call string, names ...string) string {
	return strings.Join(append([]string{"$JS.API", call}, names...), ".")
}
