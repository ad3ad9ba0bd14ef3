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
	work  float64 // of an admitted request
	reply float64 // of writing its answer, which on HTTP/2 takes another turn
	wait  float64 // of an admitted request for a dependency, before its work
	queue []func() (took float64)
	busy  bool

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
	p.limiters[0].cpu = newCPUGuard(p, 0)
	return p
}

func (p *processor) runQueue() (runnable, cpus float64) { return float64(len(p.queue)), 1 }

func (p *processor) takeTurn(then func(time.Duration)) {
	p.after(sampleEvery.Seconds(), func() { p.enqueue(func() float64 { then(p.limiters[0].now()); return 0 }) })
}

func (p *processor) enqueue(run func() (took float64)) {
	if p.queue = append(p.queue, run); !p.busy {
		p.next()
	}
}

// timeSlice is how long Go lets a goroutine run while others wait.
const timeSlice = .01

// compute works for a time, beginning with this turn, and returns how long the turn takes.
func (p *processor) compute(work float64, then func()) float64 {
	if work <= timeSlice {
		p.after(work, then)
		return work
	}
	p.after(timeSlice*.999, func() { p.enqueue(func() float64 { return p.compute(work-timeSlice, then) }) })
	return timeSlice
}

// background keeps n goroutines busy between two times.
func (p *processor) background(n int, from, to float64) {
	var turn func() float64
	turn = func() float64 {
		if p.now < to {
			p.after(timeSlice*.999, func() { p.enqueue(turn) })
		}
		return timeSlice
	}
	for range n {
		p.after(from, func() { p.enqueue(turn) })
	}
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
		done := func() {
			ticket.Done(Answered)
			p.write(func() {
				if p.now-start < p.patience {
					c.good++
				}
				answered()
			})
		}
		if p.wait == 0 {
			return p.compute(p.work, done)
		}
		p.after(p.wait, func() { p.enqueue(func() float64 { return p.compute(p.work, done) }) })
		return 0
	})
}

