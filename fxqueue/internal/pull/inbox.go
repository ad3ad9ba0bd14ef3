package pull

import (
	"math/rand/v2"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/ledger"
	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// maxForeignDelay is where the delay of a message outside our filter stops growing.
const maxForeignDelay = 30 * time.Second

// inbox takes all that the server sends to a consumer, on one goroutine of
// nats.go. A repeated delivery therefore cannot overtake the confirmation that follows it.
type inbox struct {
	config  *Config
	binding *binding
	ledger  *ledger.Ledger[Message]
	acks    *acker
	puller  *puller
	filter  subject.Filter

	prefix        string
	warnedForeign bool
}

// subscribe listens for the server's answers, but asks for nothing.
func (in *inbox) subscribe(conn *nats.Conn) error {
	in.prefix = conn.NewInbox() + "."
	in.puller.inbox, in.acks.inbox = in.prefix, in.prefix
	sub, err := conn.Subscribe(in.prefix+"*", in.receive)
	if err != nil {
		return err
	}
	return sub.SetPendingLimits(-1, -1) // our pulls are the limit
}

// receive sorts what the server sends. Only a delivery has a reply subject, so no
// message of a stream can pass for a status, whatever its headers.
func (in *inbox) receive(msg *nats.Msg) {
	token := strings.TrimPrefix(msg.Subject, in.prefix)
	switch {
	case msg.Reply != "":
		in.accept(msg)
	case strings.HasPrefix(token, pullToken):
		in.puller.status(token, msg.Header)
	case msg.Header.Get("Status") == "":
		in.acks.confirmed(token)
	}
}

// accept puts a delivery in the ledger, unless its message is in hand already.
func (in *inbox) accept(msg *nats.Msg) {
	m, ok := parseMessage(msg)
	if !ok {
		in.config.Log.Error("ignored a message that did not come from JetStream", zap.String("subject", msg.Subject))
		return
	}
	arrival := ledger.Arrival{Sequence: m.Sequence, Stored: m.Stored, Reply: msg.Reply, Size: msg.Size()}
	if in.binding.terms().Pinned {
		arrival.Size -= in.puller.takePin(msg)
	}
	// Last, so that whoever sees the pull end finds its messages in the ledger.
	defer in.puller.delivered(m, arrival.Size)
	switch {
	case !in.filter.Passes(msg.Subject):
		in.refuseForeign(m)
	case !in.ledger.Repeat(arrival):
		in.config.OnArrival(m)
		in.binding.durable.Delivered(m.Sequence, m.Stored)
		if !in.ledger.Add(arrival, m) {
			in.acks.nak(in.config.Timers.Expiry, ledger.Notice{Reply: msg.Reply}) // it answers a pull that we had given up on
		}
	}
}

// refuseForeign leaves a message for the app, or the version of this one, that changed the durable's filter.
func (in *inbox) refuseForeign(m Message) {
	// The server serves the oldest pull first. After a whole number of expiries that would be ours every time.
	delay := min(time.Duration(m.Deliveries)*in.config.Timers.Tick, maxForeignDelay) + rand.N(in.config.Timers.Expiry)
	in.acks.nak(delay, ledger.Notice{Reply: m.Msg.Reply})
	in.binding.lookSoon()
	if !in.warnedForeign {
		in.warnedForeign = true
		in.config.Log.Error("the durable delivers messages outside this app's filter, which are handed back unhandled; unless this is a rollout, give each app its own Consumer.Name",
			zap.String("subject", m.Msg.Subject), zap.Strings("filter", in.filter))
	}
}
