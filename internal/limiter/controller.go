package limiter

import "time"

const (
	// The limit is headroom times what the backend can work on at once, plus slack. The
	// short queue that this allows keeps the backend busy when requests come unevenly.
	headroom, slack = 1.5, 3
	// A critical route allows a longer queue, so that others on its backend back off first.
	criticalFactor = 2

	dipShare = 0.6 // of what the backend can work on: low enough to empty its queue despite noise
	minLimit = 2   // so that one slow request cannot hold up a measurement
	// The first requests to finish in a dip are the quickest, so it measures after this many latencies.
	dipSettling = 1.5

	// Dips come at multiples of a period by the wall clock, so that routes and replicas
	// that share a backend dip together and do not measure each other's queues.
	// A dip takes a few latencies, so the period of a slow route doubles until it is many.
	minDipPeriod, maxDipPeriod = 8 * time.Second, 32 * time.Second
	dipPeriodLatencies         = 120

	// A limit that is full should turn over many times in this period. If it does not
	// do so twice, the requests in flight are stuck, and review deals with them.
	reviewAfter, reviewLatencies, minTurnover = time.Second, 4, 2
	// A queue drains at the backend's full rate, so a backlog that drains at under this share of it is stuck too.
	minDrainShare = 0.25
)

// controller sets the limit of an overloaded route. It needs the backend's unloaded
// latency, which a queue hides, so now and then the limit dips until the queue is gone.
// It begins with a dip. Between dips it holds the limit, and raises it while latency
// shows that the backend has room.
type controller struct {
	critical  bool
	limit     float64
	capacity  pace // the throughput at the limit, and the unloaded latency
	window    window
	refusedAt time.Duration

	dip       *dip          // nil while holding
	drainedAt time.Duration // when the backlog fell to the last dip's limit; zero until it has
	nextDip   time.Duration

	reviewedAt time.Duration // or when the limit last turned over
	ended      float64       // since then
	stalls     int           // reviews in a row
	losing     bool          // the last request to end was lost
	stuck      float64       // requests from before stuckAt, which do not count against the limit
	stuckAt    time.Duration
}

type dip struct {
	scheduled bool          // so others on the same backend dip too
	ceiling   float64       // the limit before the dip, and the most after it
	previous  time.Duration // the latency before the limit was last halved
}

func newController(now time.Duration, critical bool, capacity pace) *controller {
	c := &controller{critical: critical, capacity: capacity, refusedAt: now, reviewedAt: now}
	c.limit = c.allowance(capacity.concurrency())
	c.startDip(false)
	return c
}

func (c *controller) allowance(concurrency float64) float64 {
	if c.critical {
		concurrency *= criticalFactor
	}
	return headroom*concurrency + slack
}

func (c *controller) isCalm(now time.Duration) bool { return now-c.refusedAt > calmPeriod }

func (c *controller) admit(now time.Duration, inFlight float64) bool {
	if inFlight-c.stuck+1 <= c.limit {
		if c.drainedAt == 0 {
			c.drainedAt, c.window = now, window{start: now + scale(c.capacity.latency, dipSettling)}
		}
		return true
	}
	c.refusedAt = now
	c.review(now, inFlight)
	if c.dip == nil && now >= c.nextDip { // only after a refusal, so a route with room never dips
		c.startDip(true)
	}
	return false
}

// review acts when the requests in flight hardly end. A dip shows whether they are queueing.
// If they are not, they stop counting, or handlers that hang would hold the route shut for good.
func (c *controller) review(now time.Duration, inFlight float64) {
	if now-c.reviewedAt <= reviewAfter+reviewLatencies*c.capacity.latency {
		return
	}
	if c.reviewedAt, c.ended = now, 0; c.dip == nil {
		c.startDip(false)
		return
	}
	c.stuck, c.stuckAt, c.stalls = inFlight, now, c.stalls+1
}

// progress is how many requests must end for a review to be put off.
func (c *controller) progress() float64 {
	if c.drainedAt == 0 {
		return max(minTurnover*c.limit, minDrainShare*c.capacity.rate*reviewAfter.Seconds())
	}
	return minTurnover * c.limit
}

