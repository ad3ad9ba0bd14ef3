//go:build unix

package health_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib" // the "pgx" driver

	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhealth/sqlcheck"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func newPoolCheck(pool *pgxpool.Pool) fxhealth.Check {
	return fxhealth.Check{Name: "postgres", Run: func(ctx context.Context) error {
		if s := pool.Stat(); s.IdleConns() > 0 || s.TotalConns() < s.MaxConns() {
			return pool.Ping(ctx)
		}
		conn, err := pgx.ConnectConfig(ctx, pool.Config().ConnConfig)
		var refusal *pgconn.PgError
		if errors.As(err, &refusal) && refusal.Code == "53300" {
			return nil // too many connections
		}
		if err != nil {
			return err
		}
		defer conn.Close(ctx)
		return conn.Ping(ctx)
	}}
}

func TestThePgxpoolRecipeIsTheDocumentedOne(t *testing.T) {
	recipe := func(path string) string {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return regexp.MustCompile(`(?ms)^func newPoolCheck.*?^}`).FindString(string(text))
	}
	if tested, shown := recipe("database_test.go"), recipe("../../../docs/health.md"); tested == "" || tested != shown {
		t.Errorf("the docs show\n%s\nand the test runs\n%s", shown, tested)
	}
}

const poolSize = 2

// checkedPool is a pool with its check, its own plain ping, and a way to hold one of its connections until the test ends.
type checkedPool struct {
	check, ping func(context.Context) error
	hold        func()
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

var pools = map[string]func(t *testing.T, url string) checkedPool{
	"sql": func(t *testing.T, url string) checkedPool {
		open := func() (*sql.DB, error) { return sql.Open("pgx", url) }
		db := must(open())
		db.SetMaxOpenConns(poolSize)
		t.Cleanup(func() { db.Close() })
		return checkedPool{sqlcheck.Ping(db, open), db.PingContext, func() {
			conn := must(db.Conn(t.Context()))
			t.Cleanup(func() { conn.Close() })
		}}
	},
	"pgxpool": func(t *testing.T, url string) checkedPool {
		pool := must(pgxpool.New(t.Context(), fmt.Sprint(url, "&pool_max_conns=", poolSize)))
		t.Cleanup(pool.Close)
		return checkedPool{newPoolCheck(pool).Run, pool.Ping, func() { t.Cleanup(must(pool.Acquire(t.Context())).Release) }}
	},
}

func TestABusyDatabaseIsNotADeadOne(t *testing.T) {
	server := testkit.StartPostgres(t)
	url := func(user, addr string) string { return "postgres://" + user + "@" + addr + "/postgres?sslmode=disable" }
	within := func(d time.Duration, run func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(t.Context(), d)
		defer cancel()
		return run(ctx)
	}
	admin := must(pgx.Connect(t.Context(), url("app", server.Addr)))
	defer admin.Close(t.Context())

	t.Run("Ping never closes the app's pool", func(t *testing.T) { testSameHandle(t, url("app", server.Addr)) })
	for name, open := range pools {
		t.Run(name, func(t *testing.T) {
			user := name + "_user"
			must(admin.Exec(t.Context(), "CREATE ROLE "+user+" LOGIN"))
			link := startLink(t, server.Addr)
			pool := open(t, url(user, link.Addr().String()))
			passes := func(when string) {
				t.Helper()
				if err := within(testkit.Patience, pool.check); err != nil {
					t.Fatalf("%s: %v", when, err)
				}
			}

			passes("with an empty pool")
			passes("with an idle connection")
			if n := link.accepted.Load(); n != 1 {
				t.Errorf("%d connections were made while the pool had room, want its one", n)
			}

			for range poolSize {
				pool.hold()
			}
			if err := within(50*time.Millisecond, pool.ping); !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("a plain ping through the full pool: %v", err)
			}
			passes("with a full pool")
			testkit.Until(t, "the extra connection is closed", func() bool { return link.open.Load() == poolSize })

			must(admin.Exec(t.Context(), fmt.Sprint("ALTER ROLE ", user, " CONNECTION LIMIT ", poolSize)))
			passes("with a full pool and a full server")

			must(admin.Exec(t.Context(), "ALTER ROLE "+user+" NOLOGIN"))
			if err := within(testkit.Patience, pool.check); err == nil || !strings.Contains(err.Error(), "28000") {
				t.Errorf("with a full pool and a server that refuses the user: %v", err)
			}
			link.silent.Store(true)
			if err := within(100*time.Millisecond, pool.check); err == nil {
				t.Error("it passed with a full pool and a silent server")
			}
			link.Close()
			if err := within(testkit.Patience, pool.check); err == nil {
				t.Error("it passed with a full pool and no server")
			}
		})
	}
}

func testSameHandle(t *testing.T, url string) {
	db := must(sql.Open("pgx", url))
	defer db.Close()
	db.SetMaxOpenConns(1)
	conn := must(db.Conn(t.Context()))
	err := sqlcheck.Ping(db, func() (*sql.DB, error) { return db, nil })(t.Context())
	if err == nil || !strings.Contains(err.Error(), "a new *sql.DB") {
		t.Errorf("the check returned %v", err)
	}
	conn.Close()
	if err := db.PingContext(t.Context()); err != nil {
		t.Error(err)
	}
}

// link forwards connections to a server. While it is silent, new ones get no answer.
type link struct {
	net.Listener
	accepted, open atomic.Int64
	silent         atomic.Bool
}

func startLink(t *testing.T, to string) *link {
	l := &link{Listener: must(net.Listen("tcp", "127.0.0.1:0"))}
	var wg sync.WaitGroup
	t.Cleanup(func() { l.Close(); wg.Wait() })
	wg.Go(func() {
		for {
			client, err := l.Accept()
			if err != nil {
				return
			}
			l.accepted.Add(1)
			l.open.Add(1)
			wg.Go(func() {
				defer l.open.Add(-1)
				defer client.Close()
				if l.silent.Load() {
					_, _ = io.Copy(io.Discard, client)
					return
				}
				server := must(net.Dial("tcp", to))
				defer server.Close()
				wg.Go(func() { _, _ = io.Copy(client, server) })
				_, _ = io.Copy(server, client)
			})
		}
	})
	return l
}
