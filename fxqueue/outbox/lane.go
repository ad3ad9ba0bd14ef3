package outbox

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/redact"
)

const (
	// format is the version of the rows that this release reads. The table's default writes it.
	format = 1

	// After batchTime a batch begins no publish, and none takes longer than publishTime.
	// That bounds how long a silent stream delays the others, and how long the lock is held.
	batchTime   = time.Second
	publishTime = 3 * time.Second
	// turnTime gives up on a database that has gone silent.
	turnTime = 30 * time.Second

	logEvery = 10 * time.Second
)

// lane publishes one batch after another. It belongs to one goroutine.
type lane struct {
	table   *table
	client  *fxqueue.Client
	counter *fxdrain.Counter
	log     *zap.Logger

	// undeleted is what the last batch published and could not delete. It is not published
	// again, so a database that refuses writes for hours causes no stream of repeats.
	undeleted map[rowKey]bool
	loggedAt  time.Time
	hasRows   bool        // the selection did at the last look
	failing   atomic.Bool // the last turn did, on the database; anyone may read this
}

// rowKey has the ID too, because a position can come again after a failover or a restore.
type rowKey struct {
	position int64
	id       string
}

// result is what came of a turn. It is empty if there was no batch, or the database failed.
type result struct {
	published   int
	refused     []string // subjects
	lastSubject string   // of the batch, or "" if there was none
}

// turn relays one batch, but for the subjects in skip, if the link is up. An idle lane first
// asks whether there is any row, which is cheaper than a batch's transaction.
func (l *lane) turn(ctx context.Context, s selection, skip map[string]bool) (res result, err error) {
	if !l.client.Conn().IsConnected() {
		return res, nil
	}
	ctx, cancel := context.WithTimeout(ctx, turnTime)
	defer cancel()
	if !l.hasRows {
		var first int64
		first, err = l.table.first(ctx, s)
		l.hasRows = first != 0
	}
	var batch []*row
	if l.hasRows {
		err = l.table.withBatch(ctx, s, func(rows []*row) {
			batch = rows
			l.hasRows = len(rows) > 0
			l.publish(ctx, rows, skip)
		})
	}
	l.failing.Store(err != nil)
	if err != nil {
		l.complain("the outbox's table cannot be used, so its events wait", zap.Error(redact.Error(err)))
		if batch != nil {
			l.undeleted = map[rowKey]bool{}
			for _, r := range batch {
				l.undeleted[rowKey{r.position, r.id}] = r.published
			}
		}
		return res, err
	}
	for _, r := range batch {
		if res.lastSubject = r.subject; r.published {
			res.published++
		} else if r.refusal != "" {
			res.refused = append(res.refused, r.subject)
			l.complain("a subject's events are set aside, and will be tried again", zap.String("subject", r.subject), zap.String("refusal", r.refusal))
		}
	}
	l.counter.AddFinished(res.published)
	return res, nil
}

// publish sets the outcome of the rows that it gets to. It has a goroutine for each subject, and waits for them.
func (l *lane) publish(ctx context.Context, batch []*row, skip map[string]bool) {
	subjects := map[string][]*row{}
	for _, r := range batch {
		if r.refusal == "" && !skip[r.subject] { // with a refusal, it is behind one that is set aside
			subjects[r.subject] = append(subjects[r.subject], r)
		}
	}
	began := time.Now()
	var wg sync.WaitGroup
	for _, rows := range subjects {
		wg.Go(func() {
			for i, r := range rows {
				if i > 0 && time.Since(began) > batchTime {
					return
				}
				err := l.send(ctx, r)
				if r.published = err == nil; r.published {
					continue
				}
				// A broken link says nothing about the event.
				if ctx.Err() == nil && l.client.Conn().IsConnected() {
					refusal := strings.ToValidUTF8(redact.Error(err).Error(), "?")
					for _, r := range rows[i:] {
						r.refusal = refusal
					}
				}
				return
			}
		})
	}
	wg.Wait()
}

func (l *lane) send(ctx context.Context, r *row) error {
	if l.undeleted[rowKey{r.position, r.id}] {
		return nil
	}
	if r.format != format {
		return fmt.Errorf("the event has format %d, which needs a later release of fxgrace", r.format)
	}
	m := fxqueue.Outgoing{Subject: r.subject, ID: r.id, Data: r.data}
	if err := json.Unmarshal([]byte(r.header), &m.Header); err != nil {
		return fmt.Errorf("the event's header cannot be read: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, publishTime)
	defer cancel()
	_, err := l.client.Publish(ctx, m)
	return err
}

// complain logs a fault that may come again at every turn.
func (l *lane) complain(message string, fields ...zap.Field) {
	if time.Since(l.loggedAt) >= logEvery {
		l.loggedAt = time.Now()
		l.log.Error(message, fields...)
	}
}
