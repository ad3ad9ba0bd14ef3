package pull

import (
	"testing"

	"github.com/nats-io/nats.go"
)

var replySubjects = []string{
	"$JS.ACK.ORDERS.billing.3.18446744073709551.7.1766695000000000000.42",
	"$JS.ACK.1.2.3.4.5.6.7",
	"$JS.ACK._.ACCHASH.ORDERS.billing.3.41.7.1766695000000000000.42",
	"$JS.ACK.hub.ACCHASH.ORDERS.billing.3.41.7.1766695000000000000.42.random",
}

func TestReplySubjectsAreTakenOnlyFromJetStream(t *testing.T) {
	for _, reply := range replySubjects {
		if _, ok := parseMessage(&nats.Msg{Reply: reply}); !ok {
			t.Errorf("%s was refused", reply)
		}
	}
	for _, reply := range []string{"_INBOX.a.b.c.1.2.3.4.5", "$JS.ACK.S.c.1.2.3.4", "$JS.ACK.S.c.1.x.3.4.5", "$JS.ACK.S.c.1.0.3.4.5", "$JS.ACK.S.c.1.99999999999999999999.3.4.5"} {
		if m, ok := parseMessage(&nats.Msg{Reply: reply}); ok {
			t.Errorf("%s was read as %+v", reply, m)
		}
	}
}

func FuzzReplySubjectsAreReadAsNATSReadsThem(f *testing.F) {
	for _, reply := range replySubjects {
		f.Add(reply)
	}
	f.Fuzz(func(t *testing.T, reply string) {
		msg := &nats.Msg{Reply: reply, Sub: &nats.Subscription{}}
		got, ok := parseMessage(msg)
		if !ok {
			return
		}
		want, err := msg.Metadata()
		if err != nil {
			t.Fatalf("%s: read as %+v, but nats.go says %v", reply, got, err)
		}
		if got.Deliveries != int(want.NumDelivered) || got.Sequence != want.Sequence.Stream || int64(got.Stored) != want.Timestamp.UnixNano() {
			t.Errorf("%s: got %+v, want %+v", reply, got, want)
		}
	})
}
