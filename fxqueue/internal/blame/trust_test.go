package blame_test

import (
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/blame"
)

func TestOnlyMessagesThatCameAfterTheWitnessesDiscreditThem(t *testing.T) {
	for name, c := range map[string]struct {
		first       uint64 // of three that fail after the witnesses 11 to 13 have run
		delivery    int
		discredited bool
	}{
		"newer ones":                         {first: 14, delivery: 1, discredited: true},
		"older ones that were handed back":   {first: 2, delivery: 2, discredited: true},
		"older ones whose workers were slow": {first: 2, delivery: 1},
	} {
		judge, now := blame.NewJudge(blame.NewProcess(blame.DefaultTimers()), 8, 10), time.Unix(1, 0)
		end := func(sequence uint64, r blame.Record, result blame.Result) *blame.Run {
			run := blame.First(sequence, r)
			now = now.Add(time.Millisecond)
			judge.End(&run, result, 0, now)
			return &run
		}
		bad := blame.Record{Delivery: 2, Failures: 1, Since: now}
		for i := range uint64(3) {
			end(11+i, blame.Record{Delivery: 1}, blame.Succeeded)
		}
		for i := range uint64(3) {
			end(c.first+i, blame.Record{Delivery: c.delivery}, blame.Failed)
		}
		if counts := judge.Count(end(1, bad, blame.Failed), blame.Durable{Unacked: 4, Redelivered: 4}); counts == c.discredited {
			t.Errorf("after %s, an earlier message's failure counts: %v", name, counts)
		}
	}
}
