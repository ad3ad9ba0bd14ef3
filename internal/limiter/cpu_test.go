package limiter

import (
	"runtime"
	"sync"
	"testing"
	"time"
)

// processor is one CPU with a run queue. A request meets the limiter only when its turn comes.
type processor struct {
	*world
	work       float64 // of an admitted request
	reply      float64 // of writing its answer, which on HTTP/2 takes another turn
	background int     // other runnable goroutines, which are not simulated
	queue      []func() (took float64)
	busy       bool

	// On one HTTP/2 connection, requests stay unread until its reader's turn comes.
	multiplexed bool
	unread      []func() (took float64)
}

// client scores a stream of requests to a processor.
type client struct {
	route            *Route
	sent, good, shed int
	longestWait      float64
}

func newProcessor(work float64) *processor {
	p := &processor{world: newWorld(*firstSeed, 1), work: work}
	p.limiters[0].cpu.read = func() (float64, float64) { return float64(len(p.queue) + p.background), 1 }
	return p
}

func (p *processor) client(critical bool) *client { return &client{route: p.route(critical)[0]} }

func (p *processor) send(c *client, answered func()) {
	const refusalCost = 20e-6
	start := p.now
	c.sent++
	p.arrive(func() float64 {
		c.longestWait = max(c.longestWait, p.now-start)
		ticket, ok := c.route.Admit()
		if !ok {
			c.shed++
			p.after(refusalCost, answered)
			return refusalCost
		}
		p.after(p.work, func() {
			c.route.Done(ticket, Answered)
			p.write(func() {
				if p.now-start < p.patience {
					c.good++
				}
				answered()
			})
		})
		return p.work
	})
}

func (p *processor) write(written func()) {
	if p.reply == 0 {
		written()
		return
	}
	p.queue = append(p.queue, func() float64 { p.after(p.reply, written); return p.reply })
	if !p.busy {
		p.next()
	}
}

func (p *processor) arrive(request func() float64) {
	if !p.multiplexed {
		p.queue = append(p.queue, request)
	} else if p.unread = append(p.unread, request); len(p.unread) == 1 {
		p.queue = append(p.queue, func() float64 {
			p.queue, p.unread = append(p.queue, p.unread...), nil
			return 0
		})
	}
	if !p.busy {
		p.next()
	}
}

func (p *processor) next() {
	if p.busy = len(p.queue) > 0; p.busy {
		run := p.queue[0]
		p.queue = p.queue[1:]
		p.after(run(), p.next)
	}
}

// offer schedules Poisson arrivals for a time.
func (p *processor) offer(c *client, rate, from, to float64) {
	for at := from; at < to; at += p.ExpFloat64() / rate {
		p.after(at, func() { p.send(c, func() {}) })
	}
}

// loop starts clients that each wait for their last answer.
func (p *processor) loop(c *client, clients int, until float64) {
	var again func()
	again = func() {
		if p.now < until {
			p.send(c, again)
		}
	}
	for range clients {
		p.after(0, again)
	}
}

func TestCPUWithTimeToSpareShedsNothing(t *testing.T) {
	for name, load := range map[string]func(*processor, *client){
		"steady at 90%":      func(p *processor, c *client) { p.offer(c, 450, 0, 30) },
		"saturated by a few": func(p *processor, c *client) { p.loop(c, 128, 10) },
		"a burst":            func(p *processor, c *client) { p.offer(c, 100, 0, 5); p.offer(c, 1e6, 1, 1.0003) },
		"a long burst":       func(p *processor, c *client) { p.offer(c, 1e6, 1, 1.001) },
		"a burst every second": func(p *processor, c *client) {
			for second := range 20 {
				p.offer(c, 1e6, float64(second), float64(second)+.0003)
			}
		},
		"a burst every second, with answers to write": func(p *processor, c *client) {
			p.work, p.reply = .0015, .001
			for second := range 20 {
				p.offer(c, 1e6, float64(second), float64(second)+.0003)
			}
		},
		"quiet beside background work":        func(p *processor, c *client) { p.background = 100; p.offer(c, 3, 0, 60) },
		"fairly quiet beside background work": func(p *processor, c *client) { p.background = 100; p.offer(c, 12, 0, 60) },
	} {
		t.Run(name, func(t *testing.T) {
			for _, multiplexed := range []bool{false, true} {
				p := newProcessor(.002)
				p.multiplexed = multiplexed
				c := p.client(false)
				load(p, c)
				if p.run(); c.shed > 0 || len(p.events) > 0 {
					t.Errorf("multiplexed %v: shed %d of %d, with the events %v", multiplexed, c.shed, c.sent, p.events)
				}
			}
		})
	}
}

