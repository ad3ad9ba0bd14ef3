//go:build unix

package main

import (
	"fmt"
	"syscall"
	"time"
)

// cpuRow is a service on one CPU whose requests only compute, and the share of its peak that it must keep.
type cpuRow struct {
	protocol string
	work     time.Duration
	quota    bool
	target   float64
}

// cpu offers each service twice its capacity: about 8 requests a second, or about 500.
func cpu() error {
	fmt.Println("| twice the CPU's capacity | offered a second | peak a second | good a second | ratio | target | failed liveness probes in a row | met |")
	fmt.Println("| --- | --- | --- | --- | --- | --- | --- | --- |")
	var rows []cpuRow
	for _, protocol := range []string{http1, http2, gRPC} {
		rows = append(rows, cpuRow{protocol, 250 * time.Millisecond, false, .8}, cpuRow{protocol, 4 * time.Millisecond, false, .9})
	}
	for _, row := range append(rows, cpuRow{http1, 25 * time.Millisecond, true, .8}) {
		if name := row.String(); only.MatchString(name) {
			if err := row.run(); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
	}
	return nil
}

func (row cpuRow) String() string {
	if row.quota {
		return fmt.Sprintf("%s, %v a request, a fifth of a CPU", row.protocol, row.work)
	}
	return fmt.Sprintf("%s, %v a request", row.protocol, row.work)
}

func (row cpuRow) run() error {
	s, err := startService("GOMAXPROCS=1", fmt.Sprint("WORK=", row.work))
	if err != nil {
		return err
	}
	defer s.stop()
	if row.quota {
		defer s.throttle()()
	}
	do, hangUp, err := s.client(row.protocol)
	if err != nil {
		return err
	}
	defer hangUp()

	capacity := peak(do, 2)
	stopProbes := probe(s.url+"/health/live", time.Second)
	t := offer(do, phase{capacity / 2, time.Second}, phase{2 * capacity, *length})
	failed := stopProbes()

	good := float64(t.good.Load()) / length.Seconds()
	fmt.Printf("| %s | %.1f | %.1f | %.1f | %.2f | %.1f | %d | %s |\n", row, float64(t.sent.Load())/length.Seconds(), capacity, good, good/capacity,
		row.target, failed, yes(good >= row.target*capacity && failed < 3))
	return nil
}

// throttle freezes the service for 80 ms of each 100, as a quota of a fifth of a CPU does, until stop is called.
func (s *service) throttle() (stop func()) {
	return repeat(100*time.Millisecond, func() {
		_ = s.cmd.Process.Signal(syscall.SIGSTOP) // if it has exited, its requests fail
		time.Sleep(80 * time.Millisecond)
		_ = s.cmd.Process.Signal(syscall.SIGCONT)
	})
}

// background offers light traffic to a service whose CPUs are taken by a job of its own.
func background() error {
	const rate, patience = 160, 5 * time.Second
	fmt.Println("| a job on 32 goroutines, on two CPUs | requests | refused | met |\n| --- | --- | --- | --- |")
	s, err := startService("GOMAXPROCS=2", "WORK=100us")
	if err != nil {
		return err
	}
	defer s.stop()
	transport := newTransport(http1)
	defer transport.CloseIdleConnections()
	time.AfterFunc(time.Second, func() { new(tally).send(get(transport, s.url+"/job"), patience) })
	t := offer(get(transport, s.url+"/work"), phase{rate, time.Second}, phase{rate, jobLength})
	fmt.Printf("| %d a second for %v | %d | %d | %s |\n", rate, jobLength, t.sent.Load(), t.shed.Load(), yes(t.shed.Load() == 0))
	return nil
}
