package settings

import (
	"strings"
	"testing"
	"time"
)

func TestACommentAfterAValueIsNamedAndNotShown(t *testing.T) {
	type options struct {
		Token string        `env:"NATS_TOKEN"`
		Wait  time.Duration `env:"WAIT"`
	}
	for _, tt := range [][2]string{
		{"NATS_TOKEN", "hunter2 # prod"}, {"NATS_TOKEN", "hunter2\t#prod"}, {"NATS_TOKEN", `"hunter2" # prod`}, {"NATS_TOKEN", " # hunter2"}, {"WAIT", "5s # hunter2"},
	} {
		t.Run(tt[1], func(t *testing.T) {
			t.Setenv(tt[0], tt[1])
			if _, err := FromEnv(options{}); err == nil || !strings.Contains(err.Error(), tt[0]+" seems to end in a comment") || strings.Contains(err.Error(), "hunter2") {
				t.Errorf("got %v", err)
			}
		})
	}
	const token = "#hunter#2 b"
	t.Setenv("NATS_TOKEN", token)
	t.Setenv("UNRELATED", "a # b")
	if got, err := FromEnv(options{}); got.Token != token || err != nil {
		t.Errorf("got %q: %v", got.Token, err)
	}
}
