package durable

import (
	"context"
	"encoding/json"
	"strings"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/broker"
	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// removal counts the messages that a stream's limits remove before the durable has
// their ack. A stream without limits costs it nothing.
//
// The server announces the removal of a message that has been delivered. Of any other
// it says nothing, so removal keeps a balance: each message that arrives for the
// durable must be waiting or have been delivered.
//
//	balance = arrivals - waiting - deliveries
//
// Only a removal raises that. A redelivery lowers it, and so does an arrival that we cannot
// count because the durable has a filter. The count is therefore a lower bound.
type removal struct {
	link   *broker.Link
	config Config
	lost   *atomic.Int64

	announced atomic.Int64 // since the last record in the log

	// Only Open, and then WatchStream, use these.
	listening bool
	since     *jetstream.ConsumerInfo // when the balance was last drawn, or nil
	whole     bool                    // the durable took all of the stream then
	balance   int64
	explained int64 // how many of the stream's removals are counted, or known to be none of ours
}

// hasLimits says whether a stream ever removes a message of its own accord.
func hasLimits(s jetstream.StreamConfig) bool {
	return s.MaxAge > 0 || s.MaxMsgsPerSubject > 0 || s.AllowMsgTTL || s.AllowRollup ||
		s.Discard == jetstream.DiscardOld && (s.MaxMsgs > 0 || s.MaxBytes > 0)
}

// takesAll says whether every sequence of the stream is a message for the durable.
func takesAll(info *jetstream.ConsumerInfo, stream *jetstream.StreamInfo) bool {
	return len(subject.FilterOf(info.Config).Within(&stream.Config)) == 0 && info.Config.DeliverPolicy != jetstream.DeliverLastPerSubjectPolicy
}

// open draws the first balance, before anything is pulled. It is drawn as of the last
// delivery if it can be, so that the messages removed while no replica ran are counted.
func (r *removal) open(stream *jetstream.StreamInfo, info *jetstream.ConsumerInfo) {
	if !hasLimits(stream.Config) {
		return
	}
	r.listen()
	oldest := stream.State.FirstTime
	if stream.State.Msgs == 0 {
		oldest = stream.State.LastTime
	}
	r.since, r.whole, r.balance = info, takesAll(info, stream), balanceOf(0, info, info)
	r.explained = removals(stream)
	switch {
	case !r.whole:
	case info.Delivered.Consumer > 0 || info.Created.Before(oldest):
		r.balance, r.explained = int64(info.Delivered.Stream)-int64(info.Delivered.Consumer), 0
	default: // a new durable was never owed what had gone before it was made
		r.balance = balanceOf(stream.State.LastSeq, info, info)
	}
}

// removals counts all the messages that a stream has had and has no longer.
func removals(s *jetstream.StreamInfo) int64 { return int64(s.State.LastSeq - s.State.Msgs) }

func balanceOf(arrivals uint64, waiting, deliveries *jetstream.ConsumerInfo) int64 {
	return int64(arrivals) - int64(waiting.NumPending) - int64(deliveries.Delivered.Consumer)
}

// listen subscribes to the server's announcements, once.
func (r *removal) listen() {
	if r.listening {
		return
	}
	r.listening = true
	advisories := "$JS.EVENT.ADVISORY.CONSUMER.MSG_TERMINATED." + r.config.Spec.Stream + "." + r.config.Spec.Name
	r.link.OnDeniedSubscribe(advisories, func(e *broker.DeniedError) {
		r.config.Log.Warn("delivered messages that the stream removes will not be counted", zap.Error(e))
	})
	_, _ = r.link.Conn().Subscribe(advisories, func(m *nats.Msg) { // fails only on a closed connection
		// A dead letter's message is terminated too, with no reason. The server's two reasons both have this word.
		var advisory struct{ Reason string }
		if json.Unmarshal(m.Data, &advisory) == nil && strings.Contains(advisory.Reason, "deleted") {
			r.announced.Add(1)
		}
	})
}

// WatchStream follows Open. It logs and counts what the stream removes unhandled, until ctx ends.
// It also dates the backlog that Open found.
func (d *Durable) WatchStream(ctx context.Context) {
	for again, dated := true, false; again; again = wait.Sleep(ctx, d.config.Timers.Watch) {
		dated = dated || d.dateBacklog(ctx)
		var undelivered int64
		if stream, err := d.lookAtStream(ctx); err == nil && hasLimits(stream.Config) {
			d.removal.listen()
			undelivered = d.removal.survey(ctx, stream)
		}
		d.removal.report(undelivered)
	}
	d.removal.report(0)
}

// survey draws the balance again, and returns its rise. The server updates the three
// terms one after another, so they are read in that order, a tick apart. A message that
// is on its way from one to the next can then only lower the result.
func (r *removal) survey(ctx context.Context, before *jetstream.StreamInfo) (removed int64) {
	api, spec := r.link.API(broker.Policy{}), r.config.Spec
	var looks [2]*jetstream.ConsumerInfo
	for i := range looks {
		wait.Sleep(ctx, r.config.Timers.Tick)
		info, err := api.Consumer(ctx, spec.Stream, spec.Name)
		if err != nil || !Led(info) {
			return 0
		}
		looks[i] = info
	}
	after, err := streamInfo(ctx, api, spec.Stream)
	if err != nil || after.Cluster != nil && after.Cluster.Leader == "" {
		return 0
	}
	return r.draw(before, looks[0], looks[1], after)
}

// draw is the arithmetic of survey. Its arguments are in the order in which they were read.
func (r *removal) draw(before *jetstream.StreamInfo, first, second *jetstream.ConsumerInfo, after *jetstream.StreamInfo) (removed int64) {
	whole := takesAll(second, after)
	least, most := balanceOf(0, first, second), balanceOf(0, first, first)
	if whole {
		least, most = least+int64(before.State.LastSeq), most+int64(after.State.LastSeq)
	}
	since, was := r.since, r.balance
	sameDurable := since != nil && whole == r.whole && !replaces(second, since) && second.Delivered.Consumer >= since.Delivered.Consumer &&
		subject.FilterOf(second.Config).Covers(subject.FilterOf(since.Config))
	r.since, r.whole, r.balance = first, whole, most
	if !sameDurable {
		r.explained = removals(before)
		return 0
	}
	rise := max(least-was, 0)
	r.balance = min(was+rise, most)
	// The server's count of waiting messages can drift, so the stream must bear it out.
	if after.State.NumDeleted > 0 || after.State.FirstSeq > since.Delivered.Stream+1 {
		removed = max(min(rise, removals(after)-r.explained), 0)
	}
	r.explained += removed
	return removed
}

func (r *removal) report(undelivered int64) {
	if unacked := r.announced.Swap(0); unacked+undelivered > 0 {
		r.lost.Add(unacked + undelivered)
		r.config.Log.Error("the stream removed messages before the consumer had finished them: raise the stream's limits, such as MaxAge, or mend what holds the consumer up",
			zap.Int64("messages", unacked+undelivered), zap.Int64("neverDelivered", undelivered))
	}
}
