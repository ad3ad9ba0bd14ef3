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

// postgres overloads a service whose requests each hold a connection of its pool for 20 ms.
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

	fmt.Println("| three times the pool's capacity | peak a second | good a second | ratio | exit code after SIGTERM | met |")
	fmt.Println("| --- | --- | --- | --- | --- | --- |")
	for _, protocol := range []string{http1, http2} {
		s, err := startService(fmt.Sprintf("DATABASE_URL=host=%s user=app dbname=postgres pool_max_conns=%d", dir, poolSize))
		if err != nil {
			return err
		}
		do := get(newTransport(protocol), s.url+"/work")
		capacity := peak(do, 2*poolSize)
		t := offer(do, phase{.7 * capacity, 2 * time.Second}, phase{3 * capacity, *length})

		var wg sync.WaitGroup
		wg.Go(func() { offer(do, phase{}, phase{3 * capacity, 2 * time.Second}) })
		time.Sleep(time.Second)
		code := s.stop()
		wg.Wait()

		good := float64(t.good.Load()) / length.Seconds()
		fmt.Printf("| %s | %.0f | %.0f | %.2f | %d | %s |\n", protocol, capacity, good, good/capacity, code, yes(good >= .9*capacity && code == 0))
	}
	return nil
}
