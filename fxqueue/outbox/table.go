package outbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
)

const (
	// defaultTable is the name in all the SQL, which table.sql replaces.
	defaultTable = "fxgrace_outbox"

	// A batch ends at either limit, so memory does not grow with the backlog.
	batchRows  = 1000
	batchBytes = 4 << 20

	insertSQL = `INSERT INTO fxgrace_outbox (subject, message_id, header, data) VALUES ($1, $2, $3, $4)`
	// pageSQL counts the rows that fit by their sizes alone, so that no data is read in vain.
	pageSQL = `SELECT position, format, subject, message_id, header, data, coalesce(refusal, ''), %[1]s %[2]s LIMIT (
		SELECT count(*) FROM (
			SELECT sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS earlier
			FROM (SELECT length(message_id) + length(header) + coalesce(length(data), 0) AS size %[2]s LIMIT %[3]d) sizes
		) sums WHERE earlier < %[4]d)`
)

// selection is the rows that a lane takes, and their order.
type selection struct {
	lock int32
	from string
	// behind is the refusal that a row takes over from an earlier one of its subject, or ''.
	behind string
	// The rows are read a page at a time. If there are args, they are the subject after
	// which the page begins, and a batch has several pages.
	page int
	args []any
}

func freshRows() selection {
	return selection{
		lock: 1, page: batchRows, from: ` FROM fxgrace_outbox o WHERE refusal IS NULL ORDER BY position`,
		behind: `coalesce((SELECT refusal FROM fxgrace_outbox WHERE subject = o.subject AND refusal IS NOT NULL ORDER BY position LIMIT 1), '')`,
	}
}

// rowsSetAside has short pages, so that a batch has many subjects to publish side by side
// however many events wait in each.
func rowsSetAside(afterSubject string) selection {
	return selection{
		lock: 2, page: 50, from: ` FROM fxgrace_outbox WHERE refusal IS NOT NULL AND subject > $1 ORDER BY subject, position`,
		behind: `''`, args: []any{afterSubject},
	}
}

// row is an event in a batch.
type row struct {
	position                    int64
	format                      int
	subject, id, header, stored string // stored is the refusal that the table has
	data                        []byte

	// The outcome is at most one of these. A row with neither stays as it is.
	published bool
	refusal   string
}

// table is all the SQL of the relay. It knows nothing of the broker.
type table struct {
	db      *sql.DB
	name    string
	dialect atomic.Pointer[dialect] // nil until it is open
}

func (t *table) sql(query string) string { return strings.ReplaceAll(query, defaultTable, t.name) }

// open makes the table only if it is missing, so that the user needs no right to create one that is there.
func (t *table) open(ctx context.Context) error {
	d, err := dialectOf(ctx, t.db)
	if err != nil {
		return err
	}
	var exists bool
	if err := t.db.QueryRowContext(ctx, t.sql(d.exists)).Scan(&exists); err != nil {
		return fmt.Errorf("looking for the table %s: %w", t.name, err)
	}
	if !exists {
		if _, err := t.db.ExecContext(ctx, t.sql(d.schema)); err != nil {
			return fmt.Errorf("the table %s is missing and could not be made: grant that right, or run the SQL file in fxqueue/outbox as a migration: %w", t.name, err)
		}
	}
	// These touch no row. A right or a column that is missing fails the start, and not the first order.
	for _, try := range []string{
		`INSERT INTO fxgrace_outbox (subject, message_id, header, data) SELECT subject, message_id, header, data FROM fxgrace_outbox WHERE false`,
		`UPDATE fxgrace_outbox SET refusal = NULL WHERE false`,
		`DELETE FROM fxgrace_outbox WHERE false AND position = format AND added_at IS NULL`,
	} {
		if _, err := t.db.ExecContext(ctx, t.sql(try)); err != nil {
			return fmt.Errorf("trying the table %s: %w; it needs the columns in fxqueue/outbox's SQL file, and the rights SELECT, INSERT, UPDATE and DELETE", t.name, err)
		}
	}
	t.dialect.Store(d)
	return nil
}