func (p *processor) write(written func()) {
	if p.reply == 0 {
		written()
		return
	}
	p.enqueue(func() float64 { return p.compute(p.reply, written) })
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
		"steady at 90%":                func(p *processor, c *client) { p.offer(c, 450, 0, 30) },
		"saturated by a few":           func(p *processor, c *client) { p.loop(c, 128, 10) },
		"a burst":                      func(p *processor, c *client) { p.offer(c, 100, 0, 5); p.offer(c, 1e6, 1, 1.0003) },
		"a long burst":                 func(p *processor, c *client) { p.offer(c, 1e6, 1, 1.001) },
		"saturated by many":            func(p *processor, c *client) { p.loop(c, 1000, 10) },
		"slow requests at 40%":         func(p *processor, c *client) { p.work = .25; p.offer(c, 1.6, 0, 60) },
		"a job beside a quiet service": func(p *processor, c *client) { p.background(100, 2, 50); p.offer(c, 3, 0, 60) },
		"a job beside light traffic":   func(p *processor, c *client) { p.work = .0001; p.background(32, 2, 12); p.offer(c, 160, 0, 15) },
		"a job that makes quick requests late": func(p *processor, c *client) {
			p.work = .0001
			p.background(150, 2, 22)
			p.offer(c, 160, 0, 25)
		},
		"a job beside requests that wait for a dependency": func(p *processor, c *client) {
			p.work, p.wait = .0001, .2
			p.background(16, 2, 32)
			p.offer(c, 160, 0, 35)
		},
		"a job that holds such requests up for most of a second": func(p *processor, c *client) {
			p.work, p.wait = .0001, .005
			p.background(40, 2, 32)
			p.offer(c, 160, 0, 35)
		},
		"jobs that come and go": func(p *processor, c *client) {
			p.work, p.wait = .0001, .2
			for i := range 15 {
				p.background(1, 2+float64(i)/2, 20+float64(i))
			}
			p.offer(c, 5, 0, 40)
		},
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
			if possible := 13.5 / s.work; float64(c.good) < .9*possible || c.longestWait > 1.5 {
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
	for _, s := range []struct {
		load, longestWait float64
		good              int
	}{{1.5, 1.5, 4750}, {2, 1.7, 4600}, {3, 2.6, 4000}} {
		load := s.load
		for i := range 3 { // the batches fall differently among the samples
			p := newProcessor(.002)
			p.multiplexed = true
			c, from := p.client(false), 1+float64(i)/50
			p.offer(c, 250, 0, from)
			p.offer(c, load*500, from, from+10)
			if p.run(); c.good < s.good || c.longestWait > s.longestWait {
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

func TestCPUShortageIsFoundAtALowRate(t *testing.T) {
	for _, s := range []struct{ capacity, load, share float64 }{{4, 2, .8}, {8, 2, .8}, {16, 2, .8}, {40, 2, .8}, {16, 5, .8}, {16, 8, .8}, {50, 5, .8}} {
		capacity := s.capacity
		p := newProcessor(1 / capacity)
		c := p.client(false)
		p.offer(c, s.load*capacity, 0, 60)
		var found bool
		p.after(8, func() { found = len(p.events) > 0 })
		if p.run(); !found || float64(c.good) < s.share*60*capacity || c.longestWait > 2 {
			t.Errorf("%+v: found within 8 s %v, %d good of a possible %v, and the longest wait was %.2f s", s, found, c.good, 60*capacity, c.longestWait)
		}
	}
}

// The clients are many, and never more: the queue jumps and stands.
func TestAHopelessQueueIsCutThoughItDoesNotGrow(t *testing.T) {
	p := newProcessor(.002)
	p.multiplexed = true
	c := p.client(false)
	p.loop(c, 2500, 12)
	if p.run(); c.shed == 0 {
		t.Errorf("nothing was shed, with waits of up to %.1f s", c.longestWait)
	}
}

func TestAFreezeIsNeitherAShortageNorBackgroundWork(t *testing.T) {
	freeze := func(p *processor, at float64) {
		p.after(at, func() { p.queue = append([]func() float64{func() float64 { return 1 }}, p.queue...) })
	}
	p := newProcessor(.002)
	c := p.client(false)
	p.loop(c, 64, 10)
	freeze(p, 3)
	freeze(p, 7)
	if p.run(); c.shed > 0 {
		t.Errorf("shed %d requests of a few clients", c.shed)
	}

	p = newProcessor(.002)
	later := p.client(false)
	p.offer(p.client(false), 1000, 0, 7)
	p.offer(later, 1000, 7, 10)
	freeze(p, 5)
	if p.run(); later.longestWait > .5 {
		t.Errorf("after a freeze during a shortage, requests waited up to %.1f s", later.longestWait)
	}
}

func TestBackgroundWorkStopsCounting(t *testing.T) {
	p := newProcessor(.002)
	surge, later := p.client(false), p.client(false)
	p.offer(surge, 1000, 0, 4)
	p.background(40, 4, 25)
	p.offer(surge, 50, 4, 6)
	p.offer(later, 50, 6, 25)
	if p.run(); surge.shed == 0 || later.shed > 0 {
		t.Errorf("shed %d requests in the surge, and %d beside the job that followed it", surge.shed, later.shed)
	}
}

func TestFloodIsNotTakenForBackgroundWork(t *testing.T) {
	p := newProcessor(.002)
	flood, after := p.client(false), p.client(false)
	p.offer(flood, 60_000, 0, 3)
	p.offer(flood, 1000, 3, 20)
	p.offer(after, 1000, 20, 25)
	if p.run(); after.good < 2250 {
		t.Errorf("%d good of a possible 2500, with waits of up to %.1f s", after.good, after.longestWait)
	}
}

func TestAProcessHasOneCPUGuard(t *testing.T) {
	if a, b := New(nil), New(nil); a.cpu != b.cpu {
		t.Error("two limiters have a guard each")
	}
}

// spin keeps n goroutines runnable until the test ends.
func spin(t *testing.T, n int) {
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	for range n {
		wg.Go(func() {
			for ctx := t.Context(); ctx.Err() == nil; {
				runtime.Gosched()
			}
		})
	}
}

func TestOnlyALimiterThatIgnoresTheCPUIsSparedAnothersBacklog(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	now := clock()
	guard := newCPUGuard(newGoScheduler(), now) // in place of the process's, which later tests use
	newLimiter := func() *Limiter {
		l := New(func(Event) {})
		l.now, l.cpu = func() time.Duration { return now }, guard
		return l
	}
	swamped, spared := newLimiter().Route("/", false), newLimiter()
	spared.IgnoreCPU()
	for range 400 {
		spin(t, 2)
		swamped.Admit()
		now += sampleEvery
		_, admitted := newLimiter().Route("/", false).Admit()
		if _, ok := spared.Route("/", false).Admit(); !ok {
			t.Fatal("a server under test had its request refused")
		}
		if !admitted {
			return
		}
	}
	t.Error("the backlog got no request refused")
}

func TestRunQueueCountsWaitingGoroutines(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	spin(t, 50)
	if runnable, cpus := newGoScheduler().runQueue(); runnable < 50 || cpus != 1 {
		t.Errorf("%v runnable on %v CPUs, want at least 50 on 1", runnable, cpus)
	}
}
