package limiter

import (
	"cmp"
	"time"
)

const (
	minBacklog = 8 // fewer requests in flight are no overload
	strikes    = 2 // windows in a row; one may be chance, or a pause of the process

	// A backlog that takes less time to work off may be a burst, and is judged only by its losses.
	// Unless traffic has risen, one may also be a slow dependency, and must be far longer.
	harmfulBacklog, harmfulWithoutSurge = 1500 * time.Millisecond, 15 * time.Second
	// A backlog is judged each time it has grown by this factor. Rates within it count as the same.
	step = 1.5
	// A backlog that has grown by under this share of the requests that ended is standing.
	creep = 0.02
	// A queue brings every request this close to the time at which some are lost.
	// A healthy route loses only its slowest.
	nearDeadline = 0.75

	// Answers at this many times the usual rate are other traffic, whose latency has to be learned.
	newTraffic = 3
	// The first windows of new traffic are simply averaged, unless a backlog builds. After
	// them the usual latency follows slowly, or it would creep up with a slight overload.
	learningWindows           = 8
	rateMemory, latencyMemory = 5 * time.Second, 30 * time.Second
)

// detector watches a route that has no limit, and tells a queue from healthy traffic.
//
// A queue slows every request. So while a tenth of the answers still come at the usual
// speed there is none, however many slow requests or impatient clients have joined them.
// Once all have slowed, it may yet be a dependency that is slower and still serves
// everyone. It is taken for a queue when two windows in a row show that, and either:
//
//   - in both, requests are lost and the others are barely in time; or
//   - the backlog is long and has grown by half, and throughput has not changed. After a
//     slowdown throughput falls, and then rises with the backlog.
//
// A route that has never answered has no usual speed. It is limited only if its requests fail:
// clients that all hang up may be long polls.
type detector struct {
	usual    pace          // of answers; zero until there have been some
	backlog  float64       // the usual number in flight, with those that end up lost
	unloaded time.Duration // the usual latency when there was last no backlog: new traffic may bring a queue with it
	windows  int           // how many went into usual

	window         window
	inFlight       float64 // when the window began
	ended          float64 // in the windows before it
	slowed, losing int     // windows in a row
	mark           mark    // where the current step of the backlog's growth began
}

type mark struct {
	at       time.Duration
	inFlight float64
	ended    float64 // since the detector began
	pace
}

// hasStoodSince says whether the backlog has hardly grown for a long time. That of a slight overload grows slowly, but for good.
func (m mark) hasStoodSince(then mark) bool {
	return m.at-then.at > latencyMemory && m.inFlight-then.inFlight < creep*(m.ended-then.ended)
}

// record takes a request that has ended. If the route is overloaded it returns why,
// with a first guess at the backend's throughput and unloaded latency.
func (d *detector) record(start, now time.Duration, outcome Outcome, inFlight float64, yield bool) (reason string, capacity pace) {
	w := &d.window
	w.start = cmp.Or(w.start, now)
	w.add(now-start, outcome, d.usual.latency)
	if !w.isFull(now, minWindow) {
		return "", pace{}
	}
	// Lost requests must not fill a window before the usual answers have had time to show up in it.
	length := (now - w.start).Seconds()
	due := max(w.answered(), d.usual.rate*length)
	if due < minSamples && (d.usual.rate > 0 || w.failed < minSamples) {
		return "", pace{}
	}

	d.ended += w.ended
	here := mark{now, inFlight, d.ended, pace{w.ended / length, w.latency()}}
	answers := pace{w.answered() / length, mean(w.total-w.lostTime, w.answered())}
	switch {
	case answers.rate > newTraffic*d.usual.rate && d.slowed < strikes:
		d.windows = 0
		d.learn(here, answers)
	case w.quick > few*min(due, w.ended):
		d.learn(here, answers)
	default:
		if reason = d.judge(here, yield); reason == "" && here.hasStoodSince(d.mark) {
			d.windows = 0 // the slowdown is the new normal
			d.learn(here, answers)
		}
	}
	d.window, d.inFlight = window{start: now}, inFlight
	return reason, pace{here.rate, cmp.Or(d.unloaded, d.usual.latency, here.latency/slower)}
}

// learn takes a healthy window into the usual figures.
func (d *detector) learn(here mark, answers pace) {
	d.windows++
	learning := d.windows == 1 || d.windows <= learningWindows && !d.isBackedUp(here)
	weight := func(memory time.Duration) float64 {
		if learning {
			return 1 / float64(d.windows)
		}
		return min(float64(here.at-d.window.start)/float64(memory), 1./learningWindows)
	}
	d.usual.rate += weight(rateMemory) * (answers.rate - d.usual.rate)
	d.usual.latency += scale(answers.latency-d.usual.latency, weight(latencyMemory))
	d.backlog += weight(rateMemory) * (here.concurrency() - d.backlog)
	if !d.isBackedUp(here) {
		d.unloaded = d.usual.latency
	}
	d.slowed, d.losing, d.mark = 0, 0, here
}

func (d *detector) isBackedUp(here mark) bool {
	return here.inFlight >= max(minBacklog, slower*d.backlog)
}

// judge takes a window in which every request has slowed, and says why it shows a queue, if it does.
func (d *detector) judge(here mark, yield bool) (reason string) {
	w, before := &d.window, d.mark
	d.slowed++
	d.losing++
	if w.lost <= few*w.ended || here.latency < scale(mean(w.lostTime, w.lost), nearDeadline) {
		d.losing = 0
	}
	grown, growing := here.inFlight >= step*before.inFlight, here.inFlight > d.inFlight
	flat := max(here.rate, before.rate) < step*min(here.rate, before.rate)
	if grown && (!growing || !flat) {
		d.mark = here
	}
	harmful := harmfulWithoutSurge
	if arrived := here.ended + here.inFlight - before.ended - before.inFlight; arrived > step*d.usual.rate*(here.at-before.at).Seconds() {
		harmful = harmfulBacklog
	}
	switch {
	case d.slowed < strikes || !d.isBackedUp(here):
	case d.losing >= strikes:
		return "requests time out, or their clients give up"
	case yield:
		return "a critical route is overloaded, and this one has slowed with it"
	case grown && growing && flat && here.latency > before.latency && here.inFlight > here.rate*harmful.Seconds():
		return "the backlog keeps growing, and throughput does not"
	}
	return ""
}
