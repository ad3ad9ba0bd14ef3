package platforms

import (
	"fmt"
	"net/http"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/fxgrace/fxgrace/internal/load"
)

const rollouts = 3

func TestKubernetes(t *testing.T) {
	skipOutsideTheGuest(t)
	sh(t, `internal/e2e/platforms/cluster.sh
		for image in *.image; do ctr -n k8s.io images import $image; done
		rm -f /var/log/*.kept`)

	t.Run("the example", func(t *testing.T) {
		d := deploy(t, "orders")
		t.Run("rollouts lose and repeat nothing", func(t *testing.T) { rolloutsLoseNothing(t, d) })
		t.Run("a bad variable is the termination message", func(t *testing.T) {
			sh(t, "kubectl set env deployment/orders DRAIN_TIMEOUT=soon")
			d.awaitTerminationMessage(t, "DRAIN_TIMEOUT", `DRAIN_TIMEOUT="soon" is not valid`)
		})
	})
	// Without this, the test above would pass on a cluster or a load that could show no loss.
	t.Run("plain Shutdown loses requests", func(t *testing.T) {
		d := deploy(t, "plain")
		orders := placeOrders(t, d.addr)
		for range rollouts {
			d.rollOut(t)
		}
		if _, failed := orders.stop(t, fmt.Sprint(rollouts, " rollouts of plain Shutdown")); failed == 0 {
			t.Error("no request failed")
		}
	})
	t.Run("after a fatal error the pod leaves the Service well inside its delay", fatalErrorLosesNothing)
}

// database is the example's. In it an imported order takes a second to store until hurry is
// called, so that the job outlasts the rollouts however fast the guest is.
type database struct{ *pgx.Conn }

func openDatabase(t *testing.T) database {
	conn, err := pgx.Connect(t.Context(), databaseURL)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close(t.Context()) })
	db := database{conn}
	db.exec(t, `TRUNCATE orders CASCADE;
		CREATE OR REPLACE FUNCTION pace() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(1); RETURN NEW; END';
		CREATE OR REPLACE TRIGGER pace BEFORE INSERT ON orders FOR EACH ROW WHEN (NEW.item = 'imported') EXECUTE FUNCTION pace()`)
	return db
}

func (db database) hurry(t *testing.T) {
	db.exec(t, `CREATE OR REPLACE FUNCTION pace() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'`)
}

func (db database) exec(t *testing.T, statements string) {
	t.Helper()
	if _, err := db.Exec(t.Context(), statements); err != nil {
		t.Fatal(err)
	}
}

func (db database) stored(t *testing.T, item string) (sum totals) {
	t.Helper()
	err := db.QueryRow(t.Context(), `SELECT count(*), coalesce(sum(deliveries), 0) FROM orders WHERE item = $1`, item).Scan(&sum.Orders, &sum.Deliveries)
	if err != nil {
		t.Fatal(err)
	}
	return sum
}

func (db database) wantEachOnce(t *testing.T, item string, n int) {
	t.Helper()
	until(t, "every order of "+item+" is stored", func() bool { return db.stored(t, item).Orders >= n })
	got := db.stored(t, item)
	if t.Logf("%s: %d orders accepted, %d stored, in %d deliveries", item, n, got.Orders, got.Deliveries); got != (totals{n, n}) {
		t.Error("want each order handled once")
	}
}

func rolloutsLoseNothing(t *testing.T, d deployment) {
	const imported = 500
	db := openDatabase(t)
	var file []byte
	for i := range imported {
		file = fmt.Appendf(file, `{"id":"%d-%d","item":"imported","quantity":1}`+"\n", time.Now().Unix(), i)
	}
	if _, err := load.Once(t.Context(), load.Config{Addr: d.addr, Method: http.MethodPost, Path: "/imports", Body: func(int) []byte { return file }}); err != nil {
		t.Fatal(err)
	}
	orders := placeOrders(t, d.addr)
	for range rollouts {
		d.rollOut(t)
		reached := db.stored(t, "imported").Orders
		t.Logf("after a rollout the import has reached %d of %d", reached, imported)
		until(t, "the import goes on in a new pod", func() bool { return db.stored(t, "imported").Orders > reached })
	}
	accepted, failed := orders.stop(t, fmt.Sprint(rollouts, " rollouts"))
	if failed > 0 {
		t.Errorf("%d requests failed", failed)
	}
	db.hurry(t)
	db.wantEachOnce(t, "imported", imported)
	db.wantEachOnce(t, "tea", accepted)
	until(t, "the outbox has published every event", func() bool {
		var empty bool
		return db.QueryRow(t.Context(), `SELECT count(*) = 0 FROM fxgrace_outbox`).Scan(&empty) == nil && empty
	})
	if clean := sh(t, `cat /var/log/default_orders-*.kept | grep -c '"msg":"stopped","cause":"SIGTERM"' || true`); clean != fmt.Sprint(2*rollouts) {
		t.Errorf("%s pods stopped cleanly, want %d", clean, 2*rollouts)
	}
}

// fatalErrorLosesNothing takes the time at which the pod left the Service from the last new
// connection that was routed to it.
func fatalErrorLosesNothing(t *testing.T) {
	const margin = 2 * time.Second
	d := deploy(t, "fragile")
	var lastRouted sync.Map // a time for each pod's name
	run := startLoad(t, load.Config{Addr: d.addr, Path: "/name", Header: http.Header{"Connection": {"close"}}, Think: 50 * time.Millisecond,
		OnResponse: func(r load.Response) { lastRouted.Store(string(r.Body), time.Now()) }})
	until(t, "both pods are routed", func() bool {
		n := 0
		for range lastRouted.Range {
			n++
		}
		return n == 2
	})

	failed := time.Now()
	name, err := load.Once(t.Context(), load.Config{Addr: d.addr, Method: http.MethodPost, Path: "/fail"})
	if err != nil {
		t.Fatal(err)
	}
	var left time.Duration
	until(t, "the pod has left the Service", func() bool {
		last, _ := lastRouted.Load(string(name))
		left = last.(time.Time).Sub(failed)
		return time.Since(last.(time.Time)) > 3*time.Second
	})
	logged := regexp.MustCompile(`"msg":"draining".*"delay":([\d.]+)`).FindStringSubmatch(sh(t, "cat /var/log/default_"+string(name)+"_*.kept"))
	if logged == nil {
		t.Fatal("the pod has not logged its delay")
	}
	delay, _ := time.ParseDuration(logged[1] + "s")
	if t.Logf("the pod left the Service after %v, with a delay of %v", left.Round(100*time.Millisecond), delay); left > delay-margin {
		t.Errorf("want a margin of %v", margin)
	}

	d.awaitTerminationMessage(t, "ledger", "the ledger is corrupt")
	result := run.Stop()
	if t.Logf("a fatal error: %v", result); result.Failed > 0 {
		t.Fail()
	}
}
