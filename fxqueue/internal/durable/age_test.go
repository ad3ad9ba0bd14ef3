package durable

import (
	"math/rand/v2"
	"testing"
	"time"
)

// Messages are a third of a second apart, and come in any order and more than once.
func TestTheTimelineDatesEveryFloor(t *testing.T) {
	const messages = 3000
	stored := func(sequence uint64) time.Time { return time.Unix(int64(sequence/3), 0) }
	var line timeline
	for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(2 * messages) {
		sequence := uint64(i%messages + 1)
		line.add(sequence, stored(sequence))
	}
	for floor := range uint64(messages) {
		if got, _ := line.dropThrough(floor); got.second != stored(floor+1).Unix() {
			t.Fatalf("above %d is %+v", floor, got)
		}
	}
}

func TestTheTimelineStaysSmallBehindAStuckMessage(t *testing.T) {
	var line timeline
	for second := range int64(10 * maxMarks) {
		line.add(uint64(second+1), time.Unix(second, 0))
	}
	if got, _ := line.dropThrough(0); got != (mark{1, 0}) || len(line.marks) > maxMarks {
		t.Errorf("the first of %d marks is %+v", len(line.marks), got)
	}
}