func TestCPUShortageKeepsCapacity(t *testing.T) {
	for _, s := range []struct {
		name       string
		work, load float64
		critical   bool
	}{
		{"2x", .002, 2, false}, {"10x", .002, 10, false}, {"1.2x", .002, 1.2, false},
		{"slow requests", .02, 2, false}, {"all critical", .002, 2, true},
	} {
		t.Run(s.name, func(t *testing.T) {
			p := newProcessor(s.work)
			c, l := p.client(s.critical), p.limiters[0]
			p.offer(c, s.load/s.work, 0, 10)
			p.offer(c, .5/s.work, 10, 17)
			var during bool
			p.after(9, func() { during = l.ShortOfCPU() })
			p.run()
			if possible := 13.5 / s.work; float64(c.good) < .9*possible || c.longestWait > 1 {
				t.Errorf("%d good of a possible %.0f, and the longest wait was %.2f s", c.good, possible, c.longestWait)
			}
			if !during || l.ShortOfCPU() {
				t.Errorf("ShortOfCPU was %v during the shortage and %v after it", during, l.ShortOfCPU())
			}
			wantEngagedThenLifted(t, p.events, "")
		})
	}
}

func TestCPUShortageIsFoundThoughRequestsAreReadInBatches(t *testing.T) {
	for load, longestWait := range map[float64]float64{1.5: 1, 2: 1, 3: 1.5} {
		for i := range 10 { // the batches fall differently among the checks
			p := newProcessor(.002)
			p.multiplexed = true
			c, from := p.client(false), 1+float64(i)/50
			p.offer(c, 250, 0, from)
			p.offer(c, load*500, from, from+10)
			if p.run(); c.good < 250+4500 || c.longestWait > longestWait {
				t.Errorf("at %vx from %.2f s: %d good of a possible 5250, and the longest wait was %.2f s", load, from, c.good, c.longestWait)
			}
		}
	}
}

func TestCPUShortageSparesCriticalRequests(t *testing.T) {
	p := newProcessor(.002)
	critical, ordinary := p.client(true), p.client(false)
	p.offer(critical, 300, 0, 30)
	p.offer(ordinary, 700, 0, 30)
	if p.run(); critical.shed > critical.sent*3/100 || ordinary.shed < ordinary.sent/2 {
		t.Errorf("shed %d of %d critical requests, and %d of %d others", critical.shed, critical.sent, ordinary.shed, ordinary.sent)
	}
}

func TestCPUQueueThatStandsIsCut(t *testing.T) {
	p := newProcessor(.002)
	c := p.client(false)
	p.loop(c, 600, 3)
	if p.run(); c.shed == 0 {
		t.Error("nothing was shed, though every request waited over a second")
	}
}

// The requests move in a wave: all are admitted, and then all are answered.
func TestCPUQueueThatStandsIsCutThoughAdmissionsPause(t *testing.T) {
	for name, others := range map[string]float64{"none comes in a pause": 0, "a few come": 10} {
		t.Run(name, func(t *testing.T) {
			p := newProcessor(.001)
			p.reply = .0005
			c := p.client(false)
			p.loop(c, 1000, 8)
			for i := range int(8 * others) {
				p.after(float64(i)/others, func() {
					if ticket, ok := c.route.Admit(); ok {
						c.route.Done(ticket, Answered)
					}
				})
			}
			if p.run(); c.shed == 0 {
				t.Errorf("nothing was shed, with waits of up to %.1f s", c.longestWait)
			}
		})
	}
}

