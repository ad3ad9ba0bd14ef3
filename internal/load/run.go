package load

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"sync"
	"time"
)

// Run is load under way. End it with Wait or Stop.
type Run struct {
	*caller
	deadline time.Time
	stop     context.CancelFunc
	clients  sync.WaitGroup
	idlers   sync.WaitGroup
	shared   []transport

	mu     sync.Mutex
	begun  int
	took   time.Duration // by the latest request that succeeded
	result Result
}

// Start begins to send requests, and returns once the idle clients have made theirs.
// Cancelling ctx ends the run at once, and the requests under way are not counted.
func Start(ctx context.Context, cfg Config) (*Run, error) {
	c, err := newCaller(ctx, cfg)
	if err != nil {
		return nil, err
	}
	cfg = c.cfg
	running, stop := context.WithCancel(ctx)
	r := &Run{
		caller: c, stop: stop, deadline: time.Now().Add(cfg.MaxDuration),
		result: Result{Failures: map[Kind]int{}, Interrupted: map[Kind]int{}},
	}
	r.startIdlers(running)
	r.startStreams(running)
	for i := range cfg.Clients {
		if !cfg.HTTP2 || i%streamsPerConn == 0 {
			departure := Departure{Client: len(r.shared)}
			r.shared = append(r.shared, r.newTransport(r.countUnsent, func() { cfg.OnDeparture(departure) }))
		}
		t, random := r.shared[len(r.shared)-1], rand.New(rand.NewPCG(cfg.Seed, uint64(i)))
		r.clients.Go(func() {
			for more := sleep(running, cfg.Ramp/time.Duration(cfg.Clients)*time.Duration(i)); more; {
				think := cfg.Think + time.Duration(random.Int64N(int64(cfg.Jitter)+1))
				more = r.send(t) && sleep(running, think)
			}
		})
	}
	if cfg.Trickle > 0 {
		r.clients.Go(func() {
			for more := true; more && sleep(running, cfg.Trickle); {
				t := r.newTransport(r.countUnsent, func() {})
				more = r.send(t)
				t.hangUp()
			}
		})
	}
	return r, nil
}

func (r *Run) startIdlers(running context.Context) {
	var answered sync.WaitGroup
	answered.Add(r.cfg.Idle)
	for range r.cfg.Idle {
		r.idlers.Go(func() {
			t := r.newTransport(r.countUnsent, func() {})
			defer t.hangUp()
			r.send(t)
			r.update(func(res *Result) { res.Idle++ })
			answered.Done()
			t.awaitClose(running)
			r.update(func(res *Result) { res.Idle-- })
			<-running.Done() // such a client does not notice the close, so it keeps its own end
		})
	}
	answered.Wait()
}

func (r *Run) countUnsent() { r.update(func(res *Result) { res.Unsent++ }) }

// Unroute takes the server out of rotation, as a router does. No connection is
// opened after it returns. Each client uses the one it has for as long as it
// lasts, and then leaves.
func (r *Run) Unroute() { r.router.Unroute() }

// Wait returns the result once every client but the idle ones has left: after Unroute when the
// server has ended their connections, or else at the run's bounds.
func (r *Run) Wait() Result {
	r.clients.Wait()
	r.stop()
	r.idlers.Wait()
	for _, t := range r.shared {
		t.hangUp()
	}
	return r.Result()
}

// Stop closes the streams, lets the requests under way end, sends no more, and returns the result.
func (r *Run) Stop() Result {
	r.stop()
	return r.Wait()
}

// Result returns the counts so far.
func (r *Run) Result() Result {
	r.mu.Lock()
	defer r.mu.Unlock()
	res := r.result
	res.Failures, res.Interrupted = maps.Clone(res.Failures), maps.Clone(res.Interrupted)
	res.Connections = r.router.Opened()
	return res
}

func (r *Run) update(change func(*Result)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.result)
}

// next numbers a request, if the run's bounds allow one more.
func (r *Run) next() (n int, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.begun == r.cfg.MaxRequests || time.Now().After(r.deadline) {
		r.result.Capped = true
		return 0, false
	}
	r.begun++
	return r.begun, true
}

// send makes and counts one request, and says whether the client goes on.
func (r *Run) send(t transport) bool {
	n, ok := r.next()
	if !ok {
		return false
	}
	began := time.Now()
	f := r.exchange(t, n)
	if f != nil {
		return r.countFailure(f)
	}
	r.update(func(res *Result) { res.OK, res.LastOK, r.took = res.OK+1, time.Now(), time.Since(began) })
	return true
}

// countFailure counts f unless it is the client's cue to leave, and says whether the client goes on.
func (r *Run) countFailure(f *Failure) bool {
	if errors.Is(f, ErrUnrouted) || r.template.Context().Err() != nil {
		return false
	}
	var usual time.Duration
	r.update(func(res *Result) {
		usual = r.took
		res.Failed++
		res.Failures[f.Kind]++
		if f.interrupted && f.Kind != TimedOut {
			res.Interrupted[f.Kind]++
		}
		if res.FirstError == nil {
			res.FirstError = f
		}
	})
	if f.Kind == Refused { // at the usual pace, or the count would be inflated
		return sleep(r.template.Context(), min(max(usual, time.Millisecond), time.Second))
	}
	return true
}

// sleep says whether ctx outlasted d.
func sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
