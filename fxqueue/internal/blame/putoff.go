package blame

import "time"

const (
	// putOffsPerTurn is how many of the messages that one replica puts off may come back in a Turn.
	putOffsPerTurn = 100
	// putOffShare keeps put-offs to a quarter of the time, on a link so slow that those would take more.
	putOffShare = 4
	// costSamples is how many put-offs the measure of their cost covers, so that one stall hardly moves it.
	costSamples = 256
)

// putOffs spaces out the messages that are put off. Each costs a round trip, during
// which no new message is delivered, so too many would starve new messages as surely
// as the retries themselves. That cost is the time from one to the next, measured
// while new messages have been waiting for so long that the workers cannot be idle.
type putOffs struct {
	booked time.Time // when the message that was last put off comes back

	waitingSince time.Time // zero unless new messages were waiting at every put-off since then
	last         time.Time // zero if a run has ended since

	total   time.Duration
	samples int
}

// next takes a put-off, and returns its delay.
func (p *putOffs) next(d Durable, t Timers, now time.Time) time.Duration {
	switch {
	case !d.NewWaiting:
		p.waitingSince = time.Time{}
	case p.waitingSince.IsZero():
		p.waitingSince = now
	case !p.last.IsZero() && p.last.Sub(p.waitingSince) > t.Turn:
		p.total += min(now.Sub(p.last), t.Turn) // more is a pause or a broken link
		if p.samples++; p.samples == costSamples {
			p.total, p.samples = p.total/2, p.samples/2
		}
	}
	p.last = now
	// Until there are many samples, the missing ones count as free.
	each := max(t.Turn/putOffsPerTurn, putOffShare*p.total/time.Duration(max(p.samples, costSamples/8)))
	delay := min(max(p.booked.Sub(now), t.Turn/2)+each, t.MaxWait)
	p.booked = now.Add(delay)
	return delay
}
