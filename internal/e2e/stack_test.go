//go:build unix

package e2e

import (
	"errors"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// stack is the example's surroundings in production: PostgreSQL, Redis and three NATS nodes.
type stack struct {
	bin, databaseURL, redisCLI string
	db, cache                  *testkit.Daemon
	stream                     jetstream.Stream
	env                        []string
}

func testRealStack(t *testing.T, bin string) {
	redis := testkit.Program(t, "redis-server", "")
	s := &stack{bin: bin, db: testkit.StartPostgres(t), cache: startRedis(t, redis), redisCLI: filepath.Join(filepath.Dir(redis), "redis-cli")}
	cluster := natstest.StartCluster(t)
	js := natstest.Connect(t, cluster.URL())
	var err error
	// The leader places nothing on a server until it has that server's first statistics.
	testkit.Until(t, "the cluster can place the stream", func() bool {
		const noSuitablePeers = 10005
		s.stream, err = js.CreateStream(t.Context(),
			jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.placed"}, Retention: jetstream.WorkQueuePolicy, Replicas: 3})
		return !errors.Is(err, &jetstream.APIError{ErrorCode: noSuitablePeers})
	})
	if err != nil {
		t.Fatal(err)
	}
	s.databaseURL = "postgres://app@" + s.db.Addr + "/postgres?sslmode=disable"
	s.env = []string{
		"NATS_URL=" + cluster.URL(), "DATABASE_URL=" + s.databaseURL, "REDIS_URL=redis://" + s.cache.Addr,
		"DRAIN_DELAY=700ms", "HTTP_QUIET_PERIOD=500ms", "HTTP_IDLE_GRACE=1s", "HEALTH_INTERVAL=200ms",
	}

	t.Run("behind HAProxy", s.rollBehindHAProxy)
	t.Run("behind nginx", func(t *testing.T) { s.rollBehindNginx(t, steady) })
	t.Run("behind nginx at low traffic", func(t *testing.T) { s.rollBehindNginx(t, sparse) })
	t.Run("retention", s.deleteOldOrders)
	t.Run("outages", s.surviveOutages)
}

// startReplicas starts two. stop checks that both exit cleanly.
func (s *stack) startReplicas(t *testing.T, env ...string) (replicas []*replica, stop func()) {
	for range 2 {
		replicas = append(replicas, startReplica(t, s.bin, slices.Concat(s.env, env)...))
	}
	return replicas, func() {
		t.Helper()
		for _, r := range replicas {
			r.Signal(syscall.SIGINT)
			r.exitsCleanly()
		}
	}
}

// awaitEmptyStream fails for an unacked message, which stays in a work queue to be repeated.
func (s *stack) awaitEmptyStream(t *testing.T) {
	t.Helper()
	testkit.Until(t, "the stream is empty", func() bool {
		info, err := s.stream.Info(t.Context())
		return err == nil && info.State.Msgs == 0
	})
}

func (s *stack) rollBehindHAProxy(t *testing.T) {
	haproxy := testkit.Program(t, "haproxy", "/usr/sbin/haproxy")
	replicas, stop := s.startReplicas(t)
	front, awaitRouted := startHAProxy(t, haproxy, replicas)
	traffic := placeOrders(t, front, steady)
	traffic.flow(50)
	for i := range 20 {
		r := replicas[i%2]
		r.Signal(syscall.SIGTERM)
		r.exitsCleanly()
		awaitRouted(i%2, "DOWN")
		r.start()
		awaitRouted(i%2, "UP")
	}
	traffic.allStoredOnce(front)
	s.awaitEmptyStream(t)
	stop()
}

// rollBehindNginx has no health checks to wait for: nginx learns of a stop from a refused connection.
func (s *stack) rollBehindNginx(t *testing.T, p pace) {
	nginx := testkit.Program(t, "nginx", "/usr/sbin/nginx")
	replicas, stop := s.startReplicas(t, "HTTP_QUIET_PERIOD=0s")
	front := startNginx(t, nginx, replicas)
	traffic := placeOrders(t, front, p)
	restarts := 3
	if testkit.Soak() {
		restarts = 8
	}
	for i := range restarts {
		r := replicas[i%2]
		r.Signal(syscall.SIGTERM)
		r.exitsCleanly()
		traffic.flow(2) // one of them finds the port closed
		r.start()
	}
	traffic.allStoredOnce(front)
	s.awaitEmptyStream(t)
	stop()
}

// placeAndFind returns the path of a new order, once it is stored.
func placeAndFind(t *testing.T, r *replica) string {
	t.Helper()
	path := place(t, r)
	testkit.Until(t, "the order is stored", func() bool { return strings.HasPrefix(get(r.api+path), "200") })
	return path
}

func place(t *testing.T, r *replica) (path string) {
	t.Helper()
	answer := post(r.api+"/orders", `{"item":"tea","quantity":1}`)
	rest, accepted := strings.CutPrefix(answer, `202 {"id":"`)
	if !accepted {
		t.Fatal(answer)
	}
	id, _, _ := strings.Cut(rest, `"`)
	return "/orders/" + id
}

func (s *stack) deleteOldOrders(t *testing.T) {
	replicas, stop := s.startReplicas(t, "REDIS_URL=")
	old, recent := placeAndFind(t, replicas[0]), placeAndFind(t, replicas[0])
	stop()
	db, err := pgx.Connect(t.Context(), s.databaseURL)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close(t.Context())
	if _, err := db.Exec(t.Context(), `UPDATE order_times SET stored_unix = stored_unix - 31*86400 WHERE id = $1`, filepath.Base(old)); err != nil {
		t.Fatal(err)
	}

	replicas, stop = s.startReplicas(t, "REDIS_URL=", "RETENTION_DAYS=30")
	testkit.Until(t, "the old order is gone", func() bool { return strings.HasPrefix(get(replicas[0].api+old), "404") })
	if got := get(replicas[0].api + recent); !strings.HasPrefix(got, "200") {
		t.Errorf("the recent order: %s", got)
	}
	stop()
}

func (s *stack) surviveOutages(t *testing.T) {
	// With one attempt, any failure that counts makes a dead letter.
	replicas, stop := s.startReplicas(t, "QUEUE_MAX_ATTEMPTS=1")

	// Only the cache can supply this order while the database is away.
	cached := placeAndFind(t, replicas[0])
	testkit.Until(t, "the order is in Redis", func() bool {
		get(replicas[0].api + cached)
		out, _ := exec.Command(s.redisCLI, "-u", "redis://"+s.cache.Addr, "EXISTS", "order:"+filepath.Base(cached)).Output()
		return strings.TrimSpace(string(out)) == "1"
	})
	s.db.Stop()
	var waiting []string
	for _, r := range replicas {
		waiting = append(waiting, place(t, r)) // before the check has noticed
	}
	for _, r := range replicas {
		r.awaitReadiness(`503 {"status":"not_ready","checks":{"database":{"status":"down"}`)
		if live := get(r.admin + "/health/live"); !strings.HasPrefix(live, "200") {
			t.Errorf("liveness without the database: %s", live)
		}
		testkit.Until(t, "the cache answers", func() bool { return strings.HasPrefix(get(r.api+cached), "200") })
		r.awaitAdmin("/queue/consumers", `"state":"paused"`)
		waiting = append(waiting, place(t, r))
	}

	s.db.Start()
	s.cache.Stop()
	for _, r := range replicas {
		r.awaitReadiness(`200 {"status":"ready","checks":{"database":{"status":"up"},"nats":{"status":"up"},"redis":{"status":"down","optional":true}}`)
		if got := get(r.api + cached); !strings.HasPrefix(got, "200") {
			t.Errorf("an order without the cache: %s", got)
		}
	}
	s.awaitEmptyStream(t)
	for _, path := range waiting {
		if got := get(replicas[0].api + path); !strings.HasSuffix(got, `"deliveries":1}`) {
			t.Errorf("an order placed during the outage: %s", got)
		}
	}
	stop()
}
