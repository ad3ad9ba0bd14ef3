package limiter

import (
	"cmp"
	"math"
	"time"
)

const (
	minSamples = 16                     // a mean of fewer is mostly noise
	minWindow  = 100 * time.Millisecond // a shorter one would react to every pause of the process

	tolerance = 0.25 // latencies this close are the same: a backend that is nearly full varies as much
	slower    = 2    // an answer within this many times the unloaded latency is a quick one

	// A request is lost only after this many times the unloaded latency, or firstPatience while that is
	// unknown. A client that leaves sooner says nothing about load, and a quicker failure is an answer.
	patience, firstPatience = 1.5, 200 * time.Millisecond

	few, most = 0.1, 0.5 // shares of a window's requests
)

// window collects the requests that end during a stretch of time.
type window struct {
	start           time.Duration
	ended           float64
	quick           float64 // of those that were answered
	lost, failed    float64 // the lost were not answered, and include the failed
	total, lostTime time.Duration
	squares         float64 // of seconds
}

// add takes the route's unloaded latency, which is zero if unknown.
func (w *window) add(took time.Duration, outcome Outcome, unloaded time.Duration) {
	if outcome != Answered && took < cmp.Or(scale(unloaded, patience), firstPatience) {
		if outcome == ClientLeft {
			return
		}
		outcome = Answered
	}
	w.ended++
	w.total += took
	w.squares += took.Seconds() * took.Seconds()
	switch {
	case outcome != Answered:
		w.lost++
		w.lostTime += took
	case took <= slower*unloaded:
		w.quick++
	}
	if outcome == Failed {
		w.failed++
	}
}

func (w *window) isFull(now, length time.Duration) bool {
	return w.ended >= minSamples && now-w.start >= length
}

func (w *window) answered() float64 { return w.ended - w.lost }

// latency is the mean of all that ended.
func (w *window) latency() time.Duration { return mean(w.total, w.ended) }

// isNear says whether the mean latency is within the tolerance of another, or within the noise of its samples.
func (w *window) isNear(other time.Duration) bool {
	m, n := w.latency().Seconds(), w.ended
	standardError := math.Sqrt(max(w.squares/n/m/m-1, 0) / n) // as a share of the mean
	return max(w.latency(), other) <= scale(min(w.latency(), other), 1+tolerance+2*standardError)
}

// pace is how fast a route works.
type pace struct {
	rate    float64 // requests a second
	latency time.Duration
}

// concurrency is how many requests are in flight at this pace, by Little's law.
func (p pace) concurrency() float64 { return p.rate * p.latency.Seconds() }

// mean is never zero, so that it can divide.
func mean(total time.Duration, n float64) time.Duration { return max(scale(total, 1/max(n, 1)), 1) }

func scale(d time.Duration, by float64) time.Duration { return time.Duration(float64(d) * by) }
