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
	f.db.SetMaxIdleConns(0) // none is left broken by an outage
	f.exec(`CREATE TABLE accounts (id int PRIMARY KEY, entries int); INSERT INTO accounts SELECT generate_series(0, 4), 0;
		CREATE TABLE entries (account int, number int, event text)`)
	f.untilTheClusterAnswers(func(ctx context.Context) (err error) {
		f.stream, err = f.js.CreateStream(ctx, jetstream.StreamConfig{Name: "ACCOUNTS", Subjects: []string{"accounts.*"}, Replicas: 3})
		return err
	})
	for i := range f.replicas {
		f.startReplica(i)
	}

	faults := []func(i int){f.kill, f.rollingStop, f.crashNode, f.kill, f.stopDatabase, f.kill, f.stopCluster}
	if testkit.Soak() {
		faults = slices.Concat(faults, []func(int){f.freeze}, faults)
	}
	for i, fault := range faults {
		f.flow()
		fault(i % 3)
	}
	f.flow()
	for i := range f.replicas {
		f.stopReplica(i)
	}
	// A stop may leave events to the next start, if the cluster is slow just then.
	testkit.Start(t, f.bin, "NATS_URL="+f.cluster.URL(), "DATABASE_URL="+f.source, "ONLY_RELAY=1")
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

func (f *fleet) startReplica(i int) {
	f.replicas[i] = testkit.Start(f, f.bin, "NATS_URL="+f.cluster.URL(), "DRAIN_DELAY=0s", fmt.Sprint("DATABASE_URL=", f.source, "&application_name=replica", i))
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
	testkit.Until(f, "entries are committed", func() bool { return f.number(entries) > before+30 })
	f.awaitRows(fmt.Sprint("position <= ", f.number("SELECT coalesce(max(position), 0) FROM fxgrace_outbox")), 0)
}

// freezeInMidBatch leaves the replica stopped while it has a lane's lock.
func (f *fleet) freezeInMidBatch(i int) {
	hasLock := func() bool {
		return f.number(fmt.Sprintf(`SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
			WHERE locktype = 'advisory' AND state = 'idle in transaction' AND application_name = 'replica%d'`, i)) > 0
	}
	testkit.Until(f, "the replica is caught with a batch", func() bool {
		f.replicas[i].Signal(syscall.SIGCONT)
		time.Sleep(10 * time.Millisecond)
		f.replicas[i].Signal(syscall.SIGSTOP)
		return hasLock()
	})
}

func (f *fleet) kill(i int) {
	f.freezeInMidBatch(i)
	f.replicas[i].Signal(syscall.SIGKILL)
	f.replicas[i].Wait()
	f.startReplica(i)
}

// freeze has the others take over, and then lets the replica go on with its stale batch.
func (f *fleet) freeze(i int) {
	f.freezeInMidBatch(i)
	f.awaitRows(fmt.Sprint("position <= ", f.number("SELECT coalesce(max(position), 0) FROM fxgrace_outbox")), 0)
	f.replicas[i].Signal(syscall.SIGCONT)
}

func (f *fleet) rollingStop(int) {
	for i := range f.replicas {
		f.stopReplica(i)
		f.startReplica(i)
	}
}

func (f *fleet) crashNode(int) {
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

func (f *fleet) stopDatabase(i int) {
	f.freezeInMidBatch(i)
	f.database.Stop()
	f.replicas[i].Signal(syscall.SIGCONT)
	f.replicas[i].Await("cannot be used")
	f.database.Start()
}

func (f *fleet) stopCluster(int) {
	for _, node := range f.cluster {
		node.Stop()
	}
	testkit.Until(f, "events pile up", func() bool { return f.count("true") > 50 })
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
