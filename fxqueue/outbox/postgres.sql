-- The outbox's table on PostgreSQL, format 1.
CREATE TABLE IF NOT EXISTS fxgrace_outbox (
	position   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
	format     smallint NOT NULL DEFAULT 1,
	added_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
	subject    text NOT NULL,
	message_id text NOT NULL,
	header     text NOT NULL DEFAULT '{}', -- JSON: each name has a list of values
	data       bytea,
	refusal    text -- why the event is set aside, or NULL
);
CREATE INDEX IF NOT EXISTS fxgrace_outbox_fresh ON fxgrace_outbox (position) WHERE refusal IS NULL;
CREATE INDEX IF NOT EXISTS fxgrace_outbox_aside ON fxgrace_outbox (subject, position) WHERE refusal IS NOT NULL;
