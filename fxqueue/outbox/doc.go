// Package outbox publishes an event if, and only if, a database transaction commits.
//
// List [Module] beside fxqueue.Module, provide a *sql.DB for PostgreSQL or SQLite, and
// call [Outbox.Add] or [AddPgx] in the transaction. The event is a row in a table until a
// stream has stored it. The table's SQL is in postgres.sql and sqlite.sql.
//
// # How it works
//
// Every replica runs a relay, which takes a batch of the oldest rows, publishes them and
// deletes them. It keeps no place in the table, so it cannot pass a transaction that
// commits late. Subjects are published side by side, and a subject's events one at a
// time, each after the stream has confirmed the one before. That alone keeps the order,
// even if two relays hold the same batch: the stream knows the copies by their ID.
//
// An event that fails while the link is up is set aside with the reason, and so is each
// later event of its subject. The relay has two lanes, a goroutine each, which differ only
// in the rows that they take:
//
//	Add ── fresh ── the stream confirms ── deleted
//	         │             ▲
//	         └─ set aside ─┘  tried again, in the order of subjects
//
// So fresh events neither wait for those that are set aside, nor are read past them.
//
// On PostgreSQL a batch is one transaction, which holds its lane's advisory lock so that
// replicas take turns. Nothing outlives that transaction, which suits poolers. On SQLite
// no transaction is open while events are published, since it would keep the app's writes waiting.
//
// The relay is one of fxdrain's Resources: it runs until every request, message and worker
// has ended. Its OnStop hook then waits for the backlog to go, and for both goroutines.
//
// A replica that freezes loses its turn on PostgreSQL after 10 s. An event is set aside if its
// stream is silent for 3 s, so each newly silent subject delays one batch by that long. Once the
// table exists, the relay needs only SELECT, INSERT, UPDATE and DELETE on it.
//
// # What it does not do
//
// An event is deleted after it is published, so a fault between the two publishes it again.
// The stream drops that copy only within its duplicate window. There is no order between
// subjects, or between transactions that overlap. The relay never discards an event.
package outbox
