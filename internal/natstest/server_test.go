package natstest_test

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestTheChosenVersionRuns(t *testing.T) {
	want := server.VERSION
	if program := os.Getenv("NATSTEST_SERVER"); program != "" {
		out, err := exec.Command(program, "--version").Output()
		if err != nil {
			t.Fatal(err)
		}
		want = strings.TrimSpace(strings.TrimPrefix(string(out), "nats-server: v"))
	}
	if got := natstest.Connect(t, natstest.Start(t).URL()).Conn().ConnectedServerVersion(); got != want {
		t.Errorf("the server is %s, want %s", got, want)
	}
}

func TestAConfigurationIsAppliedAndReloaded(t *testing.T) {
	s := natstest.StartConfig(t, "jetstream { domain: hub }\nauthorization { token: first }")
	if _, err := nats.Connect(s.URL(), nats.Token("second"), nats.Timeout(testkit.Patience)); !errors.Is(err, nats.ErrAuthorization) {
		t.Fatalf("the wrong token gives %v", err)
	}
	// No client is connected, since nats-server has a data race when a reload expels one.
	s.Reload("jetstream { domain: hub }\nauthorization { token: second }")
	info, err := natstest.Connect(t, s.URL(), nats.Token("second")).AccountInfo(t.Context())
	if err != nil || info.Domain != "hub" {
		t.Errorf("the account is %+v: %v", info, err)
	}
}