// isWrong says that the requests admitted after a review were slow too, with no queue before
// them, and yet get their answers. The limit was sized for a latency that no longer holds.
func (c *controller) isWrong() bool { return c.stalls >= 2 && !c.losing }

// record takes a request that has ended.
func (c *controller) record(start, now time.Duration, outcome Outcome, yield bool) {
	c.losing = outcome != Answered
	if start < c.stuckAt {
		c.stuck--
	} else if c.ended++; c.ended >= c.progress() {
		c.reviewedAt, c.ended, c.stalls = now, 0, 0
	}
	w := &c.window
	if c.drainedAt == 0 || now < w.start {
		return
	}
	w.add(now-max(start, c.drainedAt), outcome, c.capacity.latency) // without its wait in the drained backlog
	switch {
	case !w.isFull(now, max(minWindow, w.latency())):
	case c.dip != nil:
		c.measure(now)
	default:
		c.adjust(now, yield)
	}
}

func (c *controller) startDip(scheduled bool) {
	c.dip = &dip{scheduled: scheduled, ceiling: c.limit}
	c.drainTo(min(c.limit, dipShare*c.capacity.concurrency()))
}

func (c *controller) drainTo(limit float64) { c.limit, c.drainedAt = max(limit, minLimit), 0 }

// measure ends a dip if the latency is as expected, or if halving the limit did not change it.
func (c *controller) measure(now time.Duration) {
	d, w := c.dip, &c.window
	switch {
	case w.lost > most*w.ended:
		d.ceiling, d.previous = c.allowance(c.limit), 0
		c.drainTo(c.limit / 2)
		return
	case w.isNear(c.capacity.latency):
		c.capacity.latency = (c.capacity.latency + w.latency()) / 2
	case !d.scheduled && w.latency() > c.capacity.latency:
		// This may be the queue of others. The next scheduled dip will tell.
		c.dip, c.nextDip = nil, nextDip(now, minDipPeriod)
		c.hold(now, d.ceiling)
		return
	case w.isNear(d.previous):
		c.capacity.latency = w.latency()
	default:
		d.previous = w.latency()
		c.drainTo(c.limit / 2)
		return
	}
	period := minDipPeriod
	for period < maxDipPeriod && period < dipPeriodLatencies*c.capacity.latency {
		period *= 2
	}
	c.dip, c.nextDip = nil, nextDip(now, period)
	c.hold(now, min(d.ceiling, c.allowance(c.capacity.concurrency())))
}

// nextDip is a multiple of period, but not one that is about to begin.
func nextDip(now, period time.Duration) time.Duration {
	return (now + period/8).Truncate(period) + period
}

// adjust raises the limit while latency shows that the backend has room.
// It halves the queue if that loses requests, or a critical route needs the room.
func (c *controller) adjust(now time.Duration, yield bool) {
	w := &c.window
	rate := w.ended / (now - w.start).Seconds()
	c.capacity = pace{(c.capacity.rate + rate) / 2, min(c.capacity.latency, w.latency())}
	working := c.limit * c.capacity.latency.Seconds() / w.latency().Seconds() // the rest of the limit is the queue
	switch {
	case w.lost > most*w.ended:
		c.startDip(false)
	case (yield || w.lost > few*w.ended) && !w.isNear(c.capacity.latency):
		c.hold(now, max((c.limit+working)/2, minLimit))
	case c.refusedAt > w.start && c.allowance(working) < c.limit/slower: // the backend has changed
		c.nextDip = min(c.nextDip, nextDip(now, minDipPeriod))
		c.hold(now, c.limit)
	case c.refusedAt > w.start:
		c.hold(now, max(c.limit, c.allowance(working)))
	default:
		c.hold(now, c.limit)
	}
}

// hold sets the limit. Its effect takes a latency to show, so the next window begins then.
func (c *controller) hold(now time.Duration, limit float64) {
	c.limit, c.window = limit, window{start: now + c.window.latency()}
}
