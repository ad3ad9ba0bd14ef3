-- The outbox's table on SQLite, format 1.
CREATE TABLE IF NOT EXISTS fxgrace_outbox (
	position   INTEGER PRIMARY KEY AUTOINCREMENT,
	format     INTEGER NOT NULL DEFAULT 1,
	added_at   TEXT NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f')),
	subject    TEXT NOT NULL,
	message_id TEXT NOT NULL,
	header     TEXT NOT NULL DEFAULT '{}', -- JSON: each name has a list of values
	data       BLOB,
	refusal    TEXT -- why the event is set aside, or NULL
);
CREATE INDEX IF NOT EXISTS fxgrace_outbox_fresh ON fxgrace_outbox (position) WHERE refusal IS NULL;
CREATE INDEX IF NOT EXISTS fxgrace_outbox_aside ON fxgrace_outbox (subject, position) WHERE refusal IS NOT NULL;
