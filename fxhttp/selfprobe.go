package fxhttp

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/socket"
)

// probeTimeout is well below the 30 s after which Docker gives up on a check, and keeps none of its output.
const probeTimeout = 5 * time.Second

// Probe requests one of the running service's health probes, and returns nil only if
// the answer is 200. It is for a container's HEALTHCHECK in an image that has no curl:
// call it from main, in place of running the app. It gives up after 5 seconds.
//
// target is an address, a path, or both, as in ":8081/health/live". It may begin
// with "http://" or "https://". What it leaves out comes from the environment:
//
//	address  ADMIN_ADDR, else HTTP_ADDR, else PORT, else :8080
//	path     HEALTH_READY_PATH, else /health/ready
//	TLS      on if HTTP_TLS_CERT_FILE is set and the port is the main one
//
// Probe cannot see options that the app sets in code. It uses no proxy and follows
// no redirect. On a loopback address it does not verify the certificate, which
// is for the service's public name.
func Probe(ctx context.Context, target string) error {
	u, err := probeURL(target)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, u.String(), nil)
	if err != nil {
		return fmt.Errorf("fxhttp: probing %s: %w", u.Redacted(), err)
	}
	ip, _ := netip.ParseAddr(u.Hostname())
	transport := &http.Transport{
		DisableKeepAlives: true,
		TLSClientConfig:   &tls.Config{InsecureSkipVerify: ip.IsLoopback() || u.Hostname() == "localhost"},
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("fxhttp: probing %s: %w", u.Redacted(), err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		body, _ := io.ReadAll(io.LimitReader(response.Body, 1<<10)) // the status is the error either way
		return fmt.Errorf("fxhttp: probing %s: %s: %s", u.Redacted(), response.Status, strings.Join(strings.Fields(string(body)), " "))
	}
	return nil
}

func probeURL(target string) (*url.URL, error) {
	env := func(name string) string { return strings.TrimSpace(os.Getenv(name)) }
	scheme, rest, hasScheme := strings.Cut(strings.TrimSpace(target), "://")
	if !hasScheme {
		scheme, rest = "http", scheme
	}
	addr, path := rest, cmp.Or(env("HEALTH_READY_PATH"), "/health/ready")
	if at := strings.Index(rest, "/"); at >= 0 {
		addr, path = rest[:at], rest[at:]
	}

	mainAddr := serve.HostPort(cmp.Or(env("HTTP_ADDR"), env("PORT"), defaultAddr))
	addr = serve.HostPort(cmp.Or(addr, env("ADMIN_ADDR"), mainAddr))
	if socket.Held(addr) {
		return nil, fmt.Errorf("fxhttp: only systemd knows the address of %q: give Probe the port, as in \":8080\"", addr)
	}
	host, port, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, redact.Error(fmt.Errorf("fxhttp: cannot probe %q: use an address, a path or both, as in \":8081/health/live\"", cmp.Or(target, addr)))
	}
	if ip, _ := netip.ParseAddr(host); host == "" || ip.IsUnspecified() {
		host = "127.0.0.1" // Go listens on both families for either unspecified address
	}
	if !hasScheme && env("HTTP_TLS_CERT_FILE") != "" && strings.HasSuffix(mainAddr, ":"+port) {
		scheme = "https"
	}
	u, err := url.Parse(scheme + "://" + net.JoinHostPort(host, port) + path)
	if err != nil {
		return nil, redact.Error(fmt.Errorf("fxhttp: cannot probe: %w", err))
	}
	return u, nil
}
