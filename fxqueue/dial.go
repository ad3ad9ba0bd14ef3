package fxqueue

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
)

// natsOptions reads the files that o names, but dials nothing.
func (o Options) natsOptions() (nats.Options, error) {
	n := nats.GetDefaultOptions()
	for server := range strings.SplitSeq(o.URL, ",") {
		if server = strings.TrimSpace(server); server != "" {
			n.Servers = append(n.Servers, server)
		}
	}
	n.Token = o.Token
	n.RetryOnFailedConnect, n.IgnoreAuthErrorAbort = true, true
	n.MaxReconnect, n.ReconnectWait = -1, 500*time.Millisecond
	// The third ping that falls due unanswered ends the link: 30 s at most.
	n.PingInterval, n.MaxPingsOut = 10*time.Second, 2
	n.FlusherTimeout, n.ReconnectOnFlusherError = 10*time.Second, true

	var errs []error
	apply := func(field string, option nats.Option) {
		if err := option(&n); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", field, hidePath(err)))
		}
	}
	if o.CredentialsFile != "" {
		apply("Options.CredentialsFile (NATS_CREDS)", nats.UserCredentials(o.CredentialsFile))
	}
	if o.CAFile != "" {
		apply("Options.CAFile (NATS_CA)", nats.RootCAs(o.CAFile))
	}
	if o.CertFile != "" {
		apply("Options.CertFile (NATS_CERT) and Options.KeyFile (NATS_KEY)", nats.ClientCert(o.CertFile, o.KeyFile))
	}
	for _, option := range o.Connect {
		if option != nil {
			apply("Options.Connect", option)
		}
	}
	return n, errors.Join(errs...)
}

// hosts names the brokers without their secrets. nats.go's own errors and
// "redacted" URLs show passwords or tokens.
func hosts(servers []string) (string, error) {
	const field = "Options.URL (NATS_URL)"
	if len(servers) == 0 {
		return "", errors.New(field + " names no broker: use a value such as nats://host:4222")
	}
	names := make([]string, len(servers))
	var begun string // the last entry with a scheme
	for i, server := range servers {
		// A comma in a token or password leaves its first half looking like a host.
		cutAtComma := false
		if strings.Contains(server, "://") {
			begun = server
		} else {
			cutAtComma = begun != "" && !strings.Contains(begun, "@") && strings.Contains(server, "@")
			server = "nats://" + server
		}
		u, err := url.Parse(server)
		if err != nil || cutAtComma || u.Hostname() == "" || strings.Contains(u.Path+u.RawQuery+u.Fragment, "@") {
			return "", fmt.Errorf("%s: URL number %d is not valid: use nats://host:4222 or nats://user:password@host:4222, "+
				"with any punctuation in the password percent-encoded", field, i+1)
		}
		if err := refuseCredentials(field, u.Host); err != nil {
			return "", err
		}
		names[i] = u.Host
	}
	return strings.Join(names, ", "), nil
}
