package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/fxgrace/fxgrace/internal/load"
)

// tick is how often a wait looks at its condition and shows progress.
const tick = 50 * time.Millisecond

// trial is a round under way.
type trial struct {
	config
	svc        *service
	traffic    *load.Run
	departures *departures
	progress   progress
	rotates    bool // see round
}

// runRound starts the service, loads it and stops it. It leaves nothing running.
func runRound(ctx context.Context, cfg config, progress progress) (r round, err error) {
	port, release, err := claimPort(cfg.host, cfg.port)
	if err != nil {
		return r, err
	}
	defer release()
	svc, err := startService(cfg.command, cfg.env(port))
	if err != nil {
		return r, err
	}
	defer func() {
		if output := svc.close(); err != nil {
			err = &serviceError{err, output}
		} else {
			r.output = output
		}
	}()
	t := &trial{config: cfg, svc: svc, departures: newDepartures(), progress: progress}
	addr, err := t.awaitReady(ctx, cfg.host.addrs(port))
	if err != nil {
		return r, err
	}

	svc.tail.forget()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	progress.status("under load")
	t.traffic, err = load.Start(ctx, cfg.traffic(addr, t.departures.add))
	if err != nil {
		return r, err
	}
	defer t.traffic.Wait()
	defer cancel()

	before, err := t.warmUp(ctx)
	if err != nil {
		return r, err
	}
	svc.tail.forget()
	return t.stop(ctx, cfg.client(addr), before), nil
}

// traffic describes the load on the service at addr.
func (c config) traffic(addr string, onDeparture func(load.Departure)) load.Config {
	l := c.client(addr)
	l.GRPC, l.Method, l.Path, l.Header = c.protocol == grpc, c.method, c.path, c.header
	l.Body = func(int) []byte { return []byte(c.body) }
	l.Clients, l.Idle, l.Trickle = c.clients, c.idle, 10*time.Millisecond
	l.Streams, l.StreamPath, l.OnDeparture = c.streams, c.stream, onDeparture
	l.Jitter, l.RoundTrip, l.Ramp, l.Timeout = c.think, c.rtt, c.warmup/2, c.timeout
	// Longer than a round can last, so that the load never ends early.
	l.MaxDuration, l.MaxRequests = c.warmup+c.think+c.grace+4*c.timeout, math.MaxInt32
	return l
}

// pause waits for a moment, and fails if the round cannot go on.
func (t *trial) pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-t.svc.exited:
		return fmt.Errorf("the service ended before any signal (%v); it must stay in the foreground", t.svc.cmd.ProcessState)
	}
}

// warmUp returns the counts at the moment for the signal.
func (t *trial) warmUp(ctx context.Context) (load.Result, error) {
	for end := time.Now().Add(t.warmup); ; {
		err := t.pause(ctx, tick)
		res := t.traffic.Result()
		early, _, _ := t.departures.take()
		t.rotates = t.rotates || early.Connections.Times > 0
		// A stream that has had no event may have had no headers either.
		streaming := res.Streams == t.streams || time.Since(end) > settleTime
		switch first, _ := errors.AsType[*load.Failure](res.FirstError); {
		case err != nil:
			return res, err
		case res.Failed > 0 && first.Stream:
			return res, fmt.Errorf("the stream %s failed before any signal: %w\nCheck -stream and -header, or use fewer -streams", t.stream, first)
		case early.Streams.Times > 0:
			return res, fmt.Errorf("the stream %s ended before any signal: give -stream a response that stays open", t.stream)
		case res.Failed > 0:
			return res, fmt.Errorf("%s %s failed before any signal: %w\nChoose a request that succeeds, with -request, -body and -header, check -protocol and -tls, or use fewer -clients",
				t.method, t.path, res.FirstError)
		case res.Capped:
			return res, fmt.Errorf("the service answered only %d requests: use fewer -clients", res.OK)
		case res.OK-res.Streams >= t.clients+t.idle && streaming && time.Now().After(end):
			return res, nil
		}
		t.progress.status(fmt.Sprintf("under load: %s requests", count(res.OK)))
	}
}

// stop plays the platform's part from the signal on, and records what the service does.
func (t *trial) stop(ctx context.Context, client load.Config, before load.Result) (r round) {
	signalled := time.Now()
	t.svc.signal(syscall.Signal(t.signal))
	since := func(at time.Time) millis { return millis(max(0, at.Sub(signalled))) }

	unroute := time.AfterFunc(t.lag, t.traffic.Unroute)
	defer unroute.Stop()
	var idleAtKill atomic.Int64
	kill := time.AfterFunc(t.grace, func() {
		idleAtKill.Store(int64(t.traffic.Result().Idle))
		t.svc.signal(os.Kill)
	})
	defer kill.Stop()

	probing, stopProbing := context.WithCancel(ctx)
	var probes sync.WaitGroup
	var ready, live history
	probes.Go(func() { ready = t.ready.watch(probing, client) })
	if t.live != "" {
		probes.Go(func() { live = t.live.watch(probing, client) })
	}
	for t.pause(ctx, tick) == nil {
		res := t.traffic.Result()
		t.progress.status(fmt.Sprintf("stopping: %.1fs of %v, %s of %s requests failed",
			time.Since(signalled).Seconds(), t.grace, count(res.Failed), count(res.OK-before.OK+res.Failed)))
	}
	stopProbing()
	probes.Wait()
	if ctx.Err() != nil {
		return r
	}

	t.progress.status("exited: waiting for the clients to leave")
	res := t.traffic.Wait()
	r.tally = tally{Requests: res.OK - before.OK + res.Failed, Failed: res.Failed, Failures: res.Failures, Unsent: res.Unsent - before.Unsent}
	r.interrupted, r.idleAtKill = res.Interrupted, int(idleAtKill.Load())
	if res.LastOK.After(before.LastOK) {
		r.LastAnswer = new(since(res.LastOK))
	}
	if sent, first, last := t.departures.take(); sent != (sentAway{}) {
		r.SentAway, r.FirstSentAway, r.LastSentAway, r.rotates = sent, new(since(first)), new(since(last)), t.rotates
	}
	if ready.counts(ready.noSince) {
		r.NotReady = new(since(ready.noSince))
	}
	// A hung probe may be the only one, so the other's evidence of an open listener counts too.
	if ready.counts(live.firstDown) || live.counts(live.firstDown) {
		r.NotLive = new(since(live.firstDown))
	}
	r.Unrouted, r.Exited = millis(t.lag), since(t.svc.exitedAt)
	r.lastOpen, r.ListenerClosed = since(ready.lastOpen), min(since(ready.closed), r.Exited)
	r.ExitCode, r.signalled = t.svc.exit()
	r.Killed = r.Exited >= millis(t.grace)
	return r
}
