package pull

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

var errLost = errors.New("lost")

// holding is a durable that has delivered each message up to last once, and has the acks up to floor.
func holding(floor, last uint64) *jetstream.ConsumerInfo {
	return &jetstream.ConsumerInfo{
		Delivered: jetstream.SequenceInfo{Consumer: last, Stream: last}, AckFloor: jetstream.SequenceInfo{Stream: floor}, NumAckPending: int(last - floor),
	}
}

func TestWhatSettlesADoubt(t *testing.T) {
	const others, received = 4, 6
	for name, tt := range map[string]struct {
		others  int64
		looks   []*jetstream.ConsumerInfo
		settled bool
	}{
		"we have every delivery":            {others, []*jetstream.ConsumerInfo{holding(2, 10)}, true},
		"one delivery is missing":           {others, []*jetstream.ConsumerInfo{holding(10, 11)}, false},
		"nothing waits for an ack":          {others, []*jetstream.ConsumerInfo{holding(11, 11)}, true},
		"the floor passes the first look":   {others, []*jetstream.ConsumerInfo{holding(10, 12), holding(12, 20)}, true},
		"the floor stays short of that":     {others, []*jetstream.ConsumerInfo{holding(10, 12), holding(11, 20)}, false},
		"a hand-back, with every delivery":  {unknownShare, []*jetstream.ConsumerInfo{holding(2, 10)}, false},
		"a hand-back that another finished": {unknownShare, []*jetstream.ConsumerInfo{holding(2, 10), holding(10, 15)}, true},
	} {
		var d doubts
		d.raise(errLost, tt.others, time.Now(), time.Hour)
		for _, info := range tt.looks {
			d.review(time.Now(), received, info)
		}
		if err := d.err(); (err == nil) != tt.settled {
			t.Errorf("%s: the doubt is %v", name, err)
		}
	}
}

func TestADoubtOutlastsAnEarlyLookAndALaterDoubtButNotAckWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d doubts
		d.raise(errLost, 0, time.Now().Add(time.Second), time.Minute)
		if d.review(time.Now(), 0, holding(0, 0)); d.err() == nil {
			t.Fatal("a look settled it while the pull could still be served")
		}
		time.Sleep(time.Second)
		d.raise(errLost, 1, time.Now(), time.Minute) // whose pull took the lost delivery for another replica's
		if d.review(time.Now(), 0, holding(0, 1)); !errors.Is(d.err(), errLost) {
			t.Fatal("the second doubt hid the first")
		}
		if time.Sleep(time.Minute); d.err() != nil {
			t.Errorf("after AckWait it is %v", d.err())
		}
	})
}