// first returns the position of the selection's first row, or 0.
func (t *table) first(ctx context.Context, s selection) (position int64, err error) {
	err = t.db.QueryRowContext(ctx, t.sql(`SELECT position`+s.from+` LIMIT 1`), s.args...).Scan(&position)
	if errors.Is(err, sql.ErrNoRows) {
		return 0, nil
	}
	return position, err
}

// backlog describes all the rows.
type backlog struct {
	events, setAside, lastPosition int64
	oldestSeconds                  float64
}

func (t *table) backlog(ctx context.Context) (b backlog, err error) {
	err = t.db.QueryRowContext(ctx, t.sql(`SELECT count(*), count(refusal), coalesce(max(position), 0),
		coalesce((SELECT `+t.dialect.Load().age+` FROM fxgrace_outbox ORDER BY position LIMIT 1), 0) FROM fxgrace_outbox`)).
		Scan(&b.events, &b.setAside, &b.lastPosition, &b.oldestSeconds)
	return b, err
}

// withBatch gives the selection's first rows to publish, and stores the outcomes that it
// sets on them. It does nothing while another replica has the selection.
func (t *table) withBatch(ctx context.Context, s selection, publish func([]*row)) (err error) {
	var tx *sql.Tx
	query := t.db.QueryContext
	if lock := t.dialect.Load().lock; lock != "" {
		// At a stricter level the snapshot would be older than the lock.
		if tx, err = t.db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted}); err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }() // after Commit it does nothing
		var ours bool
		if err := tx.QueryRowContext(ctx, t.sql(lock), s.lock).Scan(&ours, new(string)); err != nil || !ours {
			return err
		}
		query = tx.QueryContext
	}
	var batch []*row
	for room := batchBytes; len(batch) < batchRows && room > 0; {
		page, err := scan(query(ctx, t.sql(fmt.Sprintf(pageSQL, s.behind, s.from, s.page, batchBytes)), s.args...))
		if err != nil {
			return err
		}
		if batch = append(batch, page...); len(page) == 0 || s.args == nil {
			break
		}
		for _, r := range page {
			room, s.args = room-len(r.header)-len(r.data), []any{r.subject}
		}
	}
	if publish(batch); len(batch) == 0 {
		return nil
	}
	if tx == nil {
		if tx, err = t.db.BeginTx(ctx, nil); err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }()
	}
	return t.settle(ctx, tx, batch)
}

func scan(found *sql.Rows, err error) (batch []*row, _ error) {
	if err != nil {
		return nil, err
	}
	defer found.Close()
	for found.Next() {
		r := &row{}
		if err := found.Scan(&r.position, &r.format, &r.subject, &r.id, &r.header, &r.data, &r.stored, &r.refusal); err != nil {
			return nil, err
		}
		batch = append(batch, r)
	}
	return batch, found.Err()
}

// settle deletes the rows that were published, sets aside those that were refused, and commits.
// Any number of rows is one parameter, so that a driver has one statement to prepare.
func (t *table) settle(ctx context.Context, tx *sql.Tx, batch []*row) error {
	published, refused := []string{}, map[string][]string{}
	for _, r := range batch {
		if position := strconv.FormatInt(r.position, 10); r.published {
			published = append(published, position)
		} else if r.refusal != "" && r.refusal != r.stored {
			refused[r.refusal] = append(refused[r.refusal], position)
		}
	}
	listed := t.dialect.Load().listed
	refuse := t.sql(`UPDATE fxgrace_outbox SET refusal = $1 WHERE ` + fmt.Sprintf(listed, "$2"))
	for refusal, positions := range refused {
		if _, err := tx.ExecContext(ctx, refuse, refusal, strings.Join(positions, ",")); err != nil {
			return err
		}
	}
	if _, err := tx.ExecContext(ctx, t.sql(`DELETE FROM fxgrace_outbox WHERE `+fmt.Sprintf(listed, "$1")), strings.Join(published, ",")); err != nil {
		return err
	}
	return tx.Commit()
}
