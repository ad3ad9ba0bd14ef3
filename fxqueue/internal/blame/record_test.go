package blame_test

import (
	"slices"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/fxqueue/internal/blame"
)

// settled returns the judge of a process that has been up for an hour by the time that it also returns.
func settled() (*blame.Judge, time.Time) {
	process, started := blame.NewProcess(blame.DefaultTimers()), time.Unix(1, 0)
	process.Start(started)
	return blame.NewJudge(process, 1, 10), started.Add(time.Hour)
}

var lone = blame.Durable{Unacked: 1, AckWait: ackWait}

func TestTheStepsOfALoneMessage(t *testing.T) {
	const crashes, fails = 'c', 'f' // h is a hand-back
	for _, c := range []struct {
		deliveries string
		want       []blame.Step // from the second delivery on
		failures   int
	}{
		{"cccc", []blame.Step{blame.Marked, blame.Suspect, blame.Alone, blame.Quarantine}, 0},
		{"fff", []blame.Step{blame.Plain, blame.Plain, blame.Plain}, 3},
		{"hhhh", []blame.Step{blame.Marked, blame.Marked, blame.Marked, blame.Marked}, 0},
		{"fcccc", []blame.Step{blame.Plain, blame.Marked, blame.Suspect, blame.Alone, blame.Quarantine}, 1},
		{"ccff", []blame.Step{blame.Marked, blame.Suspect, blame.Plain, blame.Plain}, 2},
		{"cccfc", []blame.Step{blame.Marked, blame.Suspect, blame.Alone, blame.Plain, blame.Marked}, 1},
		{"ccchh", []blame.Step{blame.Marked, blame.Suspect, blame.Alone, blame.Alone, blame.Alone}, 0},
	} {
		var stored blame.Record
		var got []blame.Step
		judge, now := settled()
		run := blame.First(1, blame.Assumed(1, now))
		for i, event := range c.deliveries {
			switch {
			case event == fails:
				judge.End(&run, blame.Failed, 0, now)
				judge.Count(&run, lone)
				run.State = blame.Ended
				stored = run.Record
			case event == crashes && run.Step != blame.Plain:
				stored = run.Record
			}
			judge, now = settled()
			run = judge.Admit(1, i+2, stored, lone, now)
			got = append(got, run.Step)
		}
		if !slices.Equal(got, c.want) || run.Failures != c.failures {
			t.Errorf("%s: %v with %d failures, want %v with %d", c.deliveries, got, run.Failures, c.want, c.failures)
		}
	}
}

func TestTheRecordOfAnEarlierDurableIsIgnored(t *testing.T) {
	judge, now := settled()
	run := judge.Admit(1, 2, blame.Record{Delivery: 9, State: blame.Accused, Failures: 5, Crashes: 1}, lone, now)
	if run.Step != blame.Marked || run.Failures+run.Crashes != 0 {
		t.Errorf("it runs as %+v", run)
	}
}

func TestOthersGetNineTimesAsLongInPeaceAsALoneRunHeldThemUp(t *testing.T) {
	process, now := blame.NewProcess(blame.DefaultTimers()), time.Unix(3600, 0)
	process.Start(time.Unix(1, 0))
	process.HeldUp(5*time.Second, now)
	for after, want := range map[time.Duration]blame.Step{44 * time.Second: blame.PutOff, 45 * time.Second: blame.Alone} {
		judge := blame.NewJudge(process, 1, 10)
		run := judge.Admit(1, 4, blame.Record{Delivery: 3, State: blame.Accused}, lone, now.Add(after))
		if judge.End(&run, blame.Void, 0, now); run.Step != want {
			t.Errorf("after %v the step is %v, want %v", after, run.Step, want)
		}
	}
}
