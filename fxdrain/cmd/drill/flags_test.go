package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "12") // a drill mostly waits
	goleak.VerifyTestMain(m)
}

func TestLooseInputMeansTheSameAsClean(t *testing.T) {
	parse := func(args ...string) config {
		c, err := parseFlags(args)
		if err != nil {
			t.Fatalf("%q: %v", args, err)
		}
		c.headerLines = nil
		return c
	}
	want := parse("-request", "POST /orders", "-body", "{}", "-header", "X-Tenant: 7", "-header", "Content-Type: application/json", "-ready", "/ready", "-stream", "/feed", "--", "./svc", "-v")
	for _, args := range [][]string{
		{"-request", " post   orders ", "-body", "{}", "-header", "x-tenant:7", "-ready", "ready ", "-stream", "feed", "./svc", "-v"},
		{"--request=/orders", "--body={}", "--header= X-Tenant : 7 ", "--ready=/ready", "--stream= get /feed", "--lag", " 1000ms", "--", "./svc", "-v"},
	} {
		if got := parse(args...); !reflect.DeepEqual(got, want) {
			t.Errorf("%q:\n got %+v\nwant %+v", args, got, want)
		}
	}
}

func TestLooseNamesOfProtocolsSignalsAndHosts(t *testing.T) {
	file := filepath.Join(t.TempDir(), "request.bin")
	if err := os.WriteFile(file, []byte("\x08\x00"), 0o600); err != nil {
		t.Fatal(err)
	}
	c, err := parseFlags([]string{"-protocol", " gRPC", "-signal", "sigint ", "-host", "[::1]", "-request", "shop.Orders/Place", "-body-file", file, "-live", "", "svc"})
	if got, want := fmt.Sprintf("%v %v %v %s %s %q %q %q %v", c.protocol, c.signal, c.host.addrs(1), c.method, c.path, c.body, c.ready, c.live, err),
		`grpc SIGINT [[::1]:1] POST /shop.Orders/Place "\b\x00" "grpc:" "" <nil>`; got != want {
		t.Errorf("\n got %s\nwant %s", got, want)
	}
}

func TestBadFlagsLeadToTheFix(t *testing.T) {
	for want, args := range map[string][]string{
		"name the service":      {"-rounds", "1"},
		"drill -h":              {"-round", "1", "svc"},
		"such as 500ms":         {"-lag", "500", "svc"},
		"from 0 to 24h":         {"-grace", "-1s", "svc"},
		"shorter than -grace":   {"-lag", "30s", "svc"},
		"twice -rtt":            {"-timeout", "0", "svc"},
		"-rounds must":          {"-rounds", "0", "svc"},
		"from 1 to 10000":       {"-clients", "10001", "svc"},
		"-port must":            {"-port", "65536", "svc"},
		"-exit-code must":       {"-exit-code", "-1", "svc"},
		"a method and a path":   {"-request", "POST", "/orders", "--", "svc"},
		"no host or port":       {"-request", "GET http://127.0.0.1:1/orders", "svc"},
		"-ready: give a path":   {"-ready", ":8081/ready", "svc"},
		"invalid URL escape":    {"-request", "GET /%zz", "svc"},
		"-header number 2":      {"-header", "A: b", "-header", "Authorization secret", "svc"},
		"'Name: value'":         {"-header", "A: secret\r\nB: c", "svc"},
		"http1, http2 or grpc":  {"-protocol", "https", "svc"},
		"such as TERM, INT":     {"-signal", "STOPP", "svc"},
		"no service can handle": {"-signal", "9", "svc"},
		"loopback address":      {"-host", "0.0.0.0", "svc"},
		"with no port":          {"-host", "127.0.0.1:8080", "svc"},
		"-idle must":            {"-idle", "-1", "svc"},
		"a method's full name":  {"-protocol", "grpc", "-request", "GET /orders", "svc"},
		"not JSON":              {"-protocol", "grpc", "-request", "shop.Orders/Place", "-body", "{}", "svc"},
		"needs -stream":         {"-streams", "5", "svc"},
		"-streams must":         {"-stream", "/feed", "-streams", "0", "svc"},
		"that GET opens":        {"-stream", "POST /feed", "svc"},
		"a method that streams": {"-protocol", "grpc", "-stream", "/feed", "svc"},
		"not both":              {"-body", "a", "-body-file", "b", "svc"},
		"-body-file: open":      {"-body-file", "missing", "svc"},
		"quotes around a value": {"-header", "Authorization:", "secret", "--", "svc"},
	} {
		if _, err := parseFlags(args); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: got %v, want %q and no secret", args, err, want)
		}
	}
}

func TestTheManualNamesEveryFlagAndField(t *testing.T) {
	page, err := os.ReadFile("../../../docs/drill.md")
	if err != nil {
		t.Fatal(err)
	}
	var names []string
	new(defaults()).flags().VisitAll(func(f *flag.Flag) { names = append(names, "-"+f.Name) })
	for _, v := range []any{report{}, round{}, sentAway{}, sendings{}, check{}, advice{}} {
		for _, field := range reflect.VisibleFields(reflect.TypeOf(v)) {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" {
				names = append(names, name)
			}
		}
	}
	for _, name := range names {
		if !strings.Contains(string(page), "`"+name+"`") {
			t.Errorf("docs/drill.md does not mention `%s`", name)
		}
	}
}
