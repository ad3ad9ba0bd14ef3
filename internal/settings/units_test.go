package settings

import (
	"fmt"
	"testing"
	"time"
)

func TestEveryDurationWithNoUnitIsNamed(t *testing.T) {
	type config struct{ BackOff []time.Duration }
	type options struct {
		Timeout              time.Duration `env:"MY_TIMEOUT"`
		Unset, Lifted, Least time.Duration
		Count                int64
		Since                time.Time
		Config               config
	}
	err := CheckUnits("Options", options{30, 0, -1, time.Millisecond, 30, time.Now(), config{[]time.Duration{time.Second, 5}}})
	const hint = ": is a unit missing, as in 30*time.Second?"
	if want := "Options.Timeout (MY_TIMEOUT) is 30ns" + hint + "\nOptions.Config.BackOff[1] is 5ns" + hint; fmt.Sprint(err) != want {
		t.Errorf("got %v", err)
	}
}
