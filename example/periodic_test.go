package main

import (
	"fmt"
	"testing"
	"time"
)

// The SQL here is frozen: it is what data folders made with schema 2 hold.
const schema2 = `CREATE TABLE orders (id TEXT PRIMARY KEY, item TEXT NOT NULL, quantity INTEGER NOT NULL, deliveries INTEGER NOT NULL);
	CREATE TABLE order_times (id TEXT PRIMARY KEY REFERENCES orders ON DELETE CASCADE, stored_unix BIGINT NOT NULL);`

// agedOrders makes a data folder with 1,200 orders of 31 days, one of 29 days and one of unknown age.
func agedOrders(t *testing.T) (dir string) {
	dir = t.TempDir()
	db, err := openSQLite(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	daysAgo := func(n int) int64 { return time.Now().AddDate(0, 0, -n).Unix() }
	if _, err := db.Exec(schema2 + fmt.Sprintf(`
		WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 1200) INSERT INTO orders SELECT 'old' || i, 'tea', 1, 1 FROM n;
		INSERT INTO order_times SELECT id, %d FROM orders;
		INSERT INTO orders VALUES ('recent', 'tea', 1, 1), ('undated', 'tea', 1, 1);
		INSERT INTO order_times VALUES ('recent', %d)`, daysAgo(31), daysAgo(29))); err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestRetentionDeletesOnlyOldOrders(t *testing.T) {
	t.Parallel()
	a := start(t, config{DataDir: agedOrders(t), RetentionDays: 30})
	placed := a.place(`{"item":"tea","quantity":1}`)
	a.await(a.api+"/orders/"+placed, "200 ")
	a.await(a.api+"/reports", `{"orders":3,`)
	for _, id := range []string{"recent", "undated", placed} {
		a.await(a.api+"/orders/"+id, "200 ")
	}
	var dated int
	if err := a.store.db.QueryRow(`SELECT count(*) FROM order_times`).Scan(&dated); err != nil || dated != 2 {
		t.Errorf("%d orders have a time (%v), want the recent one and the new one", dated, err)
	}
}

func TestOrdersAreKeptByDefault(t *testing.T) {
	t.Parallel()
	dir := agedOrders(t)
	a := start(t, config{DataDir: dir})
	a.until("totals map[orders:1202 ", a.log)
	a.RequireStop() // it waits for any periodic run

	a = start(t, config{DataDir: dir})
	a.await(a.api+"/reports", `{"orders":1202,`)
}
