package history

import (
	"slices"
	"testing"
)

func TestHowARedeliveredMessageIsRun(t *testing.T) {
	const crashes, fails, handedBack = 'c', 'f', 'h'
	for _, c := range []struct {
		deliveries string
		want       []Verdict // from the second delivery on
		failures   int
	}{
		{"cccc", []Verdict{RunMarked, RunAlone, RunAlone, Quarantine}, 0},
		{"fff", []Verdict{RunPlainly, RunPlainly, RunPlainly}, 3},
		{"hhhh", []Verdict{RunMarked, RunMarked, RunMarked, RunMarked}, 0},
		{"fcccc", []Verdict{RunPlainly, RunMarked, RunAlone, RunAlone, Quarantine}, 1},
		{"ccff", []Verdict{RunMarked, RunAlone, RunPlainly, RunPlainly}, 2},
		{"cccfc", []Verdict{RunMarked, RunAlone, RunAlone, RunAlone, Quarantine}, 1},
		{"ccchh", []Verdict{RunMarked, RunAlone, RunAlone, RunAlone, RunAlone}, 0},
	} {
		var stored record
		var got []Verdict
		current, how := withoutHistory(1), RunPlainly
		for i, event := range c.deliveries {
			switch {
			case event == fails:
				current.State = stateEnded
				current.Failures++
				stored = current
			case event == crashes && how != RunPlainly:
				stored = current
			case event == handedBack:
			}
			current, how = stored.redelivered(i + 2)
			got = append(got, how)
		}
		if !slices.Equal(got, c.want) || current.Failures != c.failures {
			t.Errorf("%s: %v with %d failures, want %v with %d", c.deliveries, got, current.Failures, c.want, c.failures)
		}
	}
}

func TestTheRecordOfAnEarlierDurableIsIgnored(t *testing.T) {
	got, how := record{Delivery: 9, State: stateAlone, Failures: 5, Crashes: 1}.redelivered(2)
	if how != RunMarked || got.Failures+got.Crashes != 0 {
		t.Errorf("it is run as %v, with %+v", how, got)
	}
}
