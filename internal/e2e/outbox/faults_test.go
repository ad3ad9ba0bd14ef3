//go:build unix

package outbox_test

import (
	"context"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// fleet is three processes of testdata/replica, on PostgreSQL and a NATS cluster.
type fleet struct {
	*world
	bin      string
	database *testkit.Daemon
	cluster  natstest.Cluster
	replicas [3]*testkit.Process
}

func TestTheStreamHoldsExactlyTheCommittedEventsThroughFaults(t *testing.T) {
	t.Parallel()
	f := &fleet{bin: testkit.Build(t, "./testdata/replica"), database: testkit.StartPostgres(t), cluster: natstest.StartCluster(t)}
	f.world = &world{T: t, driver: "pgx", source: postgresURL(f.database.Addr, "postgres"), js: natstest.Connect(t, f.cluster.URL())}
	f.db = f.open()
	f.exec(`CREATE TABLE accounts (id int PRIMARY KEY, entries int); INSERT INTO accounts SELECT generate_series(0, 4), 0;
		CREATE TABLE entries (account int, number int, event text)`)
	f.untilTheClusterAnswers(func(ctx context.Context) (err error) {
		f.stream, err = f.js.CreateStream(ctx, jetstream.StreamConfig{Name: "ACCOUNTS", Subjects: []string{"accounts.*"}, Replicas: 3, Duplicates: time.Hour})
		return err
	})
	for i := range f.replicas {
		f.startReplica(i)
	}
	f.exec(`CREATE FUNCTION gate() RETURNS trigger AS $$ BEGIN PERFORM pg_advisory_xact_lock_shared(0); RETURN OLD; END $$ LANGUAGE plpgsql;
		CREATE TRIGGER gate BEFORE DELETE ON fxgrace_outbox FOR EACH ROW EXECUTE FUNCTION gate()`)

	faults := []func(){f.kill, f.rollingStop, f.crashNode, f.kill, f.stopDatabase, f.kill, f.stopCluster}
	if testkit.Soak() {
		faults = append(faults, f.freeze) // it waits 10 s for PostgreSQL to take the lock away
	}
	began := time.Now()
	for i, fault := range faults {
		f.flow()
		t.Logf("fault %d, after %.1f s", i, time.Since(began).Seconds())
		fault()
	}
	f.flow()
	for i := range f.replicas {
		f.stopReplica(i)
	}
	// A stop may leave events to the next start, if the cluster is slow just then.
	testkit.Start(t, f.bin, "NATS_URL="+f.cluster.URL(), "NATS_OPTIONAL_CHECK=true", "DATABASE_URL="+f.source, "ONLY_RELAY=1")
	f.awaitRows("true", 0)
	f.compare()
}

func (f *fleet) untilTheClusterAnswers(call func(context.Context) error) {
	f.Helper()
	testkit.Until(f, "the cluster answers", func() bool {
		ctx, cancel := context.WithTimeout(f.Context(), 2*time.Second)
		defer cancel()
		return call(ctx) == nil
	})
}

// startReplica makes the broker optional, since the cluster may be in an election.
func (f *fleet) startReplica(i int) {
	f.replicas[i] = testkit.Start(f, f.bin, "NATS_URL="+f.cluster.URL(), "NATS_OPTIONAL_CHECK=true", "DRAIN_DELAY=0s",
		fmt.Sprint("DATABASE_URL=", f.source, "&application_name=", i))
	f.replicas[i].Await("started")
}

func (f *fleet) stopReplica(i int) {
	f.replicas[i].Signal(syscall.SIGTERM)
	if code := f.replicas[i].Wait(); code != 0 {
		f.Fatalf("replica %d exited %d", i, code)
	}
}

func (f *fleet) number(query string) (n int) {
	f.Helper()
	if err := f.db.QueryRow(query).Scan(&n); err != nil {
		f.Fatal(err)
	}
	return n
}

// flow waits for some more entries, and until those are published.
func (f *fleet) flow() {
	const entries = "SELECT count(*) FROM entries"
	before := f.number(entries)
	f.awaitAbove("entries are committed", entries, before+10)
	f.awaitPublished()
}

// awaitAbove asks seldom, to leave the CPU to the replicas.
func (f *fleet) awaitAbove(what, query string, floor int) (n int) {
	f.Helper()
	testkit.Until(f, what, func() bool {
		time.Sleep(25 * time.Millisecond)
		n = f.number(query)
		return n > floor
	})
	return n
}

// awaitPublished waits for the events that are in the table now.
func (f *fleet) awaitPublished() {
	f.awaitRows(fmt.Sprint("position <= ", f.number("SELECT coalesce(max(position), 0) FROM fxgrace_outbox")), 0)
}

// freezeInMidBatch stops a replica at the worst moment, and says which: it has a lane's lock,
// and has published events that it has not deleted. The trigger "gate" holds it there.
func (f *fleet) freezeInMidBatch() int {
	gate := must(f.db.Begin())
	defer func() { _ = gate.Rollback() }()
	must(gate.Exec(`SELECT pg_advisory_xact_lock(0)`))
	i := f.awaitAbove("a replica is at the gate", `SELECT coalesce(max(application_name), '-1')::int FROM pg_stat_activity WHERE wait_event = 'advisory'`, -1)
	f.replicas[i].Signal(syscall.SIGSTOP)
	return i
}

func (f *fleet) kill() {
	i := f.freezeInMidBatch()
	f.replicas[i].Signal(syscall.SIGKILL)
	f.replicas[i].Wait()
	f.startReplica(i)
}

// freeze has the others take over, and then lets the replica go on with its stale batch.
func (f *fleet) freeze() {
	i := f.freezeInMidBatch()
	f.awaitPublished()
	f.replicas[i].Signal(syscall.SIGCONT)
}

func (f *fleet) rollingStop() {
	for i := range f.replicas {
		f.stopReplica(i)
		f.startReplica(i)
	}
}

func (f *fleet) crashNode() {
	var leader string
	f.untilTheClusterAnswers(func(ctx context.Context) error {
		info, err := f.stream.Info(ctx)
		if err == nil {
			leader = info.Cluster.Leader
		}
		return err
	})
	node := f.cluster[max(0, slices.IndexFunc(f.cluster, func(s *natstest.Server) bool { return s.Name() == leader }))]
	node.Crash()
	f.flow()
	node.Restart()
	node.AwaitCaughtUp()
}

func (f *fleet) stopDatabase() {
	i := f.freezeInMidBatch()
	f.database.Stop()
	f.replicas[i].Signal(syscall.SIGCONT)
	f.replicas[i].Await("cannot be used")
	f.database.Start()
	f.db = f.open() // the old pool's connections are broken
}

func (f *fleet) stopCluster() {
	for _, node := range f.cluster {
		node.Stop()
	}
	f.awaitAbove("events pile up", "SELECT count(*) FROM fxgrace_outbox", 25)
	for _, node := range f.cluster {
		node.Restart()
	}
}

// compare wants each account's events to be its entries, once each and in their order.
func (f *fleet) compare() {
	committed, published := map[string][]string{}, map[string][]string{}
	rows := must(f.db.Query(`SELECT 'accounts.' || account, event FROM entries ORDER BY number`))
	defer rows.Close()
	for rows.Next() {
		var subject, id string
		if err := rows.Scan(&subject, &id); err != nil {
			f.Fatal(err)
		}
		committed[subject] = append(committed[subject], id)
	}
	var info *jetstream.StreamInfo
	f.untilTheClusterAnswers(func(ctx context.Context) (err error) { info, err = f.stream.Info(ctx); return err })
	for sequence := range info.State.LastSeq {
		var m *jetstream.RawStreamMsg
		f.untilTheClusterAnswers(func(ctx context.Context) (err error) { m, err = f.stream.GetMsg(ctx, sequence+1); return err })
		published[m.Subject] = append(published[m.Subject], m.Header.Get(jetstream.MsgIDHeader))
	}
	f.Logf("%d events in %d subjects", info.State.LastSeq, len(committed))
	for subject, want := range committed {
		if got := published[subject]; !slices.Equal(got, want) {
			same := 0
			for same < min(len(got), len(want)) && got[same] == want[same] {
				same++
			}
			f.Errorf("%s has %d events for %d entries, and from number %d it has %.3s for %.3s", subject, len(got), len(want), same, got[same:], want[same:])
		}
	}
}
