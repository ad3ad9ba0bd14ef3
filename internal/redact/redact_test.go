package redact

import (
	"errors"
	"net/url"
	"strings"
	"testing"
)

var seed = "SU" + strings.Repeat("ABC234", 9) + "XY"

func TestCredentialsAreMasked(t *testing.T) {
	for text, want := range map[string]string{
		"dial nats://token@a,b refused":                                 "dial nats://***@a,b refused",
		"nats://a:4222,nats://u:pw@b:4222,tls://token@c":                "nats://a:4222,nats://***@b:4222,tls://***@c",
		`parse "postgres://u:p/w@d@db/x": bad`:                          `parse "postgres://***@db/x": bad`,
		"postgres://u:1234/56@db/x":                                     "postgres://***@db/x",
		"postgres://u:a://b@db/x":                                       "postgres://***@db/x",
		"https://u:p@w@shop/users/bob@example.com":                      "https://***@shop/users/bob@example.com",
		"https://u:p/w@shop/":                                           "https://***@shop/",
		"https://shop:8443/go?to=redis://:pw@cache":                     "https://shop:8443/go?to=***",
		"open app:pw@tcp(db:3306)/orders":                               "open ***@tcp(db:3306)/orders",
		`user=u Password = 'a b' password="c d"`:                        `user=u Password = *** password=***`,
		"redis://db?password=pw&db=1":                                   "redis://db?password=***&db=***",
		"open eyJ0eXAiOiJK.eyJqdGkiOiJB.c2ln\n" + seed + ": too long":   "open ***\n***: too long",
		"-----BEGIN EC PRIVATE KEY-----\nMHcC\n-----END EC KEY-----: x": "***: x",
		`"JWT---\neyJ0eXAiOiJK.eyJqdGkiOiJB.c2ln\n` + seed + `\n"`:      `"JWT---\n***\n***\n"`,
		"SEED---%0A" + seed + " NKEY_" + seed:                           "SEED---%0A*** NKEY_***",
		"open -----BEGIN PRIVATE KEY-----\nMHcC":                        "open ***",
	} {
		cause := errors.New(text)
		if got := Error(cause); got.Error() != want || !errors.Is(got, cause) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestTheValuesInAQueryAreMasked(t *testing.T) {
	for given, want := range map[string]string{
		`Get "https://pay/v1?api_key=abc&n=1": EOF`:       `Get "https://pay/v1?api_key=***&n=***": EOF`,
		`Get "https://pay?q=a \"b\" c&key=abc": "x" gone`: `Get "https://pay?q=***&key=***": "x" gone`,
		`{"url":"https://pay/?a=1\u0026key=abc","n":2}`:   `{"url":"https://pay/?a=***","n":2}`,
		"GET /v1/charges?key=abc: 502":                    "GET /v1/charges?key=***: 502",
		"(wss://u:p?w@pay/?abc&YWJj==), twice":            "(wss://***@pay/?***&***), twice",
		"https://app/back#access_token=abc&state=1":       "https://app/back#access_token=***&state=***",
		"HTTP://billing:80?user=bob@example.com":          "HTTP://billing:80?user=***",
		"postgres://db:5432/orders?user=bob@example.com":  "postgres://db:5432/orders?user=***",
		"app:p/w?x@tcp(db)/orders?tls=true":               "***@tcp(db)/orders?tls=***",
		`Get "pay.example?key=abc": unsupported protocol`: `Get "pay.example?key=***": unsupported protocol`,
		`parse "https://pay /v 1?key=abc": invalid host`:  `parse "https://pay /v 1?key=***": invalid host`,
		`cut short: Get "https://pay/?key=ab`:             `cut short: Get "https://pay/?key=***`,
	} {
		if got := text(given); got != want || text(got) != got {
			t.Errorf("got %s, and then %s, want %s", got, text(got), want)
		}
	}
}

func TestNothingElseIsMasked(t *testing.T) {
	for _, want := range []string{
		"GET https://shop/users/a@b: 404",
		`Get "https://billing.internal:8443/users/bob@example.com": EOF`,
		"http://[::1]:8080/users/bob@example.com",
		"is it in /var/run? see https://shop/help#billing, or https://shop/?",
		"the public key U" + seed[:55],
		"oci://registry/app@sha256:abc",
		"mail to bob@example.com through smtp://mail:25 failed",
	} {
		if got := text(want); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

// A well-formed URL loses its password, whatever that is and whatever stands before it.
func FuzzAPasswordNeverShows(f *testing.F) {
	f.Add("dial ", "postgres", "app", "p/w@d:?#")
	f.Add(`"`, "https", "", "8443/users")
	f.Add("nats://a:4222,", "nats", "b@c", "://")
	f.Add("https://shop/?to=", "redis", "", " ")
	f.Fuzz(func(t *testing.T, before, scheme, user, password string) {
		const marker = "hunter2"
		u := url.URL{Scheme: scheme, User: url.UserPassword(user, password+marker), Host: "db:5432", Path: "/orders"}
		if _, err := url.Parse(u.String()); err != nil || scheme == "" || strings.ContainsAny(scheme, `:/?#@" `) || strings.Contains(before+scheme+user+password, marker) {
			t.Skip()
		}
		if got := text(before + u.String()); strings.Contains(got, marker) {
			t.Errorf("%s", got)
		}
	})
}
