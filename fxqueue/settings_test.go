package fxqueue_test

import (
	"context"
	"encoding/base64"
	"fmt"
	"net"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestPastedCredentialsAreNeverShown(t *testing.T) {
	t.Parallel()
	user := must(nkeys.CreateUser())
	seed, token := string(must(user.Seed())), must(jwt.NewUserClaims(must(user.PublicKey())).Encode(must(nkeys.CreateAccount())))
	file := string(must(jwt.FormatUserConfig(token, []byte(seed))))
	pasted := map[string]string{
		"the file": file, "on one line": strings.ReplaceAll(file, "\n", " "), "escaped": strings.ReplaceAll(file, "\n", `\n`),
		"quoted": `"` + file + `"`, "in base64": base64.StdEncoding.EncodeToString([]byte(file)), "its end": file[strings.Index(file, seed)+9:],
		"the seed": seed, "half the seed": seed[:29], "in lower case": strings.ToLower(seed), "the JWT": token,
	}
	existing := write(t, nil)
	settings := map[string]func(*fxqueue.Options, string){
		"NATS_CREDS":     func(o *fxqueue.Options, v string) { o.CredentialsFile = v },
		"NATS_CA":        func(o *fxqueue.Options, v string) { o.CAFile = v },
		"NATS_CERT":      func(o *fxqueue.Options, v string) { o.CertFile, o.KeyFile = v, existing },
		"NATS_KEY":       func(o *fxqueue.Options, v string) { o.CertFile, o.KeyFile = existing, v },
		"NATS_URL":       func(o *fxqueue.Options, v string) { o.URL = v },
		"NATS_JS_DOMAIN": func(o *fxqueue.Options, v string) { o.Domain = v },
	}
	nobody := natstest.NewProxy(t, "").URL()
	for setting, set := range settings {
		for form, value := range pasted {
			// The app is only built, so it dials nothing.
			a := newApp(t, nobody, options(func(o *fxqueue.Options) { set(o, value) }))
			shown := fmt.Sprint(a.Err(), a.logs.All())
			if !strings.Contains(shown, setting) {
				t.Errorf("%s with %s is not refused by name: %.100s", setting, form, shown)
			}
			for _, piece := range regexp.MustCompile(`\w{10}`).FindAllString(value, -1) {
				if strings.Contains(shown, piece) {
					t.Errorf("%s with %s shows a part of it", setting, form)
					break
				}
			}
		}
	}
}

func TestOrdinaryNamesAreNotTakenForCredentials(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"PAYMENTSUNPROCESSABLEMESSAGES", "SNAPSHOTDEADLETTERSTREAM", "keyJournalDeadLetters"} {
		ok(newApp(t, "nats://"+name, options(func(o *fxqueue.Options) { o.Domain, o.DeadLetterStream = name, name })).Err()) // built, never dialled
	}
}

func TestAMissingFileIsPlacedAsFarAsItsPathExists(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	a := newApp(t, natstest.NewProxy(t, "").URL(), options(func(o *fxqueue.Options) { o.CredentialsFile = filepath.Join(dir, "nats", "app.creds") }))
	wantError(t, a.Err(), "NATS_CREDS", "no such file", fmt.Sprintf("%q", dir))
}

func TestAStartThatTimesOutNamesTheLimitThatEndedIt(t *testing.T) {
	t.Parallel()
	nobody := natstest.NewProxy(t, "")
	a := newApp(t, nobody.URL(), options(func(o *fxqueue.Options) { o.ConnectTimeout = time.Minute }))
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second) // as app.Run does with fx.StartTimeout
	defer cancel()
	if a.Start(ctx) == nil {
		t.Fatal("the app started")
	}
	// On a busy machine the rollback outlasts ctx, and Start then returns only fx's own error.
	testkit.Until(t, "the rollback has ended", func() bool { _, done := a.seq.Report(); return done })
	report, _ := a.seq.Report()
	err := report.Err
	if wantError(t, err, "fx.StartTimeout", nobody.Addr()); strings.Contains(err.Error(), "NATS_CONNECT_TIMEOUT") {
		t.Errorf("the advice is to raise a limit that was not reached: %v", err)
	}

	// The broker is there, and JetStream is not.
	a = newApp(t, natstest.Start(t).URL(), declare(fxqueue.Stream{Config: orders}),
		options(func(o *fxqueue.Options) { o.Domain, o.ConnectTimeout = "other", 300*time.Millisecond }))
	wantError(t, a.Start(t.Context()), "after 300ms", "NATS_CONNECT_TIMEOUT")
}

// posingAs dials links on which the server's greeting has other fields.
type posingAs string

func (p posingAs) Dial(network, addr string) (net.Conn, error) {
	conn, err := net.Dial(network, addr)
	return posingConn{conn, string(p)}, err
}

type posingConn struct {
	net.Conn
	fields string
}

// The server greets again behind its first PONG, so a greeting need not begin a read.
var greetingVersion = regexp.MustCompile(`(?m)^(INFO .*?)"version":"[^"]*"`)

func (c posingConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	return copy(p, greetingVersion.ReplaceAll(p[:n], []byte("${1}"+c.fields))), err
}

func TestAnUnsupportedServerVersionDrawsAWarning(t *testing.T) {
	s, _ := setup(t)
	for fields, want := range map[posingAs]string{
		`"version":"2.11.4","cluster":"east"`: "a stop can strand messages",
		`"version":"2.11.4"`:                  "not tested",
		`"version":"2.10.28"`:                 "not tested",
		`"version":"2.9.25"`:                  "not tested",
		`"version":"2.10.29"`:                 "",
		`"version":"2.11.9","cluster":"east"`: "",
		`"version":"2.12.0-RC.1"`:             "",
		`"version":"3.0.0"`:                   "",
	} {
		a := start(t, s.URL(), options(func(o *fxqueue.Options) { o.Connect = []nats.Option{nats.SetCustomDialer(fields)} }))
		warnings := a.logs.FilterMessageSnippet("not supported").All()
		if (len(warnings) == 0) != (want == "") || !strings.Contains(fmt.Sprint(warnings), want) {
			t.Errorf("%s drew %v", fields, warnings)
		}
	}
}
