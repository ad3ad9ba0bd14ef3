package outbox

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
	"go.opentelemetry.io/otel/propagation"

	"github.com/fxgrace/fxgrace/fxqueue"
)

// Outbox writes events in the app's own transactions. [Module] provides it, and publishes
// them. It is safe for concurrent use, and never calls the broker itself.
type Outbox struct {
	relay      *relay
	insert     string
	propagator propagation.TextMapPropagator
}

// Add writes m in tx, which must be on the database that [Module] took. If tx commits, m is
// published with its ID, its headers and the trace of ctx. An empty ID is made up.
//
// Add refuses what the broker could never take, such as a malformed subject or a message
// above its max_payload. Roll back after any error.
func (o *Outbox) Add(ctx context.Context, tx *sql.Tx, m fxqueue.Outgoing) error {
	return add(ctx, o, tx.ExecContext, m)
}

// AddPgx is [Outbox.Add] for a pgx.Tx, which it describes so as not to import pgx. The
// relay still needs a *sql.DB: pgx's stdlib.OpenDBFromPool makes one from a pool.
func AddPgx[CommandTag any](ctx context.Context, o *Outbox, tx interface {
	Exec(ctx context.Context, sql string, arguments ...any) (CommandTag, error)
	Commit(ctx context.Context) error // so that a pool is not taken for a transaction
}, m fxqueue.Outgoing) error {
	return add(ctx, o, tx.Exec, m)
}

func add[Result any](ctx context.Context, o *Outbox, exec func(context.Context, string, ...any) (Result, error), m fxqueue.Outgoing) error {
	m.Header = o.withTrace(ctx, m.Header)
	err := check(m, o.relay.maxPayload.Load())
	if err == nil {
		header, _ := json.Marshal(m.Header) // strings cannot fail
		_, err = exec(ctx, o.insert, m.Subject, cmp.Or(m.ID, nuid.Next()), string(header), m.Data)
	}
	if err != nil {
		return fmt.Errorf("outbox: adding an event for %.200q: %w", m.Subject, err)
	}
	o.relay.expect()
	return nil
}

// withTrace returns a copy of header with the trace of ctx, in place of any that it had.
func (o *Outbox) withTrace(ctx context.Context, header nats.Header) nats.Header {
	trace, traced := propagation.MapCarrier{}, nats.Header{}
	o.propagator.Inject(ctx, trace)
	maps.Copy(traced, header)
	maps.DeleteFunc(traced, func(name string, _ []string) bool {
		name = strings.ToLower(name)
		return trace[name] != "" || name == "tracestate" && trace["traceparent"] != ""
	})
	for name, value := range trace {
		traced.Set(name, value)
	}
	return traced
}

const (
	// maxSubject fits an entry of a PostgreSQL index, which has 2,704 bytes.
	maxSubject = 2 << 10
	// headroom is for the headers that publishing adds, the ID's name and a trace.
	headroom = 256
)

var (
	validSubject    = regexp.MustCompile(`^[^.\pZ\p{Cc}]+(\.[^.\pZ\p{Cc}]+)*$`)
	validHeaderName = regexp.MustCompile("^[\\w!#$%&'*+.^`|~-]+$")
)

// check finds what would be refused on every try, and so hold up its subject until someone
// deleted it. maxPayload is zero if the broker has never been reached.
func check(m fxqueue.Outgoing, maxPayload int64) error {
	dotted := "." + m.Subject + "."
	switch {
	case len(m.Subject) > maxSubject:
		return fmt.Errorf("the subject has %d bytes, and the limit is %d", len(m.Subject), maxSubject)
	case !validSubject.MatchString(m.Subject) || !utf8.ValidString(m.Subject) || strings.Contains(dotted, ".*.") || strings.Contains(dotted, ".>."):
		return errors.New("the subject is not valid: use words without spaces or wildcards, separated by single dots")
	case !utf8.ValidString(m.ID) || strings.ContainsRune(m.ID, 0):
		return errors.New("the ID is not text: encode it, as in hex")
	case m.ID == "" && m.Header.Get(jetstream.MsgIDHeader) != "":
		return errors.New("the header has a Nats-Msg-Id, which may be another message's: set Outgoing.ID")
	}
	for name, values := range m.Header {
		switch {
		case !validHeaderName.MatchString(name):
			return fmt.Errorf("the header name %.100q is not valid: use letters, digits and dashes", name)
		case strings.HasPrefix(name, "Nats-Expected-"):
			return fmt.Errorf("the header %s sets a condition, which cannot be checked before the commit: drop it", name)
		case slices.ContainsFunc(values, func(v string) bool { return !utf8.ValidString(v) }):
			return fmt.Errorf("the header %s is not UTF-8: encode it, as in base64", name)
		}
	}
	if size := int64((&nats.Msg{Header: m.Header, Data: m.Data}).Size() + len(m.ID)); maxPayload > 0 && size > maxPayload-headroom {
		return fmt.Errorf("it has %d bytes, and the broker's max_payload leaves room for %d: %w", size, maxPayload-headroom, nats.ErrMaxPayload)
	}
	return nil
}
