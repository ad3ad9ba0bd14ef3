package durable

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// stallForgotten is how long a stall must be over before its return is logged again.
const stallForgotten = time.Minute

// monitor logs, once each, what the looks show to be wrong with a durable.
type monitor struct {
	config Config
	stall  atomic.Pointer[string] // why the server holds messages back from every replica, or nil

	findings    []finding
	fault       string
	position    uint64    // the newest sequence that the server has delivered
	fullSince   time.Time // at that position; zero unless MaxAckPending is reached
	loggedStall string
	lastStalled time.Time
}

// Report logs what is new in the last look, and follows each one. fault is whatever
// keeps this replica from consuming, and starved says that it wants messages and has none.
func (d *Durable) Report(fault error, starved bool) {
	d.monitor.observe(d.State().Info, d.stream.Load(), fault, starved)
}

// Stall says why the server holds messages back from every replica, or returns "".
func (d *Durable) Stall() string {
	if stall := d.monitor.stall.Load(); stall != nil {
		return *stall
	}
	return ""
}

func (m *monitor) observe(info *jetstream.ConsumerInfo, stream *jetstream.StreamConfig, fault error, starved bool) {
	if fault == nil {
		m.fault = ""
	} else if fault.Error() != m.fault && !errors.Is(fault, broker.ErrDisconnected) { // an outage has its own line in the log
		m.fault = fault.Error()
		m.config.Log.Warn("consuming was interrupted", zap.Error(fault))
	}
	if info == nil {
		m.stall.Store(nil)
		return
	}
	found := audit(m.config.Spec, info.Config, stream)
	for _, f := range found {
		if !slices.Contains(m.findings, f) {
			f.log(m.config.Log, m.config.Spec.Update)
		}
	}
	m.findings = found

	stall := m.findStall(info, stream, starved)
	if stall == "" {
		m.stall.Store(nil)
		return
	}
	m.stall.Store(&stall)
	if stall != m.loggedStall || time.Since(m.lastStalled) > stallForgotten {
		m.config.Log.Error("the consumer is stalled on every replica", zap.String("reason", stall), zap.Uint64("lag", info.NumPending))
	}
	m.loggedStall, m.lastStalled = stall, time.Now()
}

// findStall says why the server holds messages back from every replica, or returns "".
func (m *monitor) findStall(info *jetstream.ConsumerInfo, stream *jetstream.StreamConfig, starved bool) string {
	limit := info.Config.MaxAckPending
	switch full := limit > 0 && info.NumAckPending >= limit && info.NumPending > 0; {
	case !full:
		m.fullSince = time.Time{}
	case m.fullSince.IsZero() || info.Delivered.Stream != m.position:
		m.fullSince, m.position = time.Now(), info.Delivered.Stream
	}
	switch spec, filter := m.config.Spec, subject.FilterOf(info.Config); {
	case !spec.leavesFilterOpen() && !filter.Within(stream).Covers(spec.Filter()):
		return fmt.Sprintf("the durable's filter has been changed to %q, which leaves out subjects of this app: unless this is a rollout, give each app its own Consumer.Name", filter)
	case !m.fullSince.IsZero() && time.Since(m.fullSince) >= m.config.Timers.Stalled && (starved || m.stall.Load() != nil):
		return fmt.Sprintf("all %d places of MaxAckPending are taken by messages that wait for a retry or are with another replica: "+
			"mend what fails or, unless the limit is there to keep order, raise it on the server or with Consumer.Update", limit)
	}
	return ""
}