func TestBackgroundWorkStopsCounting(t *testing.T) {
	p := newProcessor(.002)
	p.background = 200
	early, later := p.client(false), p.client(false)
	p.offer(early, 100, 0, 4)
	p.offer(later, 100, 4, 30)
	if p.run(); early.shed > 80 || later.shed > 0 {
		t.Errorf("shed %d requests at first, and %d later", early.shed, later.shed)
	}
}

func TestBackgroundWorkStopsCountingThoughRequestsComeInClumps(t *testing.T) {
	p := newProcessor(.002)
	p.background = 100
	early, later := p.client(false), p.client(false)
	for second := range 20 {
		for i := range 30 { // evenly, 200 a second, so that 130 refusals are futileAfter on any seed
			p.after(float64(second)+float64(i)/200, func() { p.send(early, func() {}) })
		}
	}
	for second := 20.0; second < 60; second++ {
		p.offer(later, 200, second, second+.15)
	}
	if p.run(); early.shed == 0 || early.shed > 130 || later.shed > 0 {
		t.Errorf("shed %d requests at first, and %d later", early.shed, later.shed)
	}
}

func TestFloodIsNotTakenForBackgroundWork(t *testing.T) {
	p := newProcessor(.002)
	flood, after := p.client(false), p.client(false)
	p.offer(flood, 60_000, 0, 2)
	p.offer(flood, 1000, 2, 15)
	p.offer(after, 1000, 15, 20)
	if p.run(); after.good < 2250 {
		t.Errorf("%d good of a possible 2500, with waits of up to %.1f s", after.good, after.longestWait)
	}
}

func TestLiftingIsReportedThoughTheCPUIsShortAgain(t *testing.T) {
	const now = time.Hour
	g := cpuGuard{
		read:      func() (float64, float64) { return 1000, 1 },
		after:     func(time.Duration, func()) {},
		refusedAt: now - calmPeriod - 1, sampledAt: now - sampleEvery, checkedAt: now - checkEvery, admitted: 100, long: longChecks,
	}
	g.short.Store(true)
	for _, engaged := range []bool{false, true} {
		if _, event := g.admit(now, false, 1); event == nil || event.Engaged != engaged {
			t.Fatalf("the event was %+v, want one with Engaged %v", event, engaged)
		}
	}
}

// Admit reads the clock before it takes the lock, so under load times reach the guard out of order.
func TestCPURefusalsGoOnThoughTimesComeOutOfOrder(t *testing.T) {
	const began, waited = time.Hour, 2 * checkEvery
	g := cpuGuard{
		read:      func() (float64, float64) { return 1000, 1 },
		after:     func(time.Duration, func()) {},
		refusedAt: began, sampledAt: began, checkedAt: began, roomAt: began - ordinaryAfter,
	}
	g.short.Store(true)
	for now := began; now < began+futileAfter/2; now += time.Millisecond {
		for _, read := range []time.Duration{now, now - waited} {
			if ok, _ := g.admit(read, false, 1); ok {
				t.Fatalf("a request was admitted after %v, though the queue stood", now-began)
			}
		}
	}
}

func TestRunQueueCountsWaitingGoroutines(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	stop := make(chan struct{})
	var wg sync.WaitGroup
	for range 50 {
		wg.Go(func() {
			for {
				select {
				case <-stop:
					return
				default:
					runtime.Gosched()
				}
			}
		})
	}
	runnable, cpus := runQueue()()
	close(stop)
	wg.Wait()
	if runnable < 50 || cpus != 1 {
		t.Errorf("%v runnable on %v CPUs, want at least 50 on 1", runnable, cpus)
	}
}
