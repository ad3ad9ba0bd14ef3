package main

import (
	"fmt"
	"testing"

	"github.com/fxgrace/fxgrace/fxqueue"
)

// events returns what ORDER_EVENTS holds, once the outbox is empty.
func (a *testApp) events() (all []string) {
	a.t.Helper()
	a.await(a.admin+"/metrics", "fxgrace_outbox_backlog 0")
	stream, err := a.queue.JetStream().Stream(a.t.Context(), "ORDER_EVENTS")
	if err != nil {
		a.t.Fatal(err)
	}
	for sequence := range stream.CachedInfo().State.LastSeq {
		m, err := stream.GetMsg(a.t.Context(), sequence+1)
		if err != nil {
			a.t.Fatal(err)
		}
		all = append(all, string(m.Data))
	}
	return all
}

func TestSchema2GainsTheOutboxAndEachNewOrderHasOneEvent(t *testing.T) {
	t.Parallel()
	a := start(t, config{DataDir: agedOrders(t)})
	const fresh, known = `{"id":"A-1","item":"tea","quantity":3}`, `{"id":"recent","item":"tea","quantity":1}`
	for _, data := range []string{fresh, fresh, known} {
		if _, err := a.queue.Publish(t.Context(), fxqueue.Outgoing{Subject: placedSubject, Data: []byte(data)}); err != nil {
			t.Fatal(err)
		}
	}
	a.await(a.api+"/reports", `{"orders":1203,"quantity":1205,"deliveries":1205}`)
	if got := a.events(); fmt.Sprint(got) != "["+fresh+"]" {
		t.Errorf("the events are %v", got)
	}
}

// The SQL here is frozen: it is what data folders made with schema 3 hold after a crash.
func TestAnEventThatSchema3LeftIsPublished(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	db, err := openSQLite(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	const event = `{"id":"A-1","item":"tea","quantity":3}`
	if _, err := db.Exec(schema2 + `CREATE TABLE fxgrace_outbox (position INTEGER PRIMARY KEY AUTOINCREMENT, format INTEGER NOT NULL DEFAULT 1,
		added_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f')), subject TEXT NOT NULL, message_id TEXT NOT NULL,
		header TEXT NOT NULL DEFAULT '{}', data BLOB, refusal TEXT);
		INSERT INTO orders VALUES ('A-1', 'tea', 3, 1);
		INSERT INTO fxgrace_outbox (subject, message_id, data) VALUES ('orders.stored', 'A-1', CAST('` + event + `' AS BLOB))`); err != nil {
		t.Fatal(err)
	}
	if got := start(t, config{DataDir: dir}).events(); fmt.Sprint(got) != "["+event+"]" {
		t.Errorf("the events are %v", got)
	}
}
