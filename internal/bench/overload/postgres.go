//go:build unix

package main

import (
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/fxgrace/fxgrace/internal/bench/pgserver"
)

const poolSize = 10

// postgres overloads one endpoint of a mounted chi router, whose requests each hold a
// connection of the pool for 20 ms. Another endpoint has no need of the database.
func postgres() error {
	dir, err := os.MkdirTemp("", "postgres")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	stop, err := pgserver.Start(dir, "-F")
	if err != nil {
		return err
	}
	defer stop()

	fmt.Println("| three times the pool's capacity | peak a second | good a second | ratio | the other endpoint keeps | failed ready probes in a row | exit code after SIGTERM | met |")
	fmt.Println("| --- | --- | --- | --- | --- | --- | --- | --- |")
	for _, row := range []struct{ pool, protocol string }{{sqlPool, http1}, {pgxPool, http2}} {
		name := row.pool + ", " + row.protocol
		if !only.MatchString(name) {
			continue
		}
		s, err := startService("POOL="+row.pool, fmt.Sprintf("DATABASE_URL=host=%s user=app dbname=postgres", dir))
		if err != nil {
			return err
		}
		reports, orders := get(newTransport(row.protocol), s.url+"/reports/{id}"), get(newTransport(row.protocol), s.url+"/orders/{id}")
		capacity := peak(reports, 2*poolSize)

		const warmUp, healthyRate = 2 * time.Second, 100
		var wg sync.WaitGroup
		var healthy *tally
		wg.Go(func() { healthy = offer(orders, phase{healthyRate, warmUp}, phase{healthyRate, *length}) })
		stopProbes := probe(s.url+"/health/ready", 200*time.Millisecond)
		t := offer(reports, phase{.7 * capacity, warmUp}, phase{3 * capacity, *length})
		unready := stopProbes()
		wg.Wait()

		wg.Go(func() { offer(reports, phase{}, phase{3 * capacity, 2 * time.Second}) })
		time.Sleep(time.Second)
		code := s.stop()
		wg.Wait()

		good, kept := float64(t.good.Load())/length.Seconds(), float64(healthy.good.Load())/float64(healthy.sent.Load())
		fmt.Printf("| %s | %.0f | %.0f | %.2f | %.3f | %d | %d | %s |\n", name, capacity, good, good/capacity, kept, unready, code,
			yes(good >= .9*capacity && kept >= .995 && unready == 0 && code == 0))
	}
	return nil
}
