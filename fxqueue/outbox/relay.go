package outbox

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/event"
	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/settings"
)

const (
	// soon is the wait after a batch, or after an Add, whose commit we cannot see. It doubles up to the poll interval.
	soon = 2 * time.Millisecond
	// retryEvery is the wait after a failure, and between tries of what is set aside.
	retryEvery = time.Second
	// stayTime is how long subjects that are catching up may keep others from their next try.
	stayTime = 10 * time.Second
	// flushTime bounds each of a stop's two flushes. Nothing is lost after it, so a long backlog need not slow a deploy.
	flushTime = 5 * time.Second
	// countTime bounds a count of the backlog.
	countTime = 2 * time.Second
)

// relay decides when each lane takes a turn. It has a goroutine for each, which close waits for.
type relay struct {
	table   *table
	client  *fxqueue.Client
	poll    time.Duration
	counter *fxdrain.Counter
	log     *zap.Logger

	fresh, aside *lane
	halted       chan struct{}      // closed when no turn may begin
	abort        context.CancelFunc // cuts the turns in progress
	running      sync.WaitGroup

	added               chan struct{} // has a value if an event was added since the last look
	maxPayload          atomic.Int64  // copied from the connection, whose lock Add must not wait for
	connected, setAside atomic.Bool   // as last seen, for the probe
}

func newRelay(t *table, client *fxqueue.Client, poll time.Duration, counter *fxdrain.Counter, log *zap.Logger) *relay {
	newLane := func() *lane { return &lane{table: t, client: client, counter: counter, log: log} }
	return &relay{
		table: t, client: client, poll: poll, counter: counter, log: log,
		fresh: newLane(), aside: newLane(), halted: make(chan struct{}), added: make(chan struct{}, 1),
	}
}

func (r *relay) open(ctx context.Context) error {
	r.log.Info("options", zap.String("table", r.table.name), zap.Duration("pollInterval", r.poll))
	settings.Warn(r.log, Options{})
	if err := r.table.open(ctx); err != nil {
		return fmt.Errorf("outbox: %w", err)
	}
	r.lookAtLink()
	ctx, r.abort = context.WithCancel(context.Background())
	r.running.Go(func() { r.relayFresh(ctx) })
	r.running.Go(func() { r.retry(ctx) })
	return nil
}

// expect tells the relay that a row may be committed any moment.
func (r *relay) expect() {
	select {
	case r.added <- struct{}{}:
	default:
	}
}

func (r *relay) lookAtLink() (connected bool) {
	conn := r.client.Conn()
	if connected = conn.IsConnected(); connected {
		r.maxPayload.Store(conn.MaxPayload())
	}
	r.connected.Store(connected)
	return connected
}

// state is the detail in the ready probe.
func (r *relay) state() string {
	switch {
	case !r.connected.Load():
		return "waiting for the broker"
	case r.fresh.failing.Load() || r.aside.failing.Load():
		return "failing"
	case r.setAside.Load():
		return "events set aside"
	}
	return "relaying"
}

func (r *relay) relayFresh(ctx context.Context) {
	for wait := soon; !event.Fired(r.halted); {
		r.lookAtLink()
		res, err := r.fresh.turn(ctx, freshRows(), nil)
		switch {
		case err != nil:
			r.sleep(retryEvery, nil)
		case res.lastSubject != "" || r.sleep(wait, r.added):
			wait = soon
			r.sleep(soon, nil) // for other events to join the batch
		default:
			wait = min(2*wait, r.poll)
		}
	}
}

// retry goes round the subjects that are set aside, a batch's worth at a time. It stays a while
// with those that flow again, and meanwhile does not wait for the others among them.
func (r *relay) retry(ctx context.Context) {
	for after := ""; !event.Fired(r.halted); {
		var res result
		refused, began := map[string]bool{}, time.Now()
		for flowing := true; flowing && time.Since(began) < stayTime && !event.Fired(r.halted); flowing = res.published > 0 {
			res, _ = r.aside.turn(ctx, rowsSetAside(after), refused) // it logs its errors
			for _, subject := range res.refused {
				refused[subject] = true
			}
		}
		if !r.aside.hasRows && after != "" {
			after = ""
			continue
		}
		after = cmp.Or(res.lastSubject, after)
		r.setAside.Store(r.aside.hasRows)
		if res.published == 0 {
			r.sleep(retryEvery, nil)
		}
	}
}

// sleep says whether wake ended it.
func (r *relay) sleep(d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-wake:
		return true
	case <-time.After(d):
	case <-r.halted:
	}
	return false
}

// flush waits for the fresh events that were committed before it began.
func (r *relay) flush(ctx context.Context) { r.await(ctx, freshRows(), flushTime) }

// await waits for a lane, ours or another replica's, to take the rows that are there now.
// It gives up at once without the broker or the database.
func (r *relay) await(ctx context.Context, s selection, limit time.Duration) {
	ctx, cancel := within(ctx, limit)
	defer cancel()
	before, err := r.table.backlog(ctx)
	for err == nil && r.lookAtLink() {
		if first, err := r.table.first(ctx, s); err != nil || first == 0 || first > before.lastPosition {
			return
		}
		r.expect()
		r.sleep(5*soon, nil)
	}
}

// close flushes, and lets the batches in hand finish, since cutting one would repeat its
// events. What is left is not lost, so it fails no stop.
func (r *relay) close(ctx context.Context) {
	r.flush(ctx)
	r.await(ctx, rowsSetAside(""), retryEvery*3/2) // one more try: an election may have set some aside
	close(r.halted)
	batches, cancel := within(ctx, batchTime+publishTime+countTime)
	defer cancel()
	context.AfterFunc(batches, r.abort)
	r.running.Wait()

	ctx, cancel = within(ctx, countTime)
	defer cancel()
	left, err := r.table.backlog(ctx)
	r.counter.AddWaiting(int(left.events))
	if err != nil {
		r.log.Warn("events may wait in the outbox, whose table cannot be read", zap.Error(redact.Error(err)))
	} else if left.events > 0 {
		r.log.Warn("events wait in the outbox for another replica or the next start", zap.Int64("events", left.events))
	}
}

// within allows d, or half of the time that ctx has left if that is less.
func within(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		d = min(d, time.Until(deadline)/2)
	}
	return context.WithTimeout(ctx, d)
}
