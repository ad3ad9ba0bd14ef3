package broker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// Policy says how hard a call tries. The zero value suits a call that is
// periodic or optional: one try, and none at all soon after a denial.
type Policy struct {
	// Wait is how long each try waits for its answer. Zero means Timers.Reply.
	Wait time.Duration
	// RetryFor is how long transient failures are retried. Zero means one try.
	RetryFor time.Duration
	// OutlastOutages begins RetryFor again if the link broke meanwhile, so that
	// only a server that is there and does not answer makes the call fail.
	OutlastOutages bool
	// Insist sends the call even if it was denied within the last minute. It is
	// for a caller who may just have been granted the right.
	Insist bool
}

// API makes calls to the server under one Policy. All its calls are safe to repeat.
type API struct {
	link   *Link
	policy Policy
}

// API returns the link's calls, made as the policy says.
func (l *Link) API(policy Policy) API { return API{l, policy} }

// call is the one path of every request. send makes one try, and subjects are
// the patterns that it publishes to, as a denial would name them.
func call[T any](ctx context.Context, a API, send func(context.Context) (T, error), subjects ...string) (result T, err error) {
	if err = a.link.dial(); err == nil && !a.policy.Insist {
		err = a.link.RecentDenial(subjects...)
	}
	if err != nil {
		return result, err
	}
	try := func(ctx context.Context) error {
		// Nothing is sent while the link is down: nats.go would keep it, and send it long after we gave up.
		if conn := a.link.conn; conn.IsClosed() {
			return nats.ErrConnectionClosed
		} else if !conn.IsConnected() {
			return ErrDisconnected
		}
		ctx, cancel := context.WithTimeout(ctx, cmp.Or(a.policy.Wait, a.link.config.Timers.Reply))
		defer cancel()
		return a.link.denials.guard(ctx, subjects, func(ctx context.Context) (err error) {
			result, err = send(ctx)
			return err
		})
	}
	if a.policy.RetryFor == 0 {
		err = try(ctx)
		return result, err
	}
	for conn := a.link.conn; a.policy.OutlastOutages; {
		reconnects := conn.Stats().Reconnects
		err = a.retry(ctx, try)
		if sameLink := conn.IsConnected() && conn.Stats().Reconnects == reconnects; sameLink || !Transient(err) || ctx.Err() != nil {
			return result, err
		}
	}
	err = a.retry(ctx, try)
	return result, err
}

// retry repeats try until it has a definite outcome, which a denial is, or time is up.
func (a API) retry(ctx context.Context, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, a.policy.RetryFor)
	defer cancel()
	var why error // the last failure that was more than a timeout, which the final try often is
	for again := true; again; again = wait.Sleep(ctx, a.link.config.Timers.BetweenTries) {
		if err := try(ctx); !Transient(err) {
			return err
		} else if !errors.Is(err, context.DeadlineExceeded) {
			why = err
		}
	}
	if why == nil {
		return fmt.Errorf("no answer from NATS at %s: %w", a.link.config.Hosts, whyEnded(ctx))
	}
	return fmt.Errorf("no answer from NATS at %s (%w): %w", a.link.config.Hosts, why, whyEnded(ctx))
}

// Ping makes a round trip, which comes after all that was written before it.
func (a API) Ping(ctx context.Context) error {
	_, err := call(ctx, a, func(ctx context.Context) (none struct{}, err error) {
		// nats.go says ErrConnectionClosed also when the link only broke, and it is about to reconnect.
		if err = a.link.conn.FlushWithContext(ctx); errors.Is(err, nats.ErrConnectionClosed) && !a.link.conn.IsClosed() {
			err = ErrDisconnected
		}
		return none, err
	})
	return err
}

// Request sends body to a subject, such as that of an ack, and waits for any reply.
func (a API) Request(ctx context.Context, subject string, body []byte) error {
	_, err := call(ctx, a, func(ctx context.Context) (*nats.Msg, error) {
		return a.link.conn.RequestWithContext(ctx, subject, body)
	}, subject)
	return err
}

// rawAnswer is what we read of the answers to the calls that nats.go does not make for us.
type rawAnswer struct {
	Domain string              `json:"domain"`
	Error  *jetstream.APIError `json:"error"`
}

// raw makes one such call to the JetStream API. name is as in "STREAM.INFO.ORDERS".
func (a API) raw(ctx context.Context, name string, body []byte) (rawAnswer, error) {
	return call(ctx, a, func(ctx context.Context) (answer rawAnswer, err error) {
		reply, err := a.link.conn.RequestWithContext(ctx, a.link.apiPrefix()+name, body)
		if err != nil {
			return answer, err
		}
		if err := json.Unmarshal(reply.Data, &answer); err != nil || answer.Error == nil {
			return answer, err
		}
		return answer, answer.Error
	}, apiSubject(name))
}

// apiPrefix starts the subjects that calls to the JetStream API are sent to.
func (l *Link) apiPrefix() string {
	if l.config.Domain == "" {
		return "$JS.API."
	}
	return "$JS." + l.config.Domain + ".API."
}
