package blame

import (
	"sync"
	"time"
)

// restFactor is how many times longer than a lone run held others up they are
// then left in peace. They lose a tenth of their time at most.
const restFactor = 9

// Timers are the periods that the rules use. Tests shorten them.
type Timers struct {
	// Turn is the time between retries in an outage, between the starts of suspects
	// that overlap, and about the least for which a message is put off.
	Turn time.Duration
	// Probation is how long a process must have been up before it runs a suspect,
	// or half of the durable's AckWait if that is less. A replica that is restarted
	// at once has served it by the time that the server delivers the suspect again.
	Probation time.Duration
	// MaxWait bounds each wait that grows: a put-off, a probation and a rest.
	MaxWait time.Duration
}

// DefaultTimers returns the periods that the manual states.
func DefaultTimers() Timers {
	return Timers{Turn: time.Second, Probation: 15 * time.Second, MaxWait: 5 * time.Minute}
}

// Process spaces out the suspects of all the consumers in one process, since a
// crash falls on every suspect that is running. It only gives out the turns: the
// caller keeps ordinary work away from a run that is [Alone].
type Process struct {
	timers  Timers
	started time.Time

	mu        sync.Mutex
	suspects  int // that are running
	lastStart time.Time
	alone     bool // the one that is running must stay the only one
	restUntil time.Time
}

// NewProcess returns a process that has not started.
func NewProcess(timers Timers) *Process { return &Process{timers: timers} }

// Start takes the time at which the consumers start. It comes before any other call.
func (p *Process) Start(now time.Time) { p.started = now }

// enter says whether a suspect may start. After true, call leave.
//
// Suspects overlap so that many slow bystanders are cleared in as many turns, and
// not one after another. Those that a crash then catches together each run alone.
func (p *Process) enter(alone bool, now time.Time) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	crowded := p.suspects > 0 && (alone || p.alone || now.Sub(p.lastStart) < p.timers.Turn)
	if crowded || alone && now.Before(p.restUntil) {
		return false
	}
	p.suspects++
	p.lastStart, p.alone = now, alone
	return true
}

func (p *Process) leave() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.suspects--
}

// HeldUp takes the time for which a run that was [Alone] kept other handlers waiting.
func (p *Process) HeldUp(d time.Duration, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.restUntil = now.Add(min(restFactor*d, p.timers.MaxWait))
}
